"""What a PEFT adapter's adapter_config.json says about merging it, and the settings that rule a merge out."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mxtile.formats.settings import Settings
from mxtile.formats.text import read_json
from mxtile.system.confinement import confined
from mxtile.system.errors import MxtileError

MERGE_WITH_PEFT = "Merge it with peft's merge_and_unload(), save that, and quantize the result"

_READ = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    *("modules_to_save", "target_parameters", "trainable_token_indices", "ensure_weight_tying"),
}
_SHOWN_BY_TENSORS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_tie", "target_modules_to_tie"),
}
_WITHOUT_EFFECT = {
    *("auto_mapping", "inference_mode", "runtime_config", "lora_dropout", "velora_config", "megatron_core"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
    "fan_in_fan_out",
}
"""They concern training, or count only beside a refused setting. PEFT heeds `fan_in_fan_out` only in GPT-2's layers."""
_UNMERGEABLE = {
    "alora_invocation_tokens": "an activated LoRA applies to only some of the tokens",
    "arrow_config": "Arrow chooses among adapters for each token",
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The values of `init_lora_weights` that leave the base model's weights as they are."""
_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_PLAIN_PATTERN = re.compile(r"\^?(\.\*)?(\w|\\?\.)*\$?")


def _refuse_unsupported(config: Settings) -> None:
    if (method := config.text("peft_type")) != "LORA":
        raise MxtileError(
            f"{config.path}: peft_type is {method}, and mxtile merges only LORA. "
            "If peft's merge_and_unload() can merge it, save that and quantize the result"
        )
    if (task := config.get("task_type")) in _OTHER_TASKS:
        raise MxtileError(f"{config.path}: task_type is {task}, so the adapter is not for generating text")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise MxtileError(
            f"{config.path}: init_lora_weights is {start}, so the adapter was trained on altered base weights. "
            f"{MERGE_WITH_PEFT}. If the base holds the altered weights already, set init_lora_weights to true"
        )
    for key in sorted(config.values.keys() - _READ - _SHOWN_BY_TENSORS - _WITHOUT_EFFECT):
        if config.get(key) and key in _UNMERGEABLE:
            raise MxtileError(f"{config.path} sets {key}: {_UNMERGEABLE[key]}, so it cannot be merged into weights")
        if config.get(key):
            raise MxtileError(f"{config.path} sets {key}, which mxtile does not implement. {MERGE_WITH_PEFT}")


def _first_matches(patterns: Sequence[str], names: Sequence[str]) -> list[str | None]:
    """For each name, the first pattern that matches all of it, or all that follows one of its dots."""
    compiled = {pattern: re.compile(rf"(.*\.)?({pattern})") for pattern in patterns}
    return [next((pattern for pattern in patterns if compiled[pattern].fullmatch(name)), None) for name in names]


@dataclass(frozen=True)
class LoraSettings:
    config: Settings

    @classmethod
    def read(cls, path: Path) -> "LoraSettings":
        _refuse_unsupported(config := Settings(path, read_json(path)))
        return cls(config)

    def flag(self, key: str) -> bool:
        return self.config.flag(key, False)

    def names(self, key: str) -> list[str]:
        if not isinstance(found := self.config.get(key, []), list) or not all(type(name) is str for name in found):
            raise MxtileError(f"{self.config.path}: {key} should be a list of names. Get an intact copy")
        return found

    @property
    def version(self) -> tuple[int, ...]:
        """PEFT's major and minor version. It is empty for those before 0.18, which did not record it."""
        return tuple(map(int, re.findall(r"\d{1,9}", self.config.text("peft_version", ""))[:2]))

    def _by_pattern(self, key: str, names: Sequence[str], default: str) -> list[tuple[Settings, str]]:
        """For each name, the table and the key that hold its value."""
        table = Settings(self.config.path, self.config.table(key))
        patterns = list(table.values)
        try:
            is_plain = all(map(_PLAIN_PATTERN.fullmatch, patterns))
            found = _first_matches(patterns, names) if is_plain else confined(_first_matches, patterns, names)
        except (ValueError, re.error) as error:
            raise MxtileError(f"{self.config.path}: {key} has a pattern that cannot be used ({error})") from error
        return [(self.config, default) if pattern is None else (table, pattern) for pattern in found]

    def ranks_and_scales(self, names: Sequence[str]) -> dict[str, tuple[int, float]]:
        """The rank of each of these modules or parameters, and the factor on its product BA."""
        ranks = [table.count(key, 8) for table, key in self._by_pattern("rank_pattern", names, "r")]
        alphas = [
            0.0 if table.get(key) == 0 else table.number(key, 8)
            for table, key in self._by_pattern("alpha_pattern", names, "lora_alpha")
        ]
        divisors = map(math.sqrt, ranks) if self.flag("use_rslora") else ranks
        return {name: (r, alpha / by) for name, r, alpha, by in zip(names, ranks, alphas, divisors, strict=True)}

    def token_indices(self, module: str) -> list[int] | None:
        """The rows of an embedding or a head that `trainable_token_indices` names, if it names any."""
        found: Any = self.config.get("trainable_token_indices")
        if isinstance(found, Mapping):
            found = next((found[name] for name in found if module.endswith(name)), None)
        if found is not None and not (isinstance(found, list) and all(type(at) is int and at >= 0 for at in found)):
            raise MxtileError(f"{self.config.path}: trainable_token_indices should list token ids. Get an intact copy")
        return found
