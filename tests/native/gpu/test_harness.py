"""The harness of every back end, on each GPU target."""

from tests.native.gpu.backends import backend_fixture
from tests.native.test_ops import *  # noqa: F403
from tests.native.test_products import *  # noqa: F403
from tests.native.test_recurrence import *  # noqa: F403

backend = backend_fixture()
