"""Generating text after a prompt."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Literal

from mxtile.formats.arrays import Floats
from mxtile.formats.progress import Progress, silent
from mxtile.formats.tokenizer.encoding import Detokenizer, Tokenizer
from mxtile.formats.tokenizer.turn_end import TurnEnd
from mxtile.runtime.generation.context import Context
from mxtile.runtime.generation.sampling import Sampler, require_finite
from mxtile.runtime.generation.stops import StopStrings
from mxtile.runtime.speculation.pacing import Speculation
from mxtile.runtime.streaming.figures import StreamFigures

Finish = Literal["eos", "stop", "length", "context"]


@dataclass
class Reply:
    """What has been generated so far."""

    prompt_tokens: list[int]
    tokens: list[int] = field(default_factory=list)
    """Without the stop token that ended them."""
    text: str = ""
    finish: Finish | None = None
    end_token: int | None = None
    dropped: int = 0
    """The characters at the end of `tokens` that a stop string has cut off."""
    prefilled: int = 0
    """The prompt's tokens that were computed, not found in the KV cache."""
    prefill_seconds: float = 0.0
    decoded: int = 0
    """The tokens drawn after the first, which comes from the prefill."""
    decode_seconds: float = 0.0
    drafted: int = 0
    """The draft tokens that the model verified."""
    accepted: int = 0
    streamed: StreamFigures | None = None
    """Streaming statistics of the decoded tokens, if experts are streamed."""

    @property
    def prefill_rate(self) -> float:
        return self.prefilled / self.prefill_seconds if self.prefilled else 0.0

    @property
    def decode_rate(self) -> float:
        return self.decoded / self.decode_seconds if self.decoded else 0.0


@dataclass
class Generator:
    context: Context
    tokenizer: Tokenizer
    sampler: Sampler
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    speculation: Speculation | None = None
    shows_special: bool = False
    turn_end: TurnEnd = field(default_factory=TurnEnd)
    """What ends a reply besides the tokenizer's stop tokens."""
    _needed: int = field(default=0, init=False)
    """The context length that plain decoding would have reached by now, or 0 if the last reply drafted nothing."""

    def _drawn(self, reply: Reply, logits: Floats, most: int) -> Iterator[int]:
        """Samples each token from the model's own logits. An accepted draft token only saves the next forward pass."""
        context, speculation, tokens = self.context, self.speculation, list(reply.prompt_tokens)
        rows, draft, end = logits[None], list[int](), len(tokens) + most
        while True:
            for row, proposal in itertools.zip_longest(rows, draft):
                require_finite(row, context.name)
                tokens.append(token := self.sampler.sample(row, tokens))
                reply.accepted += token == proposal
                self._needed = len(tokens) - 1 if reply.drafted else 0
                yield token
                if token != proposal:
                    break
            context.rewind(len(tokens) - 1)
            if speculation:
                draft = speculation.draft(tokens, self.sampler, min(end - len(tokens), context.batch) - 1)
                reply.drafted += len(draft)
            with speculation.checking(draft) if speculation else nullcontext():
                rows = context.extend_each([token, *draft])

    def _settle(self) -> None:
        """Leaves the context as plain decoding would have: what it holds decides how the next prompt is batched."""
        needed, self._needed = self._needed, 0
        if last := self.context.tokens[needed - 1 : needed]:
            self.context.rewind(needed - 1)
            self.context.extend(last)

    def _tokens(self, reply: Reply, logits: Floats) -> Iterator[int]:
        room = self.context.size - len(reply.prompt_tokens)
        most = room if self.max_tokens is None else min(room, self.max_tokens)
        drawn, before = self._drawn(reply, logits, most), self.context.counters()
        while len(reply.tokens) < most:
            started = time.perf_counter()
            token = next(drawn)
            if reply.tokens:
                reply.decode_seconds += time.perf_counter() - started
                reply.decoded += 1
                if before and (now := self.context.counters()):
                    reply.streamed = StreamFigures.of(now - before, reply.decoded, reply.decode_seconds)
            if token in self.tokenizer.stop_ids or token in self.turn_end.ids:
                reply.finish, reply.end_token = "eos", token
                return
            reply.tokens.append(token)
            yield token
        reply.finish = "length" if len(reply.tokens) == self.max_tokens else "context"

    def _spelled(self, reply: Reply, tokens: Iterator[int], starts_text: bool) -> Iterator[tuple[str, bool]]:
        """Text, and whether it is shown. A special token that is hidden counts only for stop strings that spell it."""
        detokenizer = Detokenizer(self.tokenizer, starts_text)
        for token in tokens:
            yield detokenizer.add([token]), True
            special = self.tokenizer.special_text(token)
            if self.shows_special or any(special in stop for stop in self.stops):
                yield special, self.shows_special
        if self.shows_special and reply.end_token is not None:
            yield self.tokenizer.special_text(reply.end_token) or detokenizer.add([reply.end_token]), True

    def _pieces(self, reply: Reply, tokens: Iterator[int], starts_text: bool) -> Iterator[str]:
        stops, shown = StopStrings([*self.stops, *self.turn_end.texts]), deque[bool]()

        def release(text: str) -> str:
            reply.text += (piece := "".join(letter for letter in text if shown.popleft()))
            return piece

        for text, is_shown in self._spelled(reply, tokens, starts_text):
            shown.extend([is_shown] * len(text))
            yield release(stops.add(text))
            if stops.found:
                if reply.end_token is None:
                    reply.finish, reply.dropped = "stop" if stops.found in self.stops else "eos", stops.dropped
                return
        yield release(stops.held)

    def start_tokens(self, prompt: Sequence[int], progress: Progress = silent) -> tuple[Reply, Iterator[int]]:
        """Computes the prompt. Returns the reply, which fills as the iterator gives out its tokens."""
        self._settle()
        fresh = self.context.rewind_for(prompt)
        started = time.perf_counter()
        logits = self.context.extend(fresh, progress)
        if self.speculation:
            self.speculation.begin(prompt, progress)
        reply = Reply(list(prompt), prefilled=len(fresh), prefill_seconds=time.perf_counter() - started)
        return reply, self._tokens(reply, logits)

    def start(
        self, prompt: Sequence[int], starts_text: bool = False, progress: Progress = silent
    ) -> tuple[Reply, Iterator[str]]:
        """Like `start_tokens`, but yields text. `starts_text` means a new text, not a continuation of the prompt."""
        reply, tokens = self.start_tokens(prompt, progress)
        return reply, filter(None, self._pieces(reply, tokens, starts_text))
