"""Decides how many draft tokens each forward pass verifies."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mxtile.formats.progress import Progress
from mxtile.native.engine import REWIND_TOKENS
from mxtile.runtime.generation.sampling import Sampler
from mxtile.runtime.speculation.drafter import Drafter, DraftToken
from mxtile.runtime.speculation.estimates import HitRates, PassTimes

LONGEST_DRAFT = REWIND_TOKENS - 1
"""With the preceding token a pass has 16: up to that, a CPU gives each token the logits that it would have alone."""
PROBING_SHARE = 0.01
"""The share of the time spent probing whether an unprofitable drafter has become profitable."""
PLAIN_EVERY = 20
"""One pass in this many has no draft, or drafts of a steady length would never show what a lone token costs."""
MEMORY = 0.9


class Speculation:
    """Drafts a token, and then verifies it, only while the time that it is expected to save exceeds its cost."""

    def __init__(
        self, drafter: Drafter, longest: int = LONGEST_DRAFT, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._drafter, self._longest, self._clock = drafter, longest, clock
        self._times, self._rates = PassTimes(), HitRates()
        self._draft_seconds: deque[float] = deque([0.0], maxlen=9)
        self._recent_seconds = self._recent_tokens = self._probing_debt = 0.0
        self._proposed: list[DraftToken] = []
        """The latest draft tokens, verified or not, which followed `_length` tokens."""
        self._length = self._drafts_in_a_row = 0

    def begin(self, prompt: Sequence[int], progress: Progress) -> None:
        self._proposed, self._length = [], len(prompt) + 1
        self._drafter.begin(prompt, progress)

    def _learn(self, tokens: Sequence[int]) -> list[bool]:
        """Returns which of the last draft tokens were right, as far as that is known."""
        outcomes = [
            proposal.token == token for proposal, token in zip(self._proposed, tokens[self._length :], strict=False)
        ]
        for proposal, is_right in zip(self._proposed, outcomes, strict=False):
            self._rates.add(proposal.confidence, is_right)
        self._recent_tokens = MEMORY * self._recent_tokens + len(tokens) - self._length
        self._proposed, self._length = [], len(tokens)
        return outcomes

    def _token_seconds(self) -> float:
        """The seconds saved by getting one more token from a pass."""
        return min(self._times.alone, self._recent_seconds / max(self._recent_tokens, 1))

    def draft(self, tokens: Sequence[int], sampler: Sampler, room: int) -> list[int]:
        """At most `room` draft tokens to follow the prompt and the reply so far. The very first pass has none."""
        outcomes = self._learn(tokens)
        worth, price = self._token_seconds(), self._times.each
        self._recent_seconds *= MEMORY
        self._probing_debt = max(0, self._probing_debt - PROBING_SHARE * self._times.alone)
        cost = statistics.median_low(self._draft_seconds)
        # One draft token tells little, so probing goes on while they are right, unless even right ones would not pay.
        may_probe = not self._probing_debt or (outcomes == [True] and worth > price + cost)
        source, chance, draft = self._drafter.propose(tokens, sampler), 1.0, list[int]()
        most = min(room, self._longest) if worth and self._drafts_in_a_row + 1 < PLAIN_EVERY else 0
        while len(draft) < most:
            pays = self._rates.expected_gain(chance * worth, price) > statistics.median_low(self._draft_seconds)
            if not pays and (draft or not may_probe):
                break
            started = self._clock()
            proposal = next(source, None)
            seconds = self._clock() - started
            if outcomes or draft:  # After a pause, the first token's time includes catching up.
                self._draft_seconds.append(seconds)
            self._recent_seconds += seconds
            self._probing_debt += 0 if pays else seconds
            if proposal is None:
                break
            self._proposed.append(proposal)
            chance *= self._rates.chance(proposal.confidence)
            if chance * worth <= price:
                break
            draft.append(proposal.token)
        self._drafts_in_a_row = self._drafts_in_a_row + 1 if draft else 0
        return draft

    @contextmanager
    def checking(self, draft: Sequence[int]) -> Iterator[None]:
        """Times the model's pass that verifies `draft`."""
        started = self._clock()
        yield
        seconds = self._clock() - started
        self._times.add(len(draft), seconds)
        self._recent_seconds += seconds
