"""From a GGUF to the same model in another layout: the function behind `mxtile repack`."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.formats.gguf.checksums import ChecksumGuard
from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.gguf.summary import file_type_key
from mxtile.formats.gguf.writer import fill_gguf, gguf_size
from mxtile.formats.model import ModelFile, TensorInfo
from mxtile.formats.progress import Progress, silent
from mxtile.formats.quant.layouts import as_matrices
from mxtile.formats.quant.table import LAYOUTS
from mxtile.native.packing.binding import crc32, packing_library
from mxtile.recipes.parallel import Workers
from mxtile.recipes.repack.layout_conversion import Loss, Move, long_slices, plan_conversion
from mxtile.recipes.repack.loaders import obstacles, why_not_run
from mxtile.recipes.repack.originals import ORIGINAL_KEYS, original_keys, read_originals
from mxtile.recipes.repack.restating import check_export, text_changes, with_export_keys, without_export_keys
from mxtile.recipes.written import Change, Written, name_some
from mxtile.system.errors import MxtileError
from mxtile.system.output_file import atomic_output, check_output

log = logging.getLogger(__name__)


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise MxtileError(f"there is no layout {layout!r}. Choose one of {', '.join(LAYOUTS)}")


def _keep_freed_memory() -> None:
    """glibc keeps twice the largest block ever freed. With less, it hands back each slice and faults in the next."""
    np.empty(16 << 20, np.uint8)


def _plan(model: ModelFile, layout: str, scan: bool, workers: Workers, progress: Progress) -> list[Move]:
    originals, moves = read_originals(model), []
    planned = workers.map(
        lambda tensor: plan_conversion(model, tensor, layout, originals.get(tensor.name), scan=scan),
        model.tensors.values(),
    )
    for move in planned:
        moves.append(move)
        progress(0, 1, move.name)
    replaced = {old.name for move in moves if move.siblings is not None for old in model.siblings(move.name)}
    return [move for move in moves if move.name not in replaced]


def _metadata(model: ModelFile, layout: str, moves: Sequence[Move]) -> dict[str, Any]:
    originals = read_originals(model) if layout == "ggml" else {}
    originals |= {move.name: move.original for move in moves if move.original}
    kept = {key: value for key, value in model.metadata.items() if key not in ORIGINAL_KEYS}
    return kept | file_type_key(moves) | original_keys(originals)


class _Stream:
    """The output's tensor data. The input's checksums are compared on the way."""

    def __init__(self, model: ModelFile, moves: Sequence[Move]) -> None:
        self._model, self._moves = model, moves
        self.losses: dict[str, Loss] = defaultdict(Loss)

    def data(self, workers: Workers, progress: Progress) -> Iterator[Bytes]:
        def jobs(move: Move) -> Iterator[tuple[Move, int, int, int]]:
            experts = range(as_matrices(move.shape)[0])
            return ((move, expert, *rows) for expert in experts for rows in long_slices(move.shape, expert))

        def convert(job: tuple[Move, int, int, int]) -> tuple[Bytes, Bytes, Loss]:
            move, expert, start, stop = job
            body = move.source.rows(start, stop)
            return body, *move.convert(body, expert, stop - start)

        guard = ChecksumGuard(self._model)
        pieces = workers.map(convert, (job for move in self._moves for job in jobs(move)))
        done, total = 0, sum(move.stored_bytes for move in self._moves)
        for move in self._moves:
            yield np.frombuffer(move.header, np.uint8)
            checksum, done = crc32(memoryview(move.source.header()), 0), done + len(move.header)
            for _ in jobs(move):
                before, after, loss = next(pieces)
                checksum, done = crc32(before.data, checksum), done + after.size
                self.losses[move.name] += loss
                progress(done, total, move.name)
                yield after
            guard.compare(move.name, checksum)
            guard.check(self._model.siblings(move.name))
            yield from (sibling.read() for sibling in move.siblings or ())


def _report(moves: Sequence[Move], losses: Mapping[str, Loss]) -> dict[str, Change]:
    """Logs each kind of change once, and warns separately of each tensor whose values changed."""
    alike: dict[str, list[Move]] = defaultdict(list)
    for move in moves:
        if move.note:
            alike[move.note].append(move)
    for note, group in alike.items():
        before, after = sum(move.source.stored_bytes for move in group), sum(move.stored_bytes for move in group)
        growth = f"; it grows by {after / before - 1:.0%}, to {after / 1e6:.1f} MB" if after > before else ""
        log.info("%s: %s%s", name_some([move.name for move in group]), note, growth)
    changes = {}
    for move in moves:
        loss, note = losses.get(move.name, Loss()), move.note
        if loss.weights:
            cause = f"{loss.weights:,} of {move.weights:,} weights change, by at most {loss.largest:.3g}"
            log.warning("%s is not kept exactly in %s: %s", move.name, move.format.name, cause)
            note = f"{note}; {cause}"
        source = move.source.format.name, move.source.stored_bytes
        changes[move.name] = Change(*source, note, not loss.weights, loss.largest)
    return changes


def _entries(moves: Sequence[Move]) -> list[TensorInfo]:
    return [entry for move in moves for entry in (move, *(move.siblings or ()))]


def contents_in_layout(model: ModelFile, layout: str) -> tuple[dict[str, Any], list[TensorInfo]]:
    """The metadata and the tensors that a dry run finds."""
    with Workers(1) as workers:
        moves = _plan(model, layout, False, workers, silent)
    return _metadata(model, layout, moves), _entries(moves)


def write_in_layout(
    model: ModelFile,
    output: Path,
    file: BinaryIO | None,
    layout: str,
    workers: Workers,
    progress: Progress,
    *,
    opened: ModelFile | None = None,
    not_run: str | None = None,
) -> Written:
    """Writes `model` in `layout` to `file`, the future `output`. With no `file` it is a dry run and reads no weights.

    `model` has the settings that the output gets. `opened` is the GGUF that it was made from, with its checksums, and
    `not_run` says why mxtile cannot run that, if so.
    """
    _keep_freed_memory()
    if file:
        packing_library()
    moves = _plan(model, layout, file is not None, workers, progress)
    metadata, stream = _metadata(model, layout, moves), _Stream(opened or model, moves)
    entries = _entries(moves)
    if file:
        fill_gguf(file, metadata, entries, stream.data(workers, progress), crc32)
    size, changes = gguf_size(metadata, entries), _report(moves, stream.losses)
    return Written(output, size, entries, changes, obstacles=obstacles(model, entries, not_run))


def repack(
    source: Path, output: Path, layout: str, *, threads: int = 1, force: bool = False, progress: Progress = silent
) -> Written:
    """Writes the GGUF `source` in `layout`. The result says, for each tensor, whether its values were kept exactly."""
    check_layout(layout)
    model = without_export_keys(opened := open_gguf(source))
    check_output(output, force=force, inputs=model.parts)
    if not (not_run := why_not_run(model)) and layout == "ggml":
        check_export(model, text := text_changes(model))
        model = with_export_keys(model, text)
    size = gguf_size(*contents_in_layout(model, layout))
    with atomic_output(output, size, force=force, inputs=model.parts) as file, Workers(threads) as workers:
        return write_in_layout(model, output, file, layout, workers, progress, opened=opened, not_run=not_run)
