"""Fetches the parts of a Hugging Face model that are needed, into the usual cache.

Files are asked for by name, since a mirror need not serve a listing of the repository.
"""

import errno
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from mxtile.formats.checkpoint.safetensors_file import StoredTensor
from mxtile.system.errors import MxtileError
from mxtile.system.temporary_files import remove_if_abandoned

NO_ROOM_WARNING = "Not enough free disk space"
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR)
NOT_FOUND = 404

log = logging.getLogger(__name__)


class _NoBar(tqdm):
    """A disabled progress bar for small files; huggingface_hub would draw one even without a terminal."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _limit_wait(request: Any) -> None:
    """Gives a request the timeouts it lacks; huggingface_hub would wait forever for some responses."""
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {key: limit or constants.HF_HUB_DOWNLOAD_TIMEOUT for key, limit in limits.items()}


@contextmanager
def _failing_early() -> Iterator[None]:
    """Makes downloads fail early if the server does not respond or the file does not fit on the disk."""
    hooks = getattr(huggingface_hub.get_session(), "event_hooks", {}).get("request", [])  # Older versions have none.
    hooks.append(_limit_wait)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", NO_ROOM_WARNING)
            yield
    finally:
        hooks.remove(_limit_wait)


def _disk_fault(error: Exception) -> str | None:
    """The disk error behind `error`, if any. Xet downloads report it only in the message, without an errno."""
    if isinstance(error, OSError) and error.errno in DISK_ERRORS:
        return error.strerror
    return "No space left on device" if re.search(f"{NO_ROOM_WARNING}|No space left", str(error)) else None


def _http_response(error: BaseException) -> Any:
    """The server's answer that led to the error, which the library may have wrapped in one of its own."""
    response = getattr(error, "response", None)
    return _http_response(error.__cause__) if response is None and error.__cause__ else response


def _cause(error: BaseException) -> str:
    """What went wrong in one line. An address is given without its password and its query."""
    if (response := _http_response(error)) is not None:
        address = re.sub(r"(?<=//)[^/]*@|\?.*", "", str(response.url))
        reason = response.headers.get("X-Error-Message")
        return f"{address} answers with HTTP status {response.status_code}" + (f" ({reason})" if reason else "")
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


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
        raise MxtileError(
            f"{name} is not a folder here, and cannot be fetched from Hugging Face: {_cause(error)}. "
            "Check the name and the network"
        ) from error


@contextmanager
def _unless_absent() -> Iterator[None]:
    """Suppresses the error for a file that the server lacks. A mirror reports that only by HTTP status 404."""
    try:
        yield
    except Exception as error:
        is_missing = getattr(_http_response(error), "status_code", None) == NOT_FOUND
        if not is_missing or isinstance(error, errors.RepositoryNotFoundError):
            raise


@dataclass(frozen=True)
class Snapshot:
    """One revision of a model, and the cache's folder for it."""

    name: str
    folder: Path
    unreachable: MxtileError | None = None
    """The error that forced cache-only use. Nothing is downloaded then, as the snapshot might lack a small file."""

    @contextmanager
    def _request(self) -> Iterator[None]:
        if self.unreachable:
            raise self.unreachable
        with _explained(self.name), _unless_absent():
            yield

    def fetch(self, file: str) -> None:
        """Downloads a file into the folder, if the model has it."""
        with self._request():
            log.info("Downloading %s of %s", file, self.name)
            huggingface_hub.hf_hub_download(self.name, file, revision=self.folder.name)

    def list_tensors(self, file: str) -> list[StoredTensor] | None:
        """The header of a .safetensors file, without its data; None if the model has no such file."""
        with self._request():
            header = huggingface_hub.parse_safetensors_file_metadata(self.name, file, revision=self.folder.name)
            return [
                StoredTensor(self.folder / file, name, entry.dtype, tuple(entry.shape), *entry.data_offsets)
                for name, entry in header.tensors.items()
            ]
        return None

    def list_files(self) -> list[str]:
        """The top-level files, as a last resort for unusually named weights. Empty if the server gives no listing."""
        with suppress(MxtileError), self._request():
            siblings = huggingface_hub.model_info(self.name, revision=self.folder.name).siblings
            return [sibling.rfilename for sibling in siblings or () if "/" not in sibling.rfilename]
        return []


def _clear_killed_downloads(name: str) -> None:
    """Removes unlocked partial downloads. huggingface_hub names each anew and never resumes or removes it."""
    cache, model = Path(constants.HF_HUB_CACHE), f"models--{name.replace('/', '--')}"
    for path in (cache / model / "blobs").glob("*.????????.incomplete"):
        remove_if_abandoned(path, cache / ".locks" / model / f"{path.name.split('.')[0]}.lock")


def _cached(name: str, revision: str | None, files: Sequence[str]) -> Path | None:
    """The cached snapshot's folder, if it has weights. Weights come last, so an interrupted download has none."""
    with suppress(OSError, ValueError):
        found = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=list(files), local_files_only=True
        )
        return Path(found) if any(Path(found).glob("*.safetensors")) else None
    return None


def fetch_snapshot(name: str, revision: str | None, files: Sequence[str]) -> Snapshot:
    """Downloads those of `files` that the model has. If the server cannot be asked, what is cached is used."""
    try:
        with _explained(name), _unless_absent():  # A download would hide a lost network, or retry for half a minute.
            url = huggingface_hub.hf_hub_url(name, files[0], revision=revision)
            huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except MxtileError as failure:
        if cached := _cached(name, revision, files):
            return Snapshot(name, cached, failure)
        raise
    _clear_killed_downloads(name)
    folder = None
    for file in files:
        with _explained(name), _unless_absent():
            commit = folder.name if folder else revision  # The first file pins the commit for the rest.
            folder = Path(huggingface_hub.hf_hub_download(name, file, revision=commit, tqdm_class=_NoBar)).parent
    if folder is None:
        wanted, remedy = (f"{name} at revision {revision}", " and --revision") if revision else (name, "")
        raise MxtileError(
            f"{wanted} is not a folder here, and Hugging Face has no {files[0]} for it (HTTP status {NOT_FOUND}). "
            f"Check the name{remedy}"
        )
    return Snapshot(name, folder)
