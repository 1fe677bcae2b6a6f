"""Fetches the parts of a Hugging Face model that are needed, into the usual cache."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from mxtile.formats.errors import MxtileError
from mxtile.formats.safetensors_file import StoredTensor

log = logging.getLogger(__name__)


class _NoBar(tqdm):
    """For the small files, whose bar the library would draw even without a terminal."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise MxtileError(
            f"{name} is a gated model. Accept its terms on its Hugging Face page, then run `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise MxtileError(
            f"{name} is neither a folder here nor a model on Hugging Face. "
            "Check the spelling; for a private model, run `hf auth login`"
        ) from error
    except Exception as error:  # The library's HTTP client, and so its exceptions, differ between versions.
        cause = re.split(r"\.\s|\n", str(error).strip())[0] or type(error).__name__
        raise MxtileError(
            f"{name} is not a folder here, and cannot be fetched from Hugging Face. "
            f"Check the name and the network. ({cause[:200]})"
        ) from error


@dataclass(frozen=True)
class Snapshot:
    """One revision of a model, and the cache's folder for it."""

    name: str
    folder: Path

    def fetch(self, file: str) -> None:
        """Downloads a file into the folder, if the model has it."""
        log.info("Downloading %s of %s", file, self.name)
        with _explained(self.name):
            try:
                huggingface_hub.hf_hub_download(self.name, file, revision=self.folder.name)
            except errors.EntryNotFoundError as error:
                if isinstance(error, errors.LocalEntryNotFoundError):
                    raise

    def list_tensors(self, file: str) -> list[StoredTensor] | None:
        """The header of a .safetensors file, without its data; None if the model has no such file."""
        with _explained(self.name):
            try:
                header = huggingface_hub.parse_safetensors_file_metadata(self.name, file, revision=self.folder.name)
            except errors.EntryNotFoundError:
                return None
        return [
            StoredTensor(self.folder / file, name, entry.dtype, tuple(entry.shape), *entry.data_offsets)
            for name, entry in header.tensors.items()
        ]


def fetch_snapshot(name: str, files: Sequence[str]) -> Snapshot:
    """Downloads those of `files` that the model has. Without a network, what is cached is used."""
    with _explained(name):
        folder = huggingface_hub.snapshot_download(name, allow_patterns=list(files), tqdm_class=_NoBar)
    return Snapshot(name, Path(folder))
