"""Generating text after a prompt."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from mxtile.formats.arrays import Floats
from mxtile.formats.progress import Progress, silent
from mxtile.formats.tokenizer import Detokenizer, Tokenizer
from mxtile.runtime.model import Context
from mxtile.runtime.sampling import Sampler, require_finite
from mxtile.runtime.stops import StopStrings

Finish = Literal["eos", "stop", "length", "context"]


@dataclass
class Reply:
    """What has been generated so far."""

    prompt_tokens: list[int]
    tokens: list[int] = field(default_factory=list)
    """Without the stop token that ended them."""
    text: str = ""
    finish: Finish | None = None
    prefilled: int = 0
    """The prompt's tokens that were computed, not found in the KV cache."""
    prefill_seconds: float = 0.0
    decoded: int = 0
    """The single-token passes. The first token of a reply comes from the prefill."""
    decode_seconds: float = 0.0

    @property
    def prefill_rate(self) -> float:
        return self.prefilled / self.prefill_seconds if self.prefilled else 0.0

    @property
    def decode_rate(self) -> float:
        return self.decoded / self.decode_seconds if self.decoded else 0.0


@dataclass(frozen=True)
class Generator:
    context: Context
    tokenizer: Tokenizer
    sampler: Sampler
    max_tokens: int | None = None
    stops: Sequence[str] = ()

    def _tokens(self, reply: Reply, logits: Floats) -> Iterator[int]:
        room = self.context.size - len(reply.prompt_tokens)
        while len(reply.tokens) not in (self.max_tokens, room):
            started = time.perf_counter()
            if reply.tokens:
                logits = self.context.extend(reply.tokens[-1:])
            require_finite(logits, self.context.name)
            token = self.sampler.sample(logits, self.context.tokens)
            if reply.tokens:
                reply.decode_seconds += time.perf_counter() - started
                reply.decoded += 1
            if token in self.tokenizer.stop_ids:
                reply.finish = "eos"
                return
            reply.tokens.append(token)
            yield token
        reply.finish = "length" if len(reply.tokens) == self.max_tokens else "context"

    def _pieces(self, reply: Reply, logits: Floats, starts_text: bool) -> Iterator[str]:
        detokenizer, stops = Detokenizer(self.tokenizer, starts_text), StopStrings(self.stops)
        for token in self._tokens(reply, logits):
            piece = stops.add(detokenizer.add([token]))
            reply.text += piece
            yield piece
            if stops.found:
                reply.finish = "stop"
                return
        reply.text += stops.held
        yield stops.held

    def start(
        self, prompt: Sequence[int], starts_text: bool = False, progress: Progress = silent
    ) -> tuple[Reply, Iterator[str]]:
        """Computes the prompt. Returns the reply, which fills as the iterator gives out its pieces of text.

        `starts_text` says that the reply is a text of its own, not the prompt's continuation.
        """
        fresh = self.context.rewind_for(prompt)
        started = time.perf_counter()
        logits = self.context.extend(fresh, progress)
        reply = Reply(list(prompt), prefilled=len(fresh), prefill_seconds=time.perf_counter() - started)
        return reply, filter(None, self._pieces(reply, logits, starts_text))
