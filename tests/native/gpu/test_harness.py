"""The harness of every back end, on each GPU target."""

from mxtile.native.gpu.targets import GFX1201, SM_90
from tests.native.gpu.backends import backend_fixture
from tests.native.test_family_ops import *  # noqa: F403
from tests.native.test_kv_cache import (  # noqa: F401
    test_dropped_tokens_leave_no_trace,
    test_quantized_attention_is_near_the_reference_in_any_batches,
    test_rings_give_the_bits_of_pages,
    test_values_are_rounded_better_than_by_ggml,
)
from tests.native.test_ops import *  # noqa: F403
from tests.native.test_products import *  # noqa: F403
from tests.native.test_recurrence import *  # noqa: F403
from tests.native.test_sequences import *  # noqa: F403
from tests.native.test_sparse_attention import *  # noqa: F403

backend = backend_fixture(in_ci=[SM_90, GFX1201])
