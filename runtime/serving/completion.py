"""One reply as its client sees it: a thought, text and tool calls, which grow as the scheduler's pieces arrive."""

import json
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mxtile.runtime.chat.parser import Event, Kind
from mxtile.runtime.chat.reply_parts import ReplyParts
from mxtile.runtime.generation.decoding import Decoding, Piece
from mxtile.runtime.generation.sampling import Logprobs
from mxtile.runtime.serving.requests import Prepared

WAKE_SECONDS = 0.05
"""Pieces that come faster than this are passed on together, since each wake takes a core from the forward pass."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(eq=False)
class Part:
    """A thought, a text or a call. A call's text is its arguments."""

    kind: Kind
    name: str = ""
    text: str = ""
    key: str = field(default_factory=lambda: new_id(""))
    """What the part's ids are made of."""

    @property
    def arguments(self) -> dict[str, Any]:
        """Empty if the reply was cut off within them."""
        with suppress(ValueError, RecursionError):
            return dict(json.loads(self.text))
        return {}


@dataclass(frozen=True)
class Delta:
    """More of a part."""

    part: Part
    text: str
    is_first: bool


class Completion:
    def __init__(
        self, prepared: Prepared, decoding: Decoding, parts: ReplyParts, wake: Callable[[], None], streams: bool
    ) -> None:
        """The scheduler's thread calls `wake` when there is more to `read`: only at the end, unless it `streams`."""
        self.prepared, self.decoding, self.reply = prepared, decoding, decoding.reply
        self._wake, self._streams, self._pieces, self._events = wake, streams, deque[Piece](), parts.events
        self.parts: list[Part] = []
        self.logprobs: list[Logprobs] = []
        self.reasoning_tokens = 0
        self.is_done = False
        """Whether all of it has been read."""
        self._quiet_until = 0.0
        decoding.listener = self._receive

    def _receive(self, piece: Piece) -> None:
        self._pieces.append(piece)
        if piece.token is None or (self._streams and time.monotonic() >= self._quiet_until):
            self._quiet_until = time.monotonic() + WAKE_SECONDS * bool(piece.text)
            self._wake()

    def cancel(self) -> None:
        self.decoding.is_cancelled = True

    def _add(self, event: Event) -> Delta:
        is_first = event.kind == "call" or (event.kind != "arguments" and self.last_kind != event.kind)
        if is_first:
            self.parts.append(Part(event.kind, event.text if event.kind == "call" else ""))
        self.parts[-1].text += (text := "" if event.kind == "call" else event.text)
        return Delta(self.parts[-1], text, is_first)

    @property
    def has_news(self) -> bool:
        return bool(self._pieces)

    def read(self) -> list[Delta]:
        """Takes in the pieces that have arrived. Raises what the reply failed with, if it has."""
        deltas: list[Delta] = []
        while self._pieces:
            token, _, logprobs = self._pieces.popleft()
            self.is_done = token is None
            if self.is_done and self.decoding.error:
                raise self.decoding.error
            deltas += map(self._add, self._events.popleft())
            self.logprobs += [logprobs] if logprobs else []
            self.reasoning_tokens += self.last_kind == "reasoning" and not self.is_done
        return deltas

    @property
    def last_kind(self) -> Kind | None:
        return self.parts[-1].kind if self.parts else None

    def joined(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    @property
    def is_cut_off(self) -> bool:
        return self.reply.finish in ("length", "context")
