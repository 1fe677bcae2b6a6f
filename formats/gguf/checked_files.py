"""Compares a GGUF with its checksums before it is used, and remembers that it passed until it changes."""

import logging
import os
import zlib
from contextlib import suppress
from pathlib import Path

from mxtile.formats.gguf.checksums import check_model
from mxtile.formats.gguf.spec import CHECKSUMS_KEY
from mxtile.formats.model import ModelFile
from mxtile.system.cache_folder import cache_root
from mxtile.system.change_stamps import change_stamps, is_past_last_tick
from mxtile.system.errors import MxtileError

FOLDER = "checked"
RECORDS = 1 << 16
"""The most record files in the folder. Two paths that hash to the same record are merely checked more often."""
NOTICEABLE_BYTES = 10**9

log = logging.getLogger(__name__)


def _record(model: ModelFile) -> Path:
    return cache_root() / FOLDER / f"{zlib.crc32(os.fsencode(model.parts[0].resolve())) % RECORDS:04x}"


def require_intact(model: ModelFile) -> None:
    """Reads all of a GGUF that has checksums, unless that was done since it last changed."""
    if CHECKSUMS_KEY not in model.metadata:
        return
    opened = {tensor.place.file for tensor in model.tensors.values() if tensor.place}
    stamps = change_stamps(model.parts, opened)
    with suppress(OSError, MxtileError):
        if stamps and _record(model).read_bytes() == repr(stamps).encode():
            return
    if model.file_bytes() >= NOTICEABLE_BYTES:
        log.info("Checking %s against its checksums (once)", model.path)
    is_old_enough = stamps is not None and is_past_last_tick(stamps)
    check_model(model)
    with suppress(OSError, MxtileError):  # Without a cache to write to, the file is checked each time.
        if is_old_enough and change_stamps(model.parts, opened) == stamps:
            (record := _record(model)).parent.mkdir(parents=True, exist_ok=True)
            record.write_bytes(repr(stamps).encode())


def forget_check(model: ModelFile) -> None:
    """Forgets that the file passed, for damage that came without a write, as from a failing disk."""
    with suppress(OSError, MxtileError):
        _record(model).unlink()
