"""From a GGUF to the same model in another layout: the function behind `mxtile repack`."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.formats.gguf.checksums import ChecksumGuard
from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.gguf.spec import FILE_TYPE_KEY
from mxtile.formats.gguf.summary import file_type_key
from mxtile.formats.gguf.writer import gguf_size
from mxtile.formats.model import ModelFile, TensorInfo
from mxtile.formats.progress import Progress, silent
from mxtile.formats.quant.layouts import as_matrices
from mxtile.formats.quant.table import LAYOUTS
from mxtile.native.packing.binding import crc32, packing_library
from mxtile.recipes.destination import Destination
from mxtile.recipes.parallel import Workers
from mxtile.recipes.repack.export_keys import check_export, text_changes, with_export_keys, without_export_keys
from mxtile.recipes.repack.layout_conversion import Conversion, Loss, long_slices, plan_conversion
from mxtile.recipes.repack.loaders import obstacles, why_not_run
from mxtile.recipes.repack.originals import ORIGINAL_KEYS, original_keys, read_originals
from mxtile.recipes.repack.stock_files import is_stock_again, keeps_its_keys, stock_file_keys
from mxtile.recipes.written import Change, Written, name_some
from mxtile.system.errors import MxtileError
from mxtile.system.mapping import closing_mappings, keep_freed_memory
from mxtile.system.output_file import check_output

log = logging.getLogger(__name__)


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise MxtileError(f"there is no layout {layout!r}. Choose one of {', '.join(LAYOUTS)}")


def _plan(model: ModelFile, layout: str, scan: bool, workers: Workers, progress: Progress) -> list[Conversion]:
    originals, targets = {} if keeps_its_keys(model, layout) else read_originals(model), []
    planned = workers.map(
        lambda tensor: plan_conversion(model, tensor, layout, originals.get(tensor.name), scan=scan),
        model.tensors.values(),
    )
    for target in planned:
        targets.append(target)
        progress(0, 1, target.name)
    replaced = {old.name for target in targets if target.siblings is not None for old in model.siblings(target.name)}
    return [target for target in targets if target.name not in replaced]


def _metadata(model: ModelFile, layout: str, targets: Sequence[Conversion]) -> dict[str, Any]:
    if keeps_its_keys(model, layout):
        return dict(stock_file_keys(model, layout))
    originals = read_originals(model) if layout == "ggml" else {}
    originals |= {target.name: target.original for target in targets if target.original}
    kept = {key: value for key, value in model.metadata.items() if key not in ORIGINAL_KEYS}
    return kept | file_type_key(targets, kept.get(FILE_TYPE_KEY)) | original_keys(originals)


def _data(
    model: ModelFile, targets: Sequence[Conversion], losses: dict[str, Loss], workers: Workers, progress: Progress
) -> Iterator[Bytes]:
    """Yields the output's tensor data. On the way it adds to `losses`, and verifies the input's checksums."""

    def jobs(target: Conversion) -> Iterator[tuple[Conversion, int, int, int]]:
        experts = range(as_matrices(target.shape)[0])
        return ((target, expert, *rows) for expert in experts for rows in long_slices(target.shape, expert))

    def convert(job: tuple[Conversion, int, int, int]) -> tuple[Bytes, Bytes, Loss]:
        target, expert, start, stop = job
        body = target.source.rows(start, stop)
        return body, *target.convert(body, expert, stop - start)

    guard = ChecksumGuard(model)
    pieces = workers.map(convert, (job for target in targets for job in jobs(target)))
    done, total = 0, sum(target.stored_bytes for target in targets)
    for target in targets:
        yield np.frombuffer(target.header, np.uint8)
        checksum, done = crc32(memoryview(target.source.header()), 0), done + len(target.header)
        for _ in jobs(target):
            before, after, loss = next(pieces)
            checksum, done = crc32(before.data, checksum), done + after.size
            losses[target.name] += loss
            progress(done, total, target.name)
            yield after
        guard.compare(target.name, checksum)
        guard.check(model.siblings(target.name))
        yield from (sibling.read() for sibling in target.siblings or ())


def _report(targets: Sequence[Conversion], losses: Mapping[str, Loss]) -> dict[str, Change]:
    """Logs each kind of change once, and warns separately of each tensor whose values changed."""
    alike: dict[str, list[Conversion]] = defaultdict(list)
    for target in targets:
        if target.note:
            alike[target.note].append(target)
    for note, group in alike.items():
        before, after = sum(each.source.stored_bytes for each in group), sum(each.stored_bytes for each in group)
        growth = f"; it grows by {after / before - 1:.0%}, to {after / 1e6:.1f} MB" if after > before else ""
        log.info("%s: %s%s", name_some([target.name for target in group]), note, growth)
    changes = {}
    for target in targets:
        loss, note = losses[target.name], target.note
        if loss.weights:
            cause = f"{loss.weights:,} of {target.weights:,} weights change, by at most {loss.largest:.3g}"
            log.warning("%s is not kept exactly in %s: %s", target.name, target.format.name, cause)
            note = f"{note}; {cause}"
        source = target.source.format.name, target.source.stored_bytes
        changes[target.name] = Change(*source, note, not loss.weights, loss.largest)
    return changes


def _entries(targets: Sequence[Conversion]) -> list[TensorInfo]:
    return [entry for target in targets for entry in (target, *(target.siblings or ()))]


def contents_in_layout(model: ModelFile, layout: str) -> tuple[dict[str, Any], list[TensorInfo]]:
    """The metadata and tensor list that `model` would have in `layout`. It reads no weights."""
    with Workers(1) as workers:
        targets = _plan(model, layout, False, workers, silent)
    return _metadata(model, layout, targets), _entries(targets)


def write_in_layout(
    model: ModelFile,
    destination: Destination,
    layout: str,
    workers: Workers,
    progress: Progress,
    *,
    opened: ModelFile | None = None,
    not_run: str | None = None,
) -> Written:
    """Writes `model` in `layout` to `destination`. If that is not open, this is a dry run and reads no weights.

    `model` has the settings that the output gets. `opened` is the GGUF that it was made from, with its checksums, and
    `not_run` says why mxtile cannot run that, if so.
    """
    keep_freed_memory()
    if destination.is_open:
        packing_library()
    targets = _plan(model, layout, destination.is_open, workers, progress)
    metadata, entries = _metadata(model, layout, targets), _entries(targets)
    losses, bare = {target.name: Loss() for target in targets}, is_stock_again(model, layout)
    files = destination.write(metadata, entries, _data(opened or model, targets, losses, workers, progress), bare=bare)
    # A conversion would keep its source mapped.
    listed = [TensorInfo(entry.name, entry.shape, entry.format, entry.layout) for entry in entries]
    return Written(files, listed, _report(targets, losses), obstacles=obstacles(model, entries, not_run, len(files)))


@closing_mappings()
def repack(
    source: Path, output: Path, layout: str, *, threads: int = 1, force: bool = False, progress: Progress = silent
) -> Written:
    """Writes the GGUF `source` in `layout`. The result says, for each tensor, whether its values were kept exactly."""
    check_layout(layout)
    is_stock = keeps_its_keys(opened := open_gguf(source), layout)
    model = opened if is_stock else without_export_keys(opened)
    check_output(output, force=force, inputs=model.parts)
    if not (not_run := why_not_run(model)) and layout == "ggml" and not is_stock:
        check_export(model, text := text_changes(model))
        model = with_export_keys(model, text)
    size = gguf_size(*contents_in_layout(model, layout), bare=is_stock_again(model, layout))
    with ExitStack() as stack, Workers(threads) as workers:
        (destination := Destination(output, force=force, inputs=model.parts)).open(stack, size)
        return write_in_layout(model, destination, layout, workers, progress, opened=opened, not_run=not_run)
