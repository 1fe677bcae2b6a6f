"""Finds a checkpoint's configuration and weight files, in a folder or on Hugging Face."""

import fnmatch
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from mxtile.formats import limits
from mxtile.formats.checkpoint.quantization_config import QUANTIZATION_CONFIG
from mxtile.formats.checkpoint.safetensors_file import StoredTensor, list_tensors
from mxtile.formats.checkpoint.shards import numbered_shards
from mxtile.formats.settings import Settings
from mxtile.formats.text import read_json
from mxtile.formats.tokenizer.file_names import OTHER_VOCABULARIES, TOKENIZER
from mxtile.system.errors import MxtileError
from mxtile.system.paths import require_inside, require_regular

if TYPE_CHECKING:
    from mxtile.formats.checkpoint.hub import Snapshot

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
SMALL_FILES = (
    CONFIG,
    INDEX,
    ADAPTER_CONFIG,
    QUANTIZATION_CONFIG,
    "hadamard_packing.json",
    "generation_config.json",
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
"""The only files that are read besides the weights and, without a tokenizer.json, one of `OTHER_VOCABULARIES`."""

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_CACHED_MODEL = re.compile(r"models--.+--(.+)")

log = logging.getLogger(__name__)


def _exists(path: Path) -> bool:
    """Whether the file exists. A dangling symlink is an error: taking it as absent would silently change the model."""
    if path.is_symlink() and not path.exists():
        raise MxtileError(
            f"{path} is a link to {path.readlink()}, which is not there. Download the file again; "
            "to copy a folder out of the Hugging Face cache, use `cp -rL`"
        )
    if path.exists():
        require_regular(path)
    return path.exists()


def _read_config(folder: Path) -> Settings:
    if not (path := folder / CONFIG).exists():
        raise MxtileError(f"{folder} has no {CONFIG}. Name the folder that holds a checkpoint's config and weights")
    top = Settings(path, read_json(path))
    return Settings(path, {**top.values, **top.table("text_config")})


def _read_index(folder: Path) -> dict[str, str]:
    """Which file holds each tensor; empty if the weights are not sharded."""
    path = folder / INDEX
    if not path.exists():
        return {}
    weight_map = Settings(path, read_json(path)).table("weight_map")
    if not weight_map or not all(isinstance(file, str) and file.isprintable() for file in weight_map.values()):
        raise MxtileError(f"{path} has no weight_map from tensor names to file names. Download it again")
    limits.STORED_TENSORS.check(len(weight_map), path)
    limits.SHARDS.check(len(files := set(weight_map.values())), path)
    limits.NAME_LENGTH.check(max(map(len, (*weight_map, *files))), path)
    for file in sorted(files):
        if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:  # It knows both kinds of slash.
            raise MxtileError(f"{path} names the shard {file}, which lies outside its folder. Mend the index")
        require_inside(folder, file)
    return dict(weight_map)


def _weight_files(names: Collection[str], named_file: str | None, where: object) -> list[str]:
    """Which of a folder's files hold the weights, where no index says so."""
    found = sorted(name for name in names if name.endswith(".safetensors") and not name.startswith("."))
    if named_file:
        return numbered_shards(found, where, named_file) or [named_file]
    if WEIGHTS in found:
        return [WEIGHTS]
    if shards := numbered_shards(found, where):
        return shards
    if len(found) > 1:
        raise MxtileError(f"{where} holds several weight files ({', '.join(found[:3])}). Name the one to use")
    if found:
        return found
    pickles = [name for pattern in ("pytorch_model*.bin", "*.pth", "*.pt") for name in fnmatch.filter(names, pattern)]
    raise _no_weights(where, min(pickles, default=None))


def _no_weights(where: object, pickle: str | None = None) -> MxtileError:
    found = f"only {pickle}, a pickle, which mxtile never loads" if pickle else f"no {WEIGHTS}"
    return MxtileError(
        f"{where} has {found}. Download the safetensors weights, or convert a pytorch_model.bin by loading it in "
        "transformers and calling save_pretrained()"
    )


@dataclass(frozen=True, kw_only=True)
class Location:
    """Where a checkpoint or an adapter lies."""

    folder: Path
    named_file: str | None = None
    """The weight file that the user named, if any."""
    snapshot: "Snapshot | None" = None

    @property
    def name(self) -> str:
        return self.snapshot.name if self.snapshot else str(self.folder)

    @property
    def is_adapter(self) -> bool:
        """Whether it holds a PEFT adapter and no whole model, or the user named the adapter's weights."""
        if self.named_file == ADAPTER_WEIGHTS:
            return True
        if not (self.folder / ADAPTER_CONFIG).exists() and not any(self.folder.glob("adapter_model.*")):
            return False
        if not (self.folder / CONFIG).exists():
            return True
        return not any(self.folder.glob("model*.safetensors*")) and not self.list_file(WEIGHTS, download=False)

    def list_file(self, file: str, download: bool) -> list[StoredTensor] | None:
        path = self.folder / file
        if self.snapshot and not path.exists():
            if not download:
                return self.snapshot.list_tensors(file)
            self.snapshot.fetch(file)
        return list_tensors(path) if _exists(path) else None


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Location):
    config: Settings
    """config.json, with the keys of its `text_config` brought to the top."""

    @classmethod
    def at(cls, location: Location) -> "Checkpoint":
        if location.is_adapter:
            raise MxtileError(
                f"{location.name} holds a PEFT adapter, not a whole model, and adapters cannot be stacked. "
                "Name a whole model as the base"
            )
        return cls(**vars(location), config=_read_config(location.folder))

    def _unindexed(self, download: bool) -> dict[str, StoredTensor]:
        names = {path.name for path in self.folder.iterdir()}
        where = self.name
        if self.snapshot and WEIGHTS not in names:
            is_unsharded = not self.snapshot.unreachable and self.snapshot.list_tensors(WEIGHTS) is not None
            names |= {WEIGHTS} if is_unsharded else set(self.snapshot.list_files())
        found: dict[str, StoredTensor] = {}
        for file in _weight_files(names, self.named_file, where):
            if (tensors := self.list_file(file, download)) is None:
                raise _no_weights(where)
            if twice := next((tensor.name for tensor in tensors if tensor.name in found), None):
                raise MxtileError(
                    f"{where}: tensor {twice} is in both {found[twice].path.name} and {file}, and no {INDEX} says "
                    "which counts. Download that file too"
                )
            found |= {tensor.name: tensor for tensor in tensors}
            limits.STORED_TENSORS.check(len(found), self.folder)
        return found

    def tensors(self, *, download: bool = True) -> dict[str, StoredTensor]:
        """Every tensor by name. Without `download`, tensors not yet on this machine are listed but cannot be read."""
        weight_map = _read_index(self.folder)
        if not weight_map or (self.named_file and self.named_file not in weight_map.values()):
            return self._unindexed(download)
        found: dict[str, StoredTensor] = {}
        for file in sorted(set(weight_map.values())):
            if (tensors := self.list_file(file, download)) is None:
                if WEIGHTS not in weight_map.values() and (whole := self.list_file(WEIGHTS, download)):
                    log.warning("%s lists %s, which is missing, so %s is read", self.folder / INDEX, file, WEIGHTS)
                    return {tensor.name: tensor for tensor in whole}
                raise MxtileError(f"{self.folder / file} is missing, though {INDEX} lists it. Download that shard")
            found |= {tensor.name: tensor for tensor in tensors if weight_map.get(tensor.name, file) == file}
            limits.STORED_TENSORS.check(len(found), self.folder)
        if (missing := next((name for name in weight_map if name not in found), None)) is not None:
            raise MxtileError(
                f"{self.folder / weight_map[missing]} lacks tensor {missing}, though {INDEX} places it there. "
                "Download both again"
            )
        return found


def published_name(folder: Path) -> str | None:
    """The model's name on Hugging Face, if `folder` is a snapshot in that cache."""
    match = _CACHED_MODEL.fullmatch(folder.resolve().parent.parent.name)
    return match[1] if match else None


def check_revision(source: str, revision: str | None) -> None:
    if revision is not None and Path(source).exists():
        raise MxtileError(f"--revision is for a model on Hugging Face, and {source} is on this machine. Leave it out")


def _checked(location: Location) -> Location:
    for name in (*SMALL_FILES, *(() if (location.folder / TOKENIZER).exists() else OTHER_VOCABULARIES)):
        _exists(location.folder / name)
    return location


def locate(source: str, revision: str | None = None, *, first_file: str = CONFIG) -> Location:
    """Finds a model or an adapter by its folder, a .safetensors file in it, or its Hugging Face name.

    It downloads no weights. `first_file` is the one that an error names if Hugging Face has none of the files.
    """
    path = Path(source)
    if source and path.is_dir():
        return _checked(Location(folder=path))
    if path.is_file():
        if path.suffix == ".safetensors":
            return _checked(Location(folder=path.parent, named_file=path.name))
        raise MxtileError(f"{path} is not a .safetensors file or a GGUF. Name one of those, or a checkpoint's folder")
    if not _HUB_NAME.fullmatch(source) or path.suffix in (".safetensors", ".gguf"):
        raise MxtileError(
            f"{source}: no such file or folder. Name a checkpoint folder, or a Hugging Face model as OWNER/NAME"
        )
    from mxtile.formats.checkpoint.hub import fetch_snapshot

    snapshot = fetch_snapshot(source, revision, list(dict.fromkeys((first_file, *SMALL_FILES))))
    if not snapshot.unreachable and not (snapshot.folder / TOKENIZER).exists():
        snapshot.fetch_small(OTHER_VOCABULARIES)
    return _checked(Location(folder=snapshot.folder, snapshot=snapshot))


def find_checkpoint(source: str, revision: str | None = None) -> Checkpoint:
    return Checkpoint.at(locate(source, revision))
