"""The sequences that an engine works on: the pool of KV pages and recurrent slots, and which of them each holds."""

from collections.abc import Sequence
from contextlib import ExitStack

from mxtile.formats import limits
from mxtile.formats.arrays import Floats
from mxtile.native.engine import Engine, Span, Values, pages_for
from mxtile.native.operands import PAGE_TOKENS
from mxtile.native.program import Program
from mxtile.native.rewinding import ResumePoints, SavedState
from mxtile.system.errors import MxtileError


class PagePool:
    """Counts the holders of each KV page. The page that was freed last is reused first, so few are ever touched."""

    def __init__(self, size: int) -> None:
        self.size, self._free, self._holders = size, list(range(size)), [0] * size

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        self.hold(page := self._free.pop())
        return page

    def hold(self, page: int) -> None:
        self._holders[page] += 1

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            self._free.append(page)

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1


class Sequences:
    """As many sequences of one program as the engine's limits allow. Each is known by its slot, and starts empty."""

    def __init__(self, engine: Engine, program: Program, pages: int | None = None) -> None:
        """By default there are enough pages for every sequence to fill its context."""
        self.engine, self.program, slots = engine, program, range(engine.limits.sequences)
        pages = len(slots) * pages_for(engine.limits.context) if pages is None else pages
        self._state = engine.allocate(program.ops, pages, len(slots))
        self.pool = PagePool(pages)
        self.page_tables: list[list[int]] = [[] for _ in slots]
        states = {op: op.state for op in program.ops if op.state and not op.state.is_paged}
        memories = [self._state.memories[op] for op in states]
        self.has_slot_state = bool(states)
        """Whether a sequence is more than its pages: it has a recurrent state, or rings of pages."""
        self._resume_points = [ResumePoints(list(states.values()), memories, slot) for slot in slots]

    def _check(self, spans: Sequence[Span]) -> None:
        """Refuses a call that would leave a buffer or the pool, before anything has changed."""
        most, count, missing_pages = self.engine.limits, sum(len(span.tokens) for span in spans), 0
        if not 0 < count <= most.batch or len({span.slot for span in spans}) < len(spans):
            raise ValueError(f"{count} tokens in a batch of at most {most.batch}, or two spans of one sequence")
        if count > limits.BATCH.most:
            raise MxtileError(f"a batch of {count} tokens is past the limit of {limits.BATCH.most}; lower -b")
        for tokens, position, outputs, slot, *_ in spans:
            if not tokens or not 0 <= outputs <= len(tokens) or not 0 <= slot < most.sequences:
                raise ValueError(f"{outputs} outputs of {len(tokens)} tokens in sequence {slot} of {most.sequences}")
            if (end := position + len(tokens)) > most.context or position < 0:
                raise MxtileError(f"{end} tokens do not fit in a context of {most.context}")
            if min(tokens) < 0 or max(tokens) >= self.program.vocabulary:
                raise MxtileError(f"a token id is outside the model's vocabulary of {self.program.vocabulary}")
            self._resume_points[slot].require_reach(position)
            if any(map(self.pool.is_shared, self.page_tables[slot][position // PAGE_TOKENS :])):
                raise ValueError(f"position {position} of sequence {slot} is in a shared page")
            missing_pages += max(0, pages_for(end) - len(self.page_tables[slot]))
        if missing_pages > self.pool.free:
            raise MxtileError(f"the KV cache is full: it lacks {missing_pages - self.pool.free} pages")

    def _resize(self, slot: int, length: int) -> list[int]:
        """Gives a sequence exactly the pages for `length` tokens, and returns its page table."""
        table, count = self.page_tables[slot], pages_for(length)
        while len(table) > count:
            self.pool.release(table.pop())
        while len(table) < count:
            table.append(self.pool.take())
        return table

    def run(self, spans: Sequence[Span], inputs: Values | None = None) -> Values:
        """Runs a span of each of some sequences, which forget whatever they held from the span's position on.

        A sequence goes on only from a position that `rewind` would return. Any other raises ValueError.
        """
        self._check(spans)
        with ExitStack() as stack:
            located = []
            for span in spans:
                end = span.position + len(span.tokens)
                pending = stack.enter_context(self._resume_points[span.slot].advancing(span.position, end))
                located.append(span._replace(pages=self._resize(span.slot, end), pending=pending))
            return self.engine.run(self.program, located, self._state, inputs or {})

    def forward(self, tokens: Sequence[int], position: int, outputs: int = 1, slot: int = 0) -> Floats:
        """Runs a single span. Returns the logits of its last `outputs` tokens, which are valid until the next call."""
        return self.run([Span(tokens, position, outputs, slot)])[self.program.logits]

    def rewind(self, position: int, slot: int = 0) -> int:
        """Cuts a sequence to the latest position, up to `position`, that it can go on from, and returns that."""
        reached = self._resume_points[slot].rewind(position)
        self._resize(slot, reached)
        return reached

    def snapshot(self, name: str = "", slot: int = 0) -> None:
        """Lets `rewind` return to the present length, until an earlier token changes or `name` is reused."""
        self._resume_points[slot].snapshot(name)

    def save_state(self, slot: int) -> SavedState:
        return self._resume_points[slot].save()

    def resume(self, slot: int, pages: Sequence[int], saved: SavedState | None = None) -> None:
        """Starts a sequence with full pages that it shares, and with the slot's state that was saved at their end."""
        self.rewind(0, slot)
        for page in pages:
            self.pool.hold(page)
        self.page_tables[slot] += pages
        self._resume_points[slot].load(saved or SavedState(range(len(pages) * PAGE_TOKENS + 1), ()))

    def close(self) -> None:
        self.engine.close()
