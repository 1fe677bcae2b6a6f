"""One reply in the making: it takes logits, draws tokens, and knows when it has ended."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TYPE_CHECKING, Literal, NamedTuple

from mxtile.formats.arrays import Floats
from mxtile.formats.progress import Progress, silent
from mxtile.runtime.generation.reply_text import Text
from mxtile.runtime.generation.sampling import Logprobs, Sampler, require_finite
from mxtile.runtime.streaming.figures import StreamFigures

if TYPE_CHECKING:
    from mxtile.runtime.generation.constraints import Constraint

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
    stop: str | None = None
    """The user's stop string that ended it."""
    dropped: int = 0
    """The characters at the end of `tokens` that a stop string has cut off."""
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    """From the prompt's second token on, if they were asked for."""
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
    def cached(self) -> int:
        return len(self.prompt_tokens) - self.prefilled

    @property
    def generated(self) -> int:
        """The tokens that were drawn, a stop token included."""
        return len(self.tokens) + (self.end_token is not None)

    @property
    def prefill_rate(self) -> float:
        return self.prefilled / self.prefill_seconds if self.prefilled else 0.0

    @property
    def decode_rate(self) -> float:
        return self.decoded / self.decode_seconds if self.decoded else 0.0


class Piece(NamedTuple):
    """A token, and the text that it releases. The last piece of a reply has no token."""

    token: int | None
    text: str
    logprobs: Logprobs | None = None


@dataclass(eq=False)
class Decoding:
    reply: Reply
    sampler: Sampler
    text: Text
    end_ids: Collection[int]
    max_tokens: int | None = None
    constraint: "Constraint | None" = None
    top_logprobs: int | None = None
    """How many alternatives each token's `Logprobs` hold. None asks for no `Logprobs`."""
    scores_prompt: bool = False
    uses_cache: bool = True
    progress: Progress = silent
    listener: Callable[[Piece], None] = lambda piece: None
    """The scheduler gives it each piece. The last comes when the reply has ended, failed or been cancelled."""
    is_cancelled: bool = False
    """Any thread may set it."""
    error: BaseException | None = None
    pieces: list[Piece] = field(default_factory=list)
    """Those that the listener has yet to get."""

    def __post_init__(self) -> None:
        self.prompt = self.reply.prompt_tokens
        self.tokens = list(self.prompt)
        """The prompt, and every token that was drawn."""

    @property
    def is_over(self) -> bool:
        return bool(self.reply.finish or self.error or self.is_cancelled)

    def room(self, context: int) -> int:
        """How many more tokens the reply may have."""
        room = context - len(self.tokens)
        return room if self.max_tokens is None else min(room, self.max_tokens - len(self.reply.tokens))

    def score_prompt(self, rows: Floats, position: int, name: object) -> None:
        """Takes the logits of the prompt's tokens from `position` on. Some may be known from before a preemption."""
        require_finite(rows, name)
        known = self.reply.prompt_logprobs
        for at in range(len(known), min(position + len(rows), len(self.prompt) - 1)):
            known.append(Logprobs.of(rows[at - position], self.prompt[at + 1], self.top_logprobs or 0))

    def _draw(self, logits: Floats) -> int:
        reply, constraint = self.reply, self.constraint
        token = self.sampler.sample(constraint.allowed(logits) if constraint else logits, self.tokens)
        reply.decoded += bool(reply.tokens)
        self.tokens.append(token)
        if token in self.end_ids:
            reply.finish, reply.end_token = "eos", token
            return token
        reply.tokens.append(token)
        logprobs = None if self.top_logprobs is None else Logprobs.of(logits, token, self.top_logprobs)
        self.pieces.append(Piece(token, text := self.text.add(token), logprobs))
        reply.text += text
        if stopped := self.text.stopped:
            reply.stop, reply.dropped = stopped
            reply.finish = "stop" if reply.stop else "eos"
        elif constraint and constraint.advance(token):
            reply.finish = "eos"
        return token

    def take(self, rows: Floats, draft: Sequence[int], context: int, name: object) -> None:
        """Samples each token from the model's own logits. An accepted draft token only saves the next forward pass."""
        reply = self.reply
        reply.drafted += len(draft)
        for row, proposal in zip_longest(rows, draft) if self.room(context) else ():
            require_finite(row, name)
            reply.accepted += (is_right := self._draw(row) == proposal)
            if reply.finish or not is_right:
                break
        if not (reply.finish or self.room(context)):
            reply.finish = "length" if len(reply.tokens) == self.max_tokens else "context"

    def publish(self) -> None:
        pieces, self.pieces = self.pieces, []
        for piece in pieces:
            self.listener(piece)

    def close(self) -> None:
        """Gives the listener the last piece."""
        self.pieces.append(Piece(None, text := self.text.end(self.reply.end_token)))
        self.reply.text += text
        self.publish()
        self.listener, self.constraint = lambda piece: None, None  # Or they would wait for the garbage collector.
