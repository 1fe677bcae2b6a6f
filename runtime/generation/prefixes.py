"""What a new reply finds already computed: its own slot's last text, or pages that earlier prompts have left."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

from mxtile.native.engine import DECODE_TOKENS
from mxtile.native.operands import PAGE_TOKENS
from mxtile.native.rewinding import SavedState
from mxtile.native.sequences import Sequences
from mxtile.runtime.generation.context import Context
from mxtile.runtime.generation.decoding import Decoding

LEAST_BATCH = 2 * PAGE_TOKENS
"""The prefix cache needs a batch of whole pages, in which the last span of a prompt fits."""
IDLE_TOKENS = 16384
"""By default it keeps this many tokens that no reply is using, or twice the longest prompt if that is more."""
STATE_BYTES = 1 << 30
"""The most memory for saved recurrent states and rings. One is kept whatever its size."""


class Prefixes(Protocol):
    @property
    def idle_pages(self) -> int:
        """The pages that `evict` could free."""

    def is_coming(self, decoding: Decoding) -> bool:
        """Whether a running reply is about to compute pages that this one could take."""

    def restore(self, decoding: Decoding, context: Context) -> None:
        """Gives the context as much of the prompt as is known."""

    def span_end(self, decoding: Decoding, position: int, wanted: int, room: int) -> int:
        """Where the prompt's next span ends: about `wanted` tokens on, and at most `room`. It may be empty."""

    def note(self, decoding: Decoding, context: Context) -> None:
        """A span of the prompt has run."""

    def release(self, decoding: Decoding, context: Context) -> None:
        """The reply leaves the context."""

    def evict(self, pages: int) -> None:
        """Frees up to that many pages."""


class OwnHistory:
    """For a single slot, which keeps its last text. That spares a chat the most work, since replies are kept too."""

    idle_pages = 0

    def __init__(self) -> None:
        self._needed = 0
        """The context length that plain decoding would have reached, or 0 if the last reply drafted nothing."""

    def is_coming(self, decoding: Decoding) -> bool:
        return False

    def restore(self, decoding: Decoding, context: Context) -> None:
        # What the context holds decides how this prompt is batched, so it has to be as plain decoding leaves it.
        needed, self._needed = self._needed, 0
        if last := context.tokens[needed - 1 : needed]:
            context.rewind(needed - 1)
            context.extend(last)
        context.rewind_for(decoding.prompt)

    def span_end(self, decoding: Decoding, position: int, wanted: int, room: int) -> int:
        return min(position + room, len(decoding.prompt))

    def note(self, decoding: Decoding, context: Context) -> None:
        pass

    def release(self, decoding: Decoding, context: Context) -> None:
        self._needed = len(decoding.tokens) - 1 if decoding.reply.drafted else 0

    def evict(self, pages: int) -> None:
        pass


@dataclass
class _Cuts:
    """Where a prompt may be cut without changing a bit of the reply.

    A span's length chooses its kernels, which round differently. A lone prompt runs in whole batches, so all of it
    takes the prefill kernels, except for a remainder of up to `DECODE_TOKENS`. Every other way to cut it keeps to that.
    """

    prefill_end: int
    last_start: int
    """The last page boundary from which the rest of the prompt can run."""
    keys: list[bytes]
    """For each page that may be shared, a digest of all tokens up to its end."""
    branch: int = 0
    """Where it leaves the cached pages. Other prompts are likely to branch off there too."""


class PrefixCache:
    """Shares the full pages of prompts between sequences. Replies are left out, as other kernels computed theirs."""

    def __init__(self, sequences: Sequences, idle_tokens: int | None = None) -> None:
        self._sequences, self._pool, self._batch = sequences, sequences.pool, sequences.engine.limits.batch
        self._idle_tokens, self._longest = idle_tokens, 0
        self._pages: OrderedDict[bytes, int] = OrderedDict()
        """The least recently used come first, and a prompt's later pages before its earlier ones."""
        self._states: OrderedDict[bytes, SavedState] = OrderedDict()
        self._running: dict[Decoding, tuple[_Cuts, Context]] = {}

    @property
    def idle_pages(self) -> int:
        """Any thread may ask."""
        return sum(not self._pool.is_shared(page) for page in list(self._pages.values()))

    def _cuts(self, decoding: Decoding) -> _Cuts:
        length, data, size = len(decoding.prompt), array("i", decoding.prompt).tobytes(), 4 * PAGE_TOKENS
        remainder = length % self._batch
        end = length - remainder if remainder <= DECODE_TOKENS else length
        last_start = end if end < length else max(length - DECODE_TOKENS - 1, 0)
        is_shared = decoding.uses_cache and not decoding.scores_prompt and self._idle_tokens != 0
        pages = (data[at * size :][:size] for at in range(end // PAGE_TOKENS if is_shared else 0))
        _, *keys = accumulate(pages, lambda before, page: hashlib.sha256(before + page).digest(), initial=b"")
        return _Cuts(end, last_start - last_start % PAGE_TOKENS, keys)

    def _known(self, cuts: _Cuts) -> int:
        """How many of the pages before its last span are cached."""
        keys = cuts.keys[: cuts.last_start // PAGE_TOKENS]
        return next((at for at, key in enumerate(keys) if key not in self._pages), len(keys))

    def is_coming(self, decoding: Decoding) -> bool:
        ahead = [cuts for cuts, context in self._running.values() if len(context.tokens) < cuts.last_start]
        if not ahead or (at := self._known(own := self._cuts(decoding))) * PAGE_TOKENS >= own.last_start:
            return False
        return bool(own.keys) and any(cuts.keys[at : at + 1] == own.keys[at : at + 1] for cuts in ahead)

    def restore(self, decoding: Decoding, context: Context) -> None:
        context.require_unchanged()
        count, saved = self._known(cuts := self._cuts(decoding)), None
        self._running[decoding], cuts.branch = (cuts, context), count * PAGE_TOKENS
        self._longest = max(self._longest, len(cuts.keys) * PAGE_TOKENS)
        if self._sequences.has_slot_state:
            while count and not (saved := self._states.get(cuts.keys[count - 1])):
                count -= 1
            if count:
                self._states.move_to_end(cuts.keys[count - 1])
        if count:
            self._sequences.resume(context.slot, [self._pages[key] for key in cuts.keys[:count]], saved)
            context.tokens = decoding.prompt[: count * PAGE_TOKENS]

    def _state_points(self, cuts: _Cuts) -> tuple[int, ...]:
        return (cuts.branch, cuts.last_start) if self._sequences.has_slot_state and cuts.keys else ()

    def span_end(self, decoding: Decoding, position: int, wanted: int, room: int) -> int:
        cuts, _ = self._running[decoding]
        end = cuts.prefill_end if position < cuts.prefill_end else len(decoding.prompt)
        end = min([end, *(point for point in self._state_points(cuts) if point > position)])
        if end - position <= (wanted := min(wanted, room)):
            return end
        if position < cuts.last_start:
            return min(position + wanted - wanted % PAGE_TOKENS, cuts.last_start)
        return end if end - position <= room else position

    def note(self, decoding: Decoding, context: Context) -> None:
        (cuts, _), length = self._running[decoding], len(context.tokens)
        for key, page in zip(
            cuts.keys[: length // PAGE_TOKENS], self._sequences.page_tables[context.slot], strict=False
        ):
            if key not in self._pages:
                self._pool.hold(page)
                self._pages[key] = page
        if length in self._state_points(cuts):
            self._states[cuts.keys[length // PAGE_TOKENS - 1]] = saved = self._sequences.save_state(context.slot)
            while len(self._states) > max(STATE_BYTES // saved.bytes, 1):
                self._states.popitem(last=False)

    def release(self, decoding: Decoding, context: Context) -> None:
        context.rewind(0)
        if decoding in self._running:
            for key in filter(self._pages.__contains__, reversed(self._running.pop(decoding)[0].keys)):
                self._pages.move_to_end(key)
        kept = max(IDLE_TOKENS, 2 * self._longest) if self._idle_tokens is None else self._idle_tokens
        self.evict(self.idle_pages - kept // PAGE_TOKENS)

    def evict(self, pages: int) -> None:
        idle = [key for key, page in self._pages.items() if not self._pool.is_shared(page)] if pages > 0 else []
        for key in idle[:pages]:
            self._pool.release(self._pages.pop(key))
            self._states.pop(key, None)
