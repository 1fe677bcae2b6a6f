"""Fetches the parts of a Hugging Face model that are needed, into the usual cache.

Files are asked for by name, since a mirror need not serve a listing of the repository.
"""

import errno
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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


class _HiddenProgress(tqdm):
    """A disabled progress bar for small files; huggingface_hub would draw one even without a terminal."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _add_timeouts(request: Any) -> None:
    """Gives a request the timeouts it lacks; huggingface_hub would wait forever for some responses."""
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {key: limit or constants.HF_HUB_DOWNLOAD_TIMEOUT for key, limit in limits.items()}


def _disk_error(error: Exception) -> str | None:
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


def _explanation(error: Exception, name: str) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is a gated model. Accept its terms on its Hugging Face page, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{name} is neither a folder here nor a model on Hugging Face. "
            "Check the spelling; for a private model, run `hf auth login`"
        )
    if fault := _disk_error(error):
        return (
            f"cannot download {name} into {constants.HF_HUB_CACHE}: {fault}. "
            "Make room, or set HF_HUB_CACHE to a writable folder"
        )
    return (
        f"{name} is not a folder here, and cannot be fetched from Hugging Face: {_cause(error)}. "
        "Check the name and the network"
    )


@contextmanager
def _request(name: str, unreachable: MxtileError | None = None) -> Iterator[None]:
    """Explains a request's errors, and makes it fail early if the server is silent or the file does not fit the disk.

    A file that the server lacks is no error, and only ends the block. A mirror reports that by HTTP status alone.
    """
    if unreachable:
        raise unreachable
    try:
        with ExitStack() as undo, warnings.catch_warnings():
            warnings.filterwarnings("error", NO_ROOM_WARNING)
            hooks = huggingface_hub.get_session().event_hooks["request"]
            hooks.append(_add_timeouts)
            undo.callback(hooks.remove, _add_timeouts)
            yield
    except Exception as error:  # The library's HTTP client, and so its exceptions, differ between versions.
        is_missing = getattr(_http_response(error), "status_code", None) == NOT_FOUND
        if not is_missing or isinstance(error, errors.RepositoryNotFoundError):
            raise MxtileError(_explanation(error, name)) from error


@dataclass(frozen=True)
class Snapshot:
    """One revision of a model, and the cache's folder for it."""

    name: str
    folder: Path
    unreachable: MxtileError | None = None
    """The error that forced cache-only use. Nothing is downloaded then, as the snapshot might lack a small file."""

    def fetch(self, file: str) -> None:
        """Downloads a file into the folder, if the model has it."""
        with _request(self.name, self.unreachable):
            log.info("Downloading %s of %s", file, self.name)
            huggingface_hub.hf_hub_download(self.name, file, revision=self.folder.name)

    def fetch_small(self, files: Sequence[str]) -> None:
        """Downloads those of `files` that the model has, without a word."""
        for file in files:
            with _request(self.name, self.unreachable):
                huggingface_hub.hf_hub_download(self.name, file, revision=self.folder.name, tqdm_class=_HiddenProgress)

    def list_tensors(self, file: str) -> list[StoredTensor] | None:
        """The header of a .safetensors file, without its data; None if the model has no such file."""
        with _request(self.name, self.unreachable):
            header = huggingface_hub.parse_safetensors_file_metadata(self.name, file, revision=self.folder.name)
            return [
                StoredTensor(self.folder / file, name, entry.dtype, tuple(entry.shape), *entry.data_offsets)
                for name, entry in header.tensors.items()
            ]
        return None

    def list_files(self) -> list[str]:
        """The top-level files, as a last resort for unusually named weights. Empty if the server gives no listing."""
        with suppress(MxtileError), _request(self.name, self.unreachable):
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


def _ask_for(name: str, revision: str | None, file: str) -> Any:
    """What the server says of a file, or None if it lacks that. A download would hide a lost network, or retry."""
    with _request(name):
        url = huggingface_hub.hf_hub_url(name, file, revision=revision)
        return huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return None


def _cached_files(name: str, revision: str | None, files: Sequence[str]) -> list[Path]:
    found = [huggingface_hub.try_to_load_from_cache(name, file, revision=revision) for file in files]
    return [Path(path) for path in found if isinstance(path, str)]


def fetch_files(name: str, files: Sequence[str]) -> Path:
    """Downloads all `files` from one commit, and returns the first. If the server cannot be asked, the cache serves."""
    try:
        known = _ask_for(name, None, files[0])
    except MxtileError:
        if len(cached := _cached_files(name, None, files)) == len(files):
            return cached[0]
        raise
    _clear_killed_downloads(name)
    paths: list[Path] = []
    for number, file in enumerate(files):
        if known:
            with _request(name):
                if not _cached_files(name, known.commit_hash, [file]):
                    log.info("Downloading %s of %s", file, name)
                commit = known.commit_hash if number else None  # Only a branch's name records where the branch is.
                paths.append(Path(huggingface_hub.hf_hub_download(name, file, revision=commit)))
        if len(paths) == number:
            raise MxtileError(f"{name}/{file} is neither a file here nor on Hugging Face. Check the name")
    return paths[0]


def fetch_snapshot(name: str, revision: str | None, files: Sequence[str]) -> Snapshot:
    """Downloads those of `files` that the model has. If the server cannot be asked, what is cached is used."""
    try:
        _ask_for(name, revision, files[0])
    except MxtileError as failure:
        if cached := _cached(name, revision, files):
            return Snapshot(name, cached, failure)
        raise
    _clear_killed_downloads(name)
    folder = None
    for file in files:
        with _request(name):
            commit = folder.name if folder else revision  # The first file pins the commit for the rest.
            folder = Path(
                huggingface_hub.hf_hub_download(name, file, revision=commit, tqdm_class=_HiddenProgress)
            ).parent
    if folder is None:
        wanted, remedy = (f"{name} at revision {revision}", " and --revision") if revision else (name, "")
        raise MxtileError(
            f"{wanted} is not a folder here, and Hugging Face has no {files[0]} for it (HTTP status {NOT_FOUND}). "
            f"Check the name{remedy}"
        )
    return Snapshot(name, folder)
