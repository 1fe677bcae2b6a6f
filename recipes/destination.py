"""Where a GGUF is written: one file, or the parts of a split one."""

import glob
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from mxtile.formats.arrays import Bytes
from mxtile.formats.gguf.reader import part_name
from mxtile.formats.gguf.writer import fill_parts, gguf_parts
from mxtile.formats.model import TensorInfo
from mxtile.native.packing.binding import crc32
from mxtile.system.file_io import sync
from mxtile.system.output_file import atomic_output, check_output

log = logging.getLogger(__name__)


def _stem(output: Path) -> str:
    return output.name.removesuffix(".gguf")


def existing_parts(output: Path) -> list[Path]:
    """The files that splitting `output` might replace."""
    return sorted(output.parent.glob(f"{glob.escape(_stem(output))}-{'[0-9]' * 5}-of-{'[0-9]' * 5}.gguf"))


@dataclass
class Destination:
    """Until it is opened it writes nothing, as in a dry run."""

    output: Path
    limit: int | None = None
    """The most bytes in a file. A larger GGUF is split."""
    force: bool = False
    inputs: Sequence[Path] = ()
    _stack: ExitStack | None = None
    _files: dict[Path, BinaryIO] = field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        return self._stack is not None

    def _open(self, path: Path, room: int) -> BinaryIO:
        if path not in self._files:
            assert self._stack is not None
            opened = atomic_output(path, room, force=self.force, inputs=self.inputs, only_if_written=True)
            self._files[path] = self._stack.enter_context(opened)
        return self._files[path]

    def open(self, stack: ExitStack, room: int) -> None:
        """Locks the output. The files take their names when `stack` closes without an exception."""
        self._stack = stack
        self._open(self.output, room)

    def write(
        self, metadata: Mapping[str, Any], tensors: Sequence[TensorInfo], data: Iterable[Bytes], *, bare: bool = False
    ) -> dict[Path, int]:
        """Returns each file's size."""
        parts = gguf_parts(metadata, tensors, self.limit, bare=bare)
        names = (part_name(_stem(self.output), number, len(parts)) for number in range(len(parts)))
        paths = list(map(self.output.with_name, names)) if len(parts) > 1 else [self.output]
        for path, part in zip(paths, parts, strict=True):
            if self.limit and part.size > self.limit:
                content = part.tensors[0].name if part.tensors else "the metadata"
                log.warning("%s exceeds --split-max-size, as %s alone takes %.1f MB", path, content, part.size / 1e6)
        if self.output not in paths and self.output.exists():
            log.warning("%s is an earlier file, and stays as it is. The new one starts with %s", self.output, paths[0])
        if self.is_open:
            files = [self._open(path, part.size) for path, part in zip(paths, parts, strict=True)]
            fill_parts(files, parts, data, crc32, bare=bare)
        return {path: part.size for path, part in zip(paths, parts, strict=True)}

    def finish(self) -> None:
        """Does all that could still prevent the files from taking their names."""
        for path, file in self._files.items():
            sync(file)
            check_output(path, force=self.force)
