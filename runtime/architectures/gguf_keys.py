"""Refuses a GGUF that has a setting which the forward pass does not implement.

The keys that an architecture reads are recorded. Any other key under its name is refused, unless it is listed here as
harmless or has the value that turns its feature off. So a key that llama.cpp gains later is refused too.
"""

import logging
from collections.abc import Collection
from functools import cache
from pathlib import Path

import numpy as np

from mxtile.formats.settings import Settings
from mxtile.runtime.architectures.dimensions import read_dimensions
from mxtile.system.errors import MxtileError

ROTATED_WEIGHTS = "prism.hadamard."

_HARMLESS = (
    # Sizes that the tensors' shapes repeat, and limits that the forward pass does not depend on.
    *("vocab_size", "context_length", "feed_forward_length", "embedding_length_out", "tensor_data_layout"),
    # Settings of a feature that some other key turns on.
    *("expert_used_count", "expert_feed_forward_length", "expert_group_used_count", "full_attention_interval"),
    *("rope.freq_base_swa", "rope.scale_linear", "rope.scaling.factor", "rope.scaling.original_context_length"),
    *("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow", "rope.scaling.finetuned"),
    # Settings of tensors that would be refused themselves. Converters write them for Granite 4, for example.
    *("attention.layer_norm_epsilon", "ssm.", "dense_2_feat_", "dense_3_feat_"),
    # Settings for images.
    *("vision.", "mm.", "rope.dimension_sections", "deepstack_mapping", "n_deepstack_layers"),
    # It is checked with the kind of the file.
    "pooling_type",
)
"""Prefixes of the keys that can safely be ignored."""
_UNUSED_BY_LLAMA_CPP = ("rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor", "attention.sliding_window")
"""Converters copy these from config.json, and llama.cpp reads them only for other architectures."""
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.rope_pattern": (True,),
    "expert_group_count": (0, 1),
    "expert_gating_func": (0, 1),
    "expert_weights_norm": (True,),
    "norm_top_k_prob": (True,),
    "rope.section_order": ("tyxz",),
    "rope.scaling.yarn_truncate": (True,),
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor"), (1,)),
}
"""The values that change nothing. For every other key that is 0, which llama.cpp treats as unset."""
_HEAD_SIZES = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")

log = logging.getLogger(__name__)


@cache
def _log_ignored(path: Path, key: str) -> None:
    """Logs an ignored key only once, though a file's forward pass may be built several times."""
    log.info("%s: %s is not applied; llama.cpp does not apply it to this architecture either", path, key)


def _is_neutral(keys: Settings, key: str) -> bool:
    found = keys.get(key)
    neutral = (read_dimensions(keys).head_size,) if key in _HEAD_SIZES else _NEUTRAL.get(key, (0,))
    if isinstance(found, np.ndarray):
        return set(np.unique(found).tolist()) <= set(neutral)
    return isinstance(found, int | float | str) and found in neutral


def check_hadamard(keys: Settings) -> None:
    if key := next((key for key in keys.values if key.startswith(ROTATED_WEIGHTS)), None):
        raise MxtileError(
            f"{keys.path} has {key}: its weights are stored under a Hadamard rotation, which mxtile does not "
            "implement. Use llama.cpp for it"
        )


def check_unread(keys: Settings, read: Collection[str]) -> None:
    """Refuses keys that were ignored. `read` has the full names of those that the forward pass was built from."""
    for whole in keys.values:
        key = whole.removeprefix(keys.prefix)
        if key == whole or whole in read or key.startswith(_HARMLESS) or _is_neutral(keys, key):
            continue
        is_remark = isinstance(keys.get(key), str) and not key.startswith(("attention.", "rope.", "hidden_act"))
        if key in _UNUSED_BY_LLAMA_CPP or is_remark:
            _log_ignored(keys.path, whole)
        elif key == "attention.causal":
            raise keys.unsupported(key, "causal attention")
        else:
            raise keys.unsupported(key, "this architecture without that setting")
