"""The harness of every back end, on each GPU target."""

from mxtile.native.gpu.targets import GFX1201, SM_90, SM_120A
from tests.native.gpu.backends import backend_fixture
from tests.native.test_kv_cache import test_rings_give_the_bits_of_pages  # noqa: F401
from tests.native.test_ops import *  # noqa: F403
from tests.native.test_products import *  # noqa: F403
from tests.native.test_recurrence import *  # noqa: F403
from tests.native.test_sequences import *  # noqa: F403

backend = backend_fixture(in_ci=[SM_90, SM_120A, GFX1201])
