"""Finds a PEFT adapter, in a folder or on Hugging Face, and the checkpoint that it is merged into."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mxtile.formats.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Checkpoint,
    Location,
    find_checkpoint,
    locate,
)
from mxtile.formats.checkpoint.lora_merging import merge_lora
from mxtile.formats.checkpoint.lora_settings import LoraSettings
from mxtile.formats.checkpoint.lora_tensors import LoraTensors, sort_tensors
from mxtile.formats.checkpoint.quantization_config import read_declaration
from mxtile.formats.checkpoint.quantized_tensors import Entry
from mxtile.formats.settings import Settings
from mxtile.system.errors import MxtileError

_BASE = "base_model_name_or_path"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adapter:
    location: Location
    settings: LoraSettings

    @classmethod
    def at(cls, location: Location) -> "Adapter":
        if not (path := location.folder / ADAPTER_CONFIG).exists():
            raise MxtileError(f"{location.name} has no {ADAPTER_CONFIG}, so it is not a whole PEFT adapter")
        return cls(location, LoraSettings.read(path))

    def _tensors(self, download: bool) -> LoraTensors:
        file = self.location.named_file or ADAPTER_WEIGHTS
        if (tensors := self.location.list_file(file, download)) is None:
            is_pickled = (self.location.folder / "adapter_model.bin").exists()
            found = "only adapter_model.bin, a pickle, which mxtile never loads" if is_pickled else f"no {file}"
            raise MxtileError(f"{self.location.name} has {found}. Load the adapter in peft and call save_pretrained()")
        return sort_tensors(self.location.folder / file, tensors, self.settings)

    def merged(
        self, config: Settings, stored: Mapping[str, Entry], *, download: bool
    ) -> tuple[Settings, dict[str, Entry]]:
        """The config and the tensors of the base with this adapter. Without `download`, only its header is fetched."""
        return merge_lora(config, stored, self.settings, self._tensors(download))

    def base(self) -> Checkpoint:
        """The checkpoint that the adapter names."""
        config, remedy = self.settings.config, f"`mxtile quantize BASE --lora {self.location.name}`"
        if not (name := config.text(_BASE, "")):
            raise MxtileError(f"{config.path} does not name the adapter's base model. Name it, as in {remedy}")
        try:
            revision = None if Path(name).exists() else config.text("revision", "") or None
            checkpoint = find_checkpoint(name, revision)
            read_declaration(checkpoint.config)  # QLoRA's adapters often name a base in bitsandbytes' format.
        except (MxtileError, OSError) as error:
            raise MxtileError(
                f"{config.path} names the base model {name}, but {error}. To name another, use {remedy}"
            ) from error
        log.info("Merging the adapter into its base model, %s", name)
        return checkpoint


def is_local(source: str, lora: str | None) -> bool:
    """Whether the model, any adapter and any adapter's base are all folders or files on this machine."""
    if not Path(source).exists() or lora is not None:
        return all(Path(name).exists() for name in (source, lora or source))
    if not (Path(source).is_dir() or source.endswith(".safetensors")) or not (location := locate(source)).is_adapter:
        return True
    return Path(Adapter.at(location).settings.config.text(_BASE, "")).exists()


def find_model(source: str, revision: str | None, lora: str | None) -> tuple[Checkpoint, Adapter | None]:
    """Finds a checkpoint and the adapter `lora`, or the adapter `source` and its base. Fetches no weights."""
    if lora is not None and Path(lora).suffix in (".gguf", ".bin") and not Path(lora).is_dir():
        raise MxtileError(f"--lora takes the folder of a PEFT adapter in safetensors, and {lora} is none")
    adapter = None if lora is None else Adapter.at(locate(lora, first_file=ADAPTER_CONFIG))
    if (location := locate(source, revision)).is_adapter and not adapter:
        adapter = Adapter.at(location)
        return adapter.base(), adapter
    if any(location.folder.glob("adapter_model.*")) and not adapter:
        log.warning("%s also holds a PEFT adapter, which is not applied; --lora %s merges it", location.name, source)
    return Checkpoint.at(location), adapter
