"""Applies a LoRA adapter to a checkpoint's tensors, under the checkpoint's own names. No data is read yet."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mxtile.formats.checkpoint.lora_settings import LoraSettings
from mxtile.formats.checkpoint.lora_targets import WRONG_BASE, LoraTargets
from mxtile.formats.checkpoint.lora_tensors import LoraTensors, shared_name
from mxtile.formats.checkpoint.merged_tensors import Merge, NewRows
from mxtile.formats.checkpoint.quantized_tensors import Entry
from mxtile.formats.checkpoint.safetensors_file import StoredTensor
from mxtile.formats.rows import same_values
from mxtile.formats.settings import Settings
from mxtile.system.errors import MxtileError

EMBEDDING, HEAD = TABLES = "embed_tokens.weight", "lm_head.weight"


def _is_tied(config: Settings, base: Mapping[str, Entry]) -> bool:
    """Whether the embedding is also the head. One that was saved twice is taken to be equal until it is downloaded."""
    if len(tables := [base[name] for name in TABLES if name in base]) < 2:
        return bool(tables) and config.flag("tie_word_embeddings", True)
    is_remote = not all(table.path.exists() for table in tables)
    return config.flag("tie_word_embeddings", False) and (is_remote or same_values(*(each.open() for each in tables)))


class _Merging:
    def __init__(self, config: Settings, stored: Mapping[str, Entry], settings: LoraSettings, weights: Path) -> None:
        self._settings, self._weights = settings, weights
        self.merges: dict[str, Merge] = {}
        self.twins: list[Entry] = []
        """Tensors whose shared name is taken, which the conversion will refuse."""
        for entry in stored.values():
            if self.merges.setdefault(shared_name(entry.name), Merge(entry)).base is not entry:
                self.twins.append(entry)
        self.is_tied = _is_tied(config, {name: merge.base for name, merge in self.merges.items()})
        if self.is_tied:
            table = (self.merges.get(EMBEDDING) or self.merges[HEAD]).base
            for name in TABLES:
                self.merges.setdefault(name, Merge(replace(table, name=name)))

    def _find(self, name: str, tensor: StoredTensor) -> Merge:
        if name not in self.merges:
            raise MxtileError(f"{tensor.path} holds {tensor.name}, but the base model has no {name}. {WRONG_BASE}")
        return self.merges[name]

    def overwrite(self, name: str, tensor: StoredTensor) -> None:
        base = self._find(name, tensor).base
        fixed = slice(name in TABLES, None)  # The vocabulary may have been resized.
        if tensor.shape[fixed] != base.shape[fixed] or len(tensor.shape) != len(base.shape):
            raise MxtileError(
                f"{tensor.path}: tensor {tensor.name} has the shape {list(tensor.shape)}, but the base model's has "
                f"{list(base.shape)}. {WRONG_BASE}"
            )
        self.merges[name] = Merge(replace(tensor, name=base.name))

    def train_tokens(self, name: str, tensor: StoredTensor, indices: list[int] | None) -> None:
        base = self._find(name, tensor).base
        if indices is None or len(base.shape) != 2 or tensor.shape != (len(indices), base.shape[1]):
            raise MxtileError(
                f"{tensor.path}: tensor {tensor.name} has the shape {list(tensor.shape)}, which does not fit "
                f"trainable_token_indices and the base model's {list(base.shape)}. {WRONG_BASE}"
            )
        beyond = {index for index in indices if index >= base.shape[0]}
        if beyond and (max(beyond) >= base.shape[0] + len(beyond) or not isinstance(base, StoredTensor)):
            raise MxtileError(
                f"{tensor.path} trains token {max(beyond)}, but the base model has {base.shape[0]} and the adapter "
                "lacks the resized embedding. Save it with save_embedding_layers=True"
            )
        self.merges[name] = Merge(base, NewRows(tensor, {index: place for place, index in enumerate(indices)}))

    def apply(self, tensors: LoraTensors) -> None:
        for name in sorted(tensors.originals, key=lambda name: name == EMBEDDING):
            for each in TABLES if self.is_tied and name in TABLES else [name]:
                self.overwrite(each, tensors.originals[name])
        for name, tensor in tensors.copies.items():
            self.overwrite(name, tensor)
        if self.is_tied and self._settings.flag("ensure_weight_tying") and EMBEDDING in tensors.copies:
            self.overwrite(HEAD, tensors.copies.get(HEAD, tensors.copies[EMBEDDING]))
        trained = {shared_name(f"{module}.weight"): module for module in tensors.tokens}
        for name in sorted(trained, key=lambda name: name != EMBEDDING):
            indices, tensor = self._settings.token_indices(trained[name]), tensors.tokens[trained[name]]
            is_shared = self.is_tied and name == EMBEDDING and HEAD not in tensors.copies
            if name == HEAD and indices is None and self.merges.get(HEAD, Merge(tensor)).tokens:
                continue  # A second copy of the rows that it shares with the embedding.
            for each in TABLES if is_shared else [name]:
                self.train_tokens(each, tensor, indices)
        shapes = {name: merge.shape for name, merge in self.merges.items()}
        for name, change, bias in LoraTargets(self._settings, tensors.layers, shapes).changes():
            if earlier := self.merges[name].low_rank:
                raise MxtileError(f"{change.a.path}: {earlier.a.name} and {change.a.name} both change {name}")
            self.merges[name] = replace(self.merges[name], low_rank=change)
            if bias:
                if shapes.get(name := name.removesuffix("weight") + "bias") != bias.shape:
                    raise MxtileError(f"{bias.path}: lora_bias cannot be merged, as the base model has no {name}")
                self.merges[name] = replace(self.merges[name], addend=(bias, change.scale))

    def shares_changes(self, has_copies: bool) -> bool:
        """Whether the embedding and the head end up equal. What is not downloaded yet is taken to differ."""
        table, head = (self.merges[name] for name in TABLES)
        if not table.low_rank and not head.low_rank and table.tokens == head.tokens and not has_copies:
            return True
        paths = (table.base.path, head.base.path, self._weights)
        return all(path.exists() for path in paths) and same_values(table.open(), head.open())


def _check_complete(settings: LoraSettings, tensors: LoraTensors) -> None:
    path = settings.config.path
    if not (tensors.layers or tensors.tokens or tensors.copies or tensors.originals):
        raise MxtileError(f"{path.parent}: the adapter has no tensors for the language model. Save it again")
    if settings.config.get("trainable_token_indices") and not tensors.tokens:
        raise MxtileError(f"{path} sets trainable_token_indices, but the adapter lacks their rows. Save it again")


def _entry(merge: Merge) -> Entry:
    return merge.entry() if merge.tokens or merge.low_rank or merge.addend else merge.base


def merge_lora(
    config: Settings, stored: Mapping[str, Entry], settings: LoraSettings, tensors: LoraTensors
) -> tuple[Settings, dict[str, Entry]]:
    """The merged model's config and tensors. A tied head that the adapter parts from the embedding becomes its own."""
    _check_complete(settings, tensors)
    merging = _Merging(config, stored, settings, tensors.path)
    merging.apply(tensors)
    entries = {name: _entry(merge) for name, merge in merging.merges.items()}
    changed: dict[str, Any] = {}
    if merging.is_tied:
        changed["tie_word_embeddings"] = merging.shares_changes(any(name in tensors.copies for name in TABLES))
        if changed["tie_word_embeddings"]:
            del entries[HEAD]
    rows = {name: entries[name].shape[0] for name in TABLES if name in entries and entries[name].shape}
    if any(name in tensors.originals or name in tensors.copies or merging.merges[name].tokens for name in rows):
        if len(set(rows.values())) > 1:
            raise MxtileError(
                f"{settings.config.path.parent}: with the adapter, the embedding has {rows[EMBEDDING]} rows and the "
                f"head has {rows[HEAD]}. Save the adapter with save_embedding_layers=True"
            )
        changed["vocab_size"] = max(rows.values())
    merged = {entry.name: entry for entry in (*entries.values(), *merging.twins)}
    return replace(config, values={**config.values, **changed}), merged
