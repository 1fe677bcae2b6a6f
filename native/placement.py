"""Decides which parts of a model go on which GPU, from their free memory. What does not fit stays on the CPU."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from mxtile.native.backends import Backend, CpuBackend, select_backend
from mxtile.native.engine import Engine, Limits
from mxtile.native.gpu.backend import GpuBackend
from mxtile.native.gpu.coverage import cpu_only
from mxtile.native.operands import PAGE_TOKENS
from mxtile.native.ops import Embed, Experts, Op
from mxtile.native.program import Program, layers_of, without_experts
from mxtile.native.split_engine import Place, SplitEngine
from mxtile.system.errors import MxtileError

if TYPE_CHECKING:
    from mxtile.native.gpu.footprint import Footprint

CPU = "the CPU"


class Part(NamedTuple):
    """One line of a placement's description."""

    what: str
    where: str
    bytes: int


@dataclass(frozen=True)
class Placement:
    programs: Sequence[Program]
    limits: Limits
    places: Mapping[Op, Place]
    parts: Sequence[Part]
    shortage: str | None = None
    """Why a GPU has none of it."""

    @property
    def is_whole(self) -> bool:
        """Whether GPUs have all the layers, with their experts unless `cpu_moe`, as far as they have kernels."""
        return self.has_all_layers if self.limits.cpu_moe else self._has_on_gpus(list(self.places))

    @property
    def has_all_layers(self) -> bool:
        """The same, wherever the experts are."""
        return self._has_on_gpus(without_experts(list(self.places)))

    def _has_on_gpus(self, ops: Sequence[Op]) -> bool:
        return all(
            isinstance(self.places[op], GpuBackend) for op in set(ops) - cpu_only(ops) if not isinstance(op, Embed)
        )

    @property
    def cpu_weights(self) -> frozenset[str]:
        """The names of the weights that a CPU multiplies by, and that are never sent to a GPU."""
        ops = (op for op, place in self.places.items() if isinstance(place, CpuBackend))
        return frozenset(weight.name for op in ops for weight in op.weights)

    @property
    def host_bytes(self) -> int:
        """Of the weights that stay in the host's memory."""
        ops = (op for op, place in self.places.items() if not (isinstance(place, GpuBackend) and place.copies_weights))
        return _weight_bytes(ops)

    @property
    def summary(self) -> str | None:
        """None if all is in one place."""
        is_split = len(set(self.places.values())) > 1
        return "; ".join(f"{part.what} on {part.where}" for part in self.parts) if is_split else None

    def open(self) -> Engine:
        if len(places := set(self.places.values())) == 1:
            return places.pop().open(self.programs, self.limits)
        return SplitEngine(self.programs, self.places.__getitem__, self.limits)


@dataclass
class Load:
    """What one card has been given."""

    card: GpuBackend
    footprint: "Footprint"
    spare: int
    ops: list[Op] = field(default_factory=list)

    def take(self, ops: Sequence[Op]) -> bool:
        if not self.card.takes(ops) or (size := self.footprint.bytes(ops, beside=self.ops)) > self.spare:
            return False
        self.spare -= size
        self.ops += ops
        return True


def _describe_kernelless(ops: Sequence[Op], limits: Limits) -> Part:
    kinds = ", ".join(dict.fromkeys(op.kind.replace("_", " ") for op in ops))
    return Part(f"the ops that GPUs have no kernel for ({kinds})", CPU, _host_bytes(ops, limits))


def _fill(
    backend: GpuBackend, programs: Sequence[Program], limits: Limits, units: Sequence[Sequence[Op]]
) -> tuple[list[Load], list[Load]]:
    """Gives the units to the cards in order, until none has room. Returns those cards, and each placed unit's."""
    from mxtile.native.gpu.footprint import Footprint

    loads: list[Load] = []
    owners: list[Load] = []
    for card in backend.allowed_cards():
        footprint = Footprint(card.device, programs, limits)
        loads.append(load := Load(card, footprint, footprint.usable_bytes - footprint.work_bytes))
        while len(owners) < len(units) and load.take(units[len(owners)]):
            owners.append(load)
        if len(owners) == len(units):
            break
    return loads, owners


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def _shortage(loads: Sequence[Load], units: Sequence[Sequence[Op]]) -> str:
    needed = loads[0].footprint.bytes([op for unit in units for op in unit]) + loads[0].footprint.work_bytes
    free = " and ".join(f"{load.card.title} has {_megabytes(load.footprint.usable_bytes)}" for load in loads)
    return f"needs {_megabytes(needed)} of GPU memory, but {free} to spare"


def _weight_bytes(ops: Iterable[Op]) -> int:
    weights = {weight for op in ops for weight in ((op.table,) if isinstance(op, Embed) else op.weights)}
    return sum({weight.name: weight.data.size for weight in weights}.values())


def _host_bytes(ops: Sequence[Op], limits: Limits) -> int:
    states = (
        op.state.sequence_bytes(limits.pages * PAGE_TOKENS)
        if op.state.is_paged and limits.pages
        else op.state.sequence_bytes(limits.context) * limits.sequences
        for op in ops
        if op.state
    )
    return _weight_bytes(ops) + sum(states)


def _describe(
    units: Sequence[Sequence[Op]], owners: Sequence[Load | None], limits: Limits, has_experts_apart: bool
) -> Iterator[Part]:
    """The units are the embedding, the layers and the head. The sizes include the KV cache."""
    for _, group in groupby(range(len(units)), lambda at: id(owners[at])):
        own = list(group)
        first, last = own[0], own[-1]
        layers = [at - 1 for at in own if 0 < at < len(units) - 1]
        names = ["the embedding"] * (first == 0)
        names += [f"layers {layers[0]} to {layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"] if layers else []
        names += ["the head"] * (last == len(units) - 1)
        what, ops = (
            " and ".join(filter(None, [", ".join(names[:-1]), names[-1]])),
            [op for at in own for op in units[at]],
        )
        if not (load := owners[first]):
            yield Part(what, CPU, _host_bytes(ops, limits))
            continue
        ops = without_experts(ops) if has_experts_apart else ops
        size = load.footprint.bytes(ops) + load.footprint.work_bytes
        yield Part(what + " without their experts" * has_experts_apart, load.card.title, size)


def _place_experts(
    load: Load, ops: Sequence[Experts], cpu: Backend, limits: Limits, is_streamed: bool
) -> tuple[Place, list[Part]]:
    """Where the experts of a card's layers run. The card's spare memory helps with them, unless it is to be left.

    What an integrated GPU shares with the host is not spare: the experts or their stream's cache need it there.
    """
    from mxtile.native.gpu.shared_experts import SharedExperts

    helps = load.card.takes(ops) and not limits.cpu_moe and not load.card.device.shares_host_memory
    shared = SharedExperts.within(load.spare if helps else 0, load.card, cpu, ops, limits, is_streamed)
    parts = [Part("their experts", f"{CPU}, streamed from disk" if is_streamed else CPU, _host_bytes(ops, limits))]
    if shared.slots:
        what = f"the hottest {shared.slots} of each layer's {ops[0].router.width} experts"
        parts.append(Part(what, load.card.title, shared.cache_bytes))
    if shared.bed_bytes:
        parts.append(Part("two layers' experts at a time in long prompts", load.card.title, shared.bed_bytes))
    return shared if shared.slots or shared.bed_bytes else cpu, parts


def gpu_shares(sizes: Sequence[int]) -> list[float]:
    """For models of these sizes that are opened in turn, the `Limits.gpu_share` that treats them alike."""
    return [size / max(sum(sizes[at:]), 1) for at, size in enumerate(sizes)]


def place(backend: Backend, programs: Sequence[Program], limits: Limits, is_streamed: bool = False) -> Placement:
    """The head goes on a GPU first, and then the layers from the last one down.

    If they do not all fit, the experts stay on the CPU. So do those that are `is_streamed` from disk, and any op that
    has no kernel. Attention that borrows a KV cache runs where the cache is.
    """
    ops = [op for unit in layers_of(programs) for op in unit]
    cpu = select_backend(cpu=True) if isinstance(backend, GpuBackend) else backend
    on_cpu = Placement(programs, limits, dict.fromkeys(ops, cpu), [Part("all", CPU, _host_bytes(ops, limits))])
    if not isinstance(backend, GpuBackend) or limits.gpu_layers == 0:
        return on_cpu
    lacking = cpu_only(ops)
    kernelless, ops = [op for op in ops if op in lacking], [op for op in ops if op not in lacking]
    embedding, *layers, head = units = [[op for op in unit if op not in lacking] for unit in layers_of(programs)]
    wanted = [head, *layers[::-1][: limits.gpu_layers]]
    loads, owners = _fill(backend, programs, limits, wanted)
    is_apart = len(without_experts(ops)) < len(ops) and (is_streamed or limits.cpu_moe or len(owners) < len(wanted))
    if is_apart:
        wanted = list(map(without_experts, wanted))
        loads, owners = _fill(backend, programs, limits, wanted)
    if limits.gpu_layers and len(owners) < len(wanted):
        shortage = _shortage(loads, wanted)
        raise MxtileError(f"--gpu-layers {limits.gpu_layers} {shortage}. Try fewer, or a shorter context (-c)")
    if not owners:
        return replace(on_cpu, shortage=f"its head alone {_shortage(loads, wanted[:1])}")
    if len(owners) > len(layers) and not is_apart and owners[-1].take(embedding):
        owners.append(owners[-1])

    in_order = [*[None] * (len(units) - len(owners)), *reversed(owners)]
    places: dict[Op, Place] = {
        op: load.card if load else cpu for unit, load in zip(units, in_order, strict=True) for op in unit
    }
    parts = list(_describe(units, in_order, limits, is_apart))
    for load in loads if is_apart else ():
        if experts := [op for op in ops if isinstance(op, Experts) and places[op] is load.card]:
            where, more = _place_experts(load, experts, cpu, limits, is_streamed)
            places |= dict.fromkeys(experts, where)
            parts += more
    if apart := [op for op in ops if places[op] is not places[op.keeper]]:
        places |= {op: places[op.keeper] for op in apart}
        parts.append(Part("attention that reads an earlier layer's KV cache", "that layer's device", 0))
    if kernelless:
        places |= dict.fromkeys(kernelless, cpu)
        parts.append(_describe_kernelless(kernelless, limits))
    return Placement(programs, limits, places, parts)
