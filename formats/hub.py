"""Fetches the parts of a Hugging Face model that are needed, into the usual cache."""

import errno
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from mxtile.formats.errors import MxtileError
from mxtile.formats.leftovers import remove_if_abandoned
from mxtile.formats.safetensors_file import StoredTensor

NO_ROOM_WARNING = "Not enough free disk space"
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR)

log = logging.getLogger(__name__)


class _NoBar(tqdm):
    """For the small files, whose bar the library would draw even without a terminal."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _limit_wait(request: Any) -> None:
    """The library would wait for ever for some answers."""
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {key: limit or constants.HF_HUB_DOWNLOAD_TIMEOUT for key, limit in limits.items()}


@contextmanager
def _failing_early() -> Iterator[None]:
    """On a server that stays silent, and on a file that the disk has no room for."""
    hooks = getattr(huggingface_hub.get_session(), "event_hooks", {}).get("request", [])  # Older versions have none.
    hooks.append(_limit_wait)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", NO_ROOM_WARNING)
            yield
    finally:
        hooks.remove(_limit_wait)


def _disk_fault(error: Exception) -> str | None:
    """Xet downloads give the system's error only in words."""
    if isinstance(error, OSError) and error.errno in DISK_ERRORS:
        return error.strerror
    return "No space left on device" if re.search(f"{NO_ROOM_WARNING}|No space left", str(error)) else None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        with _failing_early():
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
        if fault := _disk_fault(error):
            raise MxtileError(
                f"cannot download {name} into {constants.HF_HUB_CACHE}: {fault}. "
                "Make room, or set HF_HUB_CACHE to a writable folder"
            ) from error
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


def _clear_killed_downloads(name: str) -> None:
    """The library names each afresh, so it neither resumes nor removes them. It holds a lock while it writes one."""
    cache, model = Path(constants.HF_HUB_CACHE), f"models--{name.replace('/', '--')}"
    for path in (cache / model / "blobs").glob("*.????????.incomplete"):
        remove_if_abandoned(path, cache / ".locks" / model / f"{path.name.split('.')[0]}.lock")


def fetch_snapshot(name: str, files: Sequence[str]) -> Snapshot:
    """Downloads those of `files` that the model has. Without a network, what is cached is used."""
    with _explained(name):
        _clear_killed_downloads(name)
        folder = huggingface_hub.snapshot_download(name, allow_patterns=list(files), tqdm_class=_NoBar)
    return Snapshot(name, Path(folder))
