"""Joins a single token's products and attentions into chains, each of which is one launch. NVIDIA only."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mxtile.native.gpu.attention import SingleAttention
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import C, ffi
from mxtile.native.gpu.launches import FLOAT, Fields, Launch, divide_up
from mxtile.native.gpu.mailboxes import Mailboxes, Value, room_for
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import Module
from mxtile.native.gpu.products import Product

Step = Product | SingleAttention

PIECE_BYTES, SMALL_PIECE_BYTES = 18_432, 6912
"""The most in a piece, and on a card with less than `AMPLE_SHARED_BYTES` for a block."""
AMPLE_SHARED_BYTES = 150_000
PIECE_COST = 3
"""What a warp spends on starting and ending its chunk of a piece, in tiles."""
BYTES_AHEAD, BYTES_DUE = 13_000, 40_000
"""About how many bytes a block has in flight, before it needs them and once it does. fetching.h says why."""
FEWEST_ROUND_PIECES = 32
CACHE_LINE = 128
BLOCK_SUMS_BYTES = 4 * FLOAT
PIECE_SUMS_BYTES = C.TILE_ROWS * C.TEAM_WARPS * FLOAT
HELPING_WARPS = 2


def _whole_lines(size: int) -> int:
    return divide_up(size, CACHE_LINE) * CACHE_LINE


def _staged_bytes(step: Step) -> int:
    if isinstance(step, SingleAttention):
        return int(C.SPLIT_SHARED)
    is_stock = getattr(C, f"TYPE_{step.format.upper()}") >= C.TYPE_Q8_0
    each = step.rounded_bytes("bf16") + is_stock * BLOCK_SUMS_BYTES
    return _whole_lines(step.repeats(C.EXPERTS_FAN_IN) * step.tiles * each)


def _strip_pieces(device: Device, product: Product) -> int:
    """How many pieces to cut a strip into, so that the busiest warp of the busiest block is done soonest.

    It decides the order of the sums, so it does not depend on the rest of the chain.
    """
    most_bytes = PIECE_BYTES if device.shared_limit >= AMPLE_SHARED_BYTES else SMALL_PIECE_BYTES
    units, strips = product.units, divide_up(product.all_groups, device.multiprocessors) * product.parts
    fewest = divide_up(units, most_bytes // product.unit_bytes)

    def cost(pieces: int) -> float:
        chunks = pieces * C.TEAM_WARPS
        chunk = (divide_up(units, chunks) + units / chunks) / 2  # between the longest and the mean
        return float((chunk * product.unit_tiles + PIECE_COST) * divide_up(strips * pieces, C.TEAMS))

    return min(range(fewest, min(fewest + C.TEAMS, units + 1)), key=cost)


def _piece_bytes(device: Device, product: Product) -> int:
    return _whole_lines(divide_up(product.units, _strip_pieces(device, product)) * product.unit_bytes)


class Room(NamedTuple):
    """How a block divides its shared memory."""

    slots: int
    slot_bytes: int
    staged_bytes: int
    round_pieces: int

    @property
    def size(self) -> int:
        own = self.slots * self.slot_bytes + self.staged_bytes + self.round_pieces * PIECE_SUMS_BYTES
        return int(_whole_lines(ffi.sizeof("ChainShared")) + own)


def _room(device: Device, steps: Sequence[Step]) -> Room:
    products = [step for step in steps if isinstance(step, Product)]
    size = max([CACHE_LINE, *(_piece_bytes(device, step) for step in products)])
    pieces = max([FEWEST_ROUND_PIECES, *(step.parts * _strip_pieces(device, step) for step in products)])
    fixed = Room(0, size, max(map(_staged_bytes, steps)), pieces)
    return fixed._replace(slots=min((device.shared_limit - fixed.size) // size, C.CHAIN_MAX_SLOTS) // C.TEAMS * C.TEAMS)


def can_chain(device: Device, product: Product) -> bool:
    if device.target.rdna or product.tokens > 1 or product.is_prefill:
        return False
    is_routable = product.weight.experts <= C.CHAIN_MAX_EXPERTS and product.routing.get("top_k", 0) <= C.WARP
    room = _room(device, [product])
    return bool(is_routable and room.round_pieces <= C.ROUND_PIECES and room.slots >= C.TEAMS)


class Link(NamedTuple):
    """A step, with the values that it reads and writes."""

    step: Step
    sources: Sequence[Value]
    earlier: Sequence[Value]
    results: Sequence[Value]


def _link(step: Step, mailboxes: Mailboxes) -> Link:
    adds = isinstance(step, Product) and step.finish != C.FINISH_STORE
    sources, earlier = ([mailboxes.read(*one) for one in some] for some in (step.sources, step.results if adds else ()))
    return Link(step, sources, earlier, [mailboxes.write(*one) for one in step.results])


def _product_fields(link: Link, product: Product, room: Room, memory: Memory) -> Fields:
    fields, (source, *router) = product.fields(memory), link.sources
    fields["groups"] = product.all_groups
    fields["source"] = fields["source"] | {"values": source.mailbox}
    fields["routing"] = fields["routing"] | {"router": router[0].mailbox} if router else {}
    for matrix, result in zip(fields["matrices"], link.results, strict=False):
        matrix["out"] = result.out
    pieces = _strip_pieces(memory.device, product)
    piece_bytes = product.units * product.unit_bytes / pieces
    ahead, due = (min(max(round(size / piece_bytes), 1), room.slots) for size in (BYTES_AHEAD, BYTES_DUE))
    return {
        "kind": C.STEP_PRODUCT,
        "product": fields,
        "format": getattr(C, f"TYPE_{product.format.upper()}"),
        "round_groups": min(C.ROUND_GROUPS, room.round_pieces // pieces // product.parts),
        "strip_pieces": pieces,
        "pieces_ahead": due if product.use_of_experts == C.EXPERTS_FAN_OUT else ahead,
        "pieces_due": due,
    }


def _attention_fields(link: Link, attention: SingleAttention) -> Fields:
    fields = attention.launch.arguments | {"out": link.results[0].out}
    for name, source in zip(("query", "key", "value"), link.sources, strict=True):
        fields[name] = fields[name] | {"values": source.mailbox}
    return {"kind": C.STEP_ATTENTION, "attention": fields}


@dataclass(frozen=True)
class Chaining:
    """Makes the chains of one program."""

    device: Device
    memory: Memory
    module: Module

    def _launch(self, links: Sequence[Link], mailboxes: Mailboxes) -> Launch:
        steps, blocks = [link.step for link in links], self.device.multiprocessors
        room = _room(self.device, steps)
        # A part of this chain, as a later call may run, needs no more than all its reads and writes.
        most = sum(room_for(value.floats) for link in links for value in (*link.sources, *link.earlier, *link.results))
        arguments = mailboxes.assign(self.memory.zeros("mailboxes", most * FLOAT))
        table, first_block = [], 0
        for link in links:
            values = {"mailboxes": [v.mailbox for v in link.results], "earlier": [v.mailbox for v in link.earlier]}
            if isinstance(step := link.step, SingleAttention):
                table.append(_attention_fields(link, step) | values | {"first_block": first_block})
                continue
            table.append(_product_fields(link, step, room, self.memory) | values | {"first_block": first_block})
            first_block = (first_block + step.all_groups) % blocks  # The blocks take turns at the spare groups.
        arguments |= {name: getattr(room, name) for name in ("slots", "slot_bytes", "staged_bytes")}
        arguments["arrived"] = self.memory.zeros("arrived", FLOAT)
        shape = (blocks,), (C.TEAMS * C.TEAM_WARPS + HELPING_WARPS) * C.WARP, room.size
        steps_table = ffi.new("ChainStep[]", [*table, {"kind": C.STEP_END}])
        return Launch(self.module, "run_chain", "Chain", arguments, *shape, together=True, steps=steps_table)

    def _chains(self, steps: Sequence[Step]) -> Iterator[Launch]:
        """One chain, unless the steps have more inputs than one takes, or leave no room for a ring together."""
        mailboxes = Mailboxes()
        links = [_link(step, mailboxes) for step in steps]
        if len(steps) == 1 and isinstance(steps[0], SingleAttention):
            yield steps[0].launch
        elif len(mailboxes.inputs) <= C.CHAIN_MAX_INPUTS and _room(self.device, steps).slots >= C.TEAMS:
            yield self._launch(links, mailboxes)
        else:
            yield from self._chains(steps[: len(steps) // 2])
            yield from self._chains(steps[len(steps) // 2 :])

    def join(self, work: Iterable[Launch | Step]) -> Iterator[Launch]:
        """Merges consecutive steps. Each product must pass `can_chain`."""
        steps: list[Step] = []
        for one in work:
            if not isinstance(one, Launch):
                steps.append(one)
                continue
            yield from self._chains(steps) if steps else ()
            steps = []
            yield one
        yield from self._chains(steps) if steps else ()
