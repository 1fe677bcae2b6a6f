"""Continuous batching: each step is one forward pass, with the next tokens of every reply and a chunk of a prompt."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from mxtile.formats.arrays import Floats
from mxtile.formats.progress import Progress
from mxtile.native.engine import DECODE_TOKENS, pages_for
from mxtile.native.operands import PAGE_TOKENS
from mxtile.runtime.generation.context import Context, Extension, run_together
from mxtile.runtime.generation.decoding import Decoding
from mxtile.runtime.generation.prefixes import Prefixes
from mxtile.runtime.speculation.pacing import Speculation
from mxtile.runtime.streaming.figures import StreamFigures

if TYPE_CHECKING:
    from mxtile.native.streaming.binding import CacheCounters

SPECULATING_REPLIES = 4
"""With more replies than this in a pass, the weights are already shared, and a draft token saves nothing."""
STALL_SECONDS = 0.5
"""A prompt holds up running replies for about this long at a time, but advances by at least a page."""


@dataclass(eq=False)
class Slot:
    context: Context
    speculation: Speculation | None = None
    admitted: float = 0.0
    is_decoding: bool = False
    """Whether the context has caught up with its reply."""
    is_drafting: bool = False
    """Whether the drafter has read the text, which a draft model takes a while to do."""
    counters: "CacheCounters | None" = None
    """The expert cache's, when it caught up."""

    def begin_drafting(self, progress: Progress) -> None:
        if self.speculation and not self.is_drafting:
            self.speculation.begin(self.context.tokens, progress)
            self.is_drafting = True


class _Planned(NamedTuple):
    decoding: Decoding
    extension: Extension
    draft: Sequence[int] = ()


class Scheduler:
    """Replies start in the order of arrival. If pages run out, the latest gives up its own and is computed again.

    Only one thread may call `step`, but any may call `add`.
    """

    def __init__(
        self, slots: Sequence[Slot], prefixes: Prefixes, on_end: Callable[[Decoding], None] = lambda decoding: None
    ) -> None:
        self._on_end = on_end
        self._idle, self.prefixes = list(reversed(slots)), prefixes
        self.pool, self._batch = slots[0].context.sequences.pool, slots[0].context.batch
        self.waiting: deque[Decoding] = deque()
        self.running: dict[Decoding, Slot] = {}
        self.preemptions = 0
        self._chunk = PAGE_TOKENS
        """The tokens of a prompt that take about `STALL_SECONDS`."""

    def add(self, decoding: Decoding) -> None:
        self.waiting.append(decoding)

    def _vacate(self, decoding: Decoding) -> None:
        self._idle.append(slot := self.running.pop(decoding))
        self.prefixes.release(decoding, slot.context)

    def _retire(self) -> None:
        """Frees what the replies that are over have held, and tells their listeners."""
        for decoding in [each for each in (*self.running, *self.waiting.copy()) if each.is_over]:
            if decoding in self.running:
                self._vacate(decoding)
            else:
                self.waiting.remove(decoding)
            self._on_end(decoding)
            decoding.close()

    @contextmanager
    def _failing(self, *decodings: Decoding) -> Iterator[None]:
        """An error in the block ends these replies, and no others."""
        try:
            yield
        except Exception as error:
            for decoding in decodings:
                decoding.error = error

    def _lacks(self, context: Context, length: int) -> int:
        """The pages that the context needs to grow to `length`."""
        return pages_for(length) - pages_for(len(context.tokens))

    def _admit(self) -> Decoding | None:
        """Starts the first waiting reply, if all that it has so far fits beside the running ones."""
        if not (self.waiting and self._idle) or self.prefixes.is_coming(decoding := self.waiting[0]):
            return None
        self.running[decoding] = slot = self._idle.pop()
        self.waiting.popleft()
        with self._failing(decoding):
            self.prefixes.restore(decoding, slot.context)
        slot.admitted, slot.is_decoding, slot.is_drafting = time.perf_counter(), False, False
        needed = sum(self._lacks(its.context, len(each.tokens)) for each, its in self.running.items())
        if len(self.running) > 1 and needed > self.pool.free and needed > self.pool.free + self.prefixes.idle_pages:
            self._vacate(decoding)
            self.waiting.appendleft(decoding)
            return None
        if not decoding.reply.tokens:
            decoding.reply.prefilled = len(decoding.prompt) - len(slot.context.tokens)
        return decoding

    def _plan_reply(self, decoding: Decoding, room: int, may_draft: bool) -> _Planned:
        """Its last token and a draft. After a preemption it catches up, by the same kernels as the first time."""
        slot, draft = self.running[decoding], list[int]()
        context, behind = slot.context, len(decoding.tokens) - len(slot.context.tokens)
        if slot.is_decoding and may_draft:
            slot.begin_drafting(decoding.progress)
        if slot.speculation and slot.is_drafting:
            most = min(decoding.room(context.size), room) - 1 if may_draft else 0
            draft = slot.speculation.draft(decoding.tokens, decoding.sampler, most)
        count = min(behind, DECODE_TOKENS, room)
        tokens = decoding.tokens[len(context.tokens) : len(context.tokens) + count] + draft
        return _Planned(decoding, Extension(context, tokens, (count == behind) + len(draft)), draft)

    def _plan_prompt(self, decoding: Decoding, wanted: int, room: int) -> _Planned:
        context, reply = self.running[decoding].context, decoding.reply
        end = self.prefixes.span_end(decoding, start := len(context.tokens), wanted, room)
        if done := start - reply.cached:
            decoding.progress(done, reply.prefilled, "")
        outputs = end - start if decoding.scores_prompt else int(end == len(decoding.tokens))
        return _Planned(decoding, Extension(context, decoding.prompt[start:end], outputs, is_prompt=True))

    def _plan(self) -> list[_Planned]:
        """Replies come first, side by side, so that they share one pass over the weights. Prompts fill the rest."""
        prompts = deque(each for each, slot in self.running.items() if len(slot.context.tokens) < len(each.prompt))
        replies, planned, room = [each for each in self.running if each not in prompts], [], self._batch
        may_draft = len(replies) <= SPECULATING_REPLIES and not prompts
        for number, decoding in enumerate(replies[:room], 1):
            with self._failing(decoding):
                planned.append(self._plan_reply(decoding, max(room - len(replies) + number, 1), may_draft))
                room -= len(planned[-1].extension.tokens)
        wanted = min(self._chunk, room) if replies else room
        while wanted > 0 and (next_up := prompts.popleft() if prompts else self._admit()):
            if next_up.is_over:
                break
            span = self._plan_prompt(next_up, wanted, room)
            if not (count := len(span.extension.tokens)):
                break
            planned.append(span)
            wanted, room = wanted - count, room - count
        return planned

    def _make_room(self, planned: list[_Planned]) -> None:
        while True:
            spans = [each.extension for each in planned]
            needed = sum(self._lacks(span.context, len(span.context.tokens) + len(span.tokens)) for span in spans)
            self.prefixes.evict(needed - self.pool.free)
            if needed <= self.pool.free or len(self.running) == 1:
                return
            self._vacate(latest := next(reversed(self.running)))
            self.waiting.appendleft(latest)
            self.preemptions += 1
            planned[:] = [each for each in planned if each.decoding is not latest]

    def _take(self, planned: _Planned, rows: Floats, started: float) -> None:
        decoding, (context, tokens, _, is_prompt), draft = planned
        slot, reply = self.running[decoding], decoding.reply
        if is_prompt:
            self.prefixes.note(decoding, context)
            if decoding.scores_prompt:
                decoding.score_prompt(rows, len(context.tokens) - len(tokens), context.name)
        if len(context.tokens) < len(decoding.tokens):
            return
        if not slot.is_decoding:
            if len(self.running) + len(self.waiting) == 1:
                slot.begin_drafting(decoding.progress)
            slot.is_decoding, slot.counters = True, context.counters()
            reply.prefill_seconds = reply.prefill_seconds or time.perf_counter() - slot.admitted
        decoding.take(rows[-1 - len(draft) :], draft, context.size, context.name)
        if draft and not decoding.is_over:
            context.rewind(len(decoding.tokens) - 1)
        if not is_prompt:
            reply.decode_seconds += time.perf_counter() - started
            if slot.counters and (now := context.counters()):
                reply.streamed = StreamFigures.of(now - slot.counters, reply.decoded, reply.decode_seconds)

    def _run(self, planned: Sequence[_Planned]) -> list[Floats]:
        prompt_tokens = sum(len(each.extension.tokens) for each in planned if each.extension.is_prompt)
        started = time.perf_counter()
        with ExitStack() as stack:
            for decoding, _, draft in () if prompt_tokens else planned:
                if (slot := self.running[decoding]).speculation and slot.is_drafting:
                    stack.enter_context(slot.speculation.checking(draft))
            results = run_together([each.extension for each in planned])
        if prompt_tokens >= PAGE_TOKENS:
            self._chunk = max(int(prompt_tokens * STALL_SECONDS / (time.perf_counter() - started)), PAGE_TOKENS)
        return results

    def step(self) -> None:
        self._retire()
        started = time.perf_counter()
        self._make_room(planned := self._plan())
        with self._failing(*(each.decoding for each in planned)):
            for each, rows in zip(planned, self._run(planned) if planned else (), strict=True):
                with self._failing(each.decoding):
                    self._take(each, rows, started)
        self._retire()
        for decoding in self.running:
            decoding.publish()
