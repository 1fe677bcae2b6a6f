"""Drafts tokens with the model's own multi-token-prediction head.

At position i the head takes token i + 1 and the model's hidden state for token i, and predicts token i + 2.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.progress import Progress
from mxtile.native.engine import NO_STATE, Span, pages_for
from mxtile.native.program import Program
from mxtile.native.sequences import Sequences
from mxtile.runtime.generation.context import Context
from mxtile.runtime.generation.sampling import Sampler, require_finite
from mxtile.runtime.speculation.drafter import DraftToken, draft_token

MOST_WAITING = 32
"""While no draft is requested, the head catches up in batches of this many tokens."""


class HeadPrograms(NamedTuple):
    """The draft head, and the model in fragments that also give the hidden states which the head reads."""

    body: Program
    tail: Program
    """From `KeepOutputs` on. Its outputs are the logits and the hidden states."""
    headless: Program
    """The tail without the LM head."""
    head: Program

    @classmethod
    def of(cls, model: Program, head: Program) -> Self:
        model, head = (replace(one, outputs=(one.logits, one.hidden)) for one in (model, head))
        tail = replace(model.fragment(model.cut), outputs=model.outputs)
        return cls(model.fragment(0, model.cut), tail, model.fragment(model.cut, model.head), head)


class HeadContext(Context):
    """A context that also computes every token's hidden state. On a CPU that changes no logit."""

    programs: HeadPrograms
    hidden: Floats
    """The hidden states of the last batch."""
    on_hidden: Callable[[int, Floats], None] | None = None

    def forward(self, spans: Sequence[Span]) -> Floats:
        (_, tail, headless, _), run = self.programs, self.sequences.engine.run
        whole = [span._replace(outputs=len(span.tokens)) for span in spans]
        stream = {buffer: rows.copy() for buffer, rows in self.sequences.run(whole).items()}
        if whole != spans:  # The wanted tokens go through the tail again, in the kernels that they would take.
            (hidden,) = run(headless, whole, NO_STATE, stream).values()
            self.hidden = hidden.copy()
        results = run(tail, spans, NO_STATE, stream)
        if whole == spans:
            self.hidden = results[tail.outputs[1]]
        return results[tail.logits]

    def record(self, tokens: Sequence[int], by: Self, first_row: int) -> None:
        super().record(tokens, by, first_row)
        if self.on_hidden:
            self.on_hidden(len(self.tokens) - len(tokens), by.hidden[first_row : first_row + len(tokens)])


class HeadDrafter:
    """Drafts with the MTP head. Hidden states are discarded once the head has consumed them.

    So an edit far back, or an interruption, leaves a stale entry or a gap in its KV cache. That only lowers acceptance.
    """

    def __init__(self, context: HeadContext) -> None:
        self._context = context
        self._head = Sequences(context.sequences.engine, context.programs.head, pages_for(context.size))
        self._first, self._waiting = 0, np.empty((0, self._head.program.hidden.width), np.float32)
        """The hidden states that the head has not consumed yet, starting at position `_first`."""
        self._skipped = 0
        """The positions that the head has missed. Its cache closes such gaps."""
        context.on_hidden = self._note

    def _run(self, span: Span, hidden: Floats) -> tuple[Floats, Floats]:
        """The head's logits and its own hidden states."""
        program, reached = self._head.program, self._head.rewind(max(span.position - self._skipped, 0))
        self._skipped = span.position - reached
        results = self._head.run([span._replace(position=reached)], {program.inputs[0]: hidden})
        return results[program.logits], results[program.outputs[1]]

    def _take(self, tokens: Sequence[int], outputs: int = 0) -> tuple[Floats, Floats]:
        """Runs the head up to the last of `tokens`."""
        first, count = self._first, len(tokens) - 1 - self._first
        hidden, self._waiting, self._first = self._waiting[:count], self._waiting[count:], first + count
        return self._run(Span(tokens[first + 1 :], first, outputs), hidden)

    def _note(self, position: int, hidden: Floats) -> None:
        if not self._first <= position <= self._first + len(self._waiting):  # After an edit, or an interruption.
            self._first = position
        self._waiting = self._waiting[: position - self._first]
        if len(self._waiting) and len(self._waiting) + len(hidden) > min(MOST_WAITING, self._context.batch):
            self._take(self._context.tokens[: position + 1])
        self._waiting = np.concatenate([self._waiting, hidden])

    def begin(self, prompt: Sequence[int], progress: Progress) -> None:
        if len(self._waiting) > 1:
            self._take(prompt)

    def propose(self, tokens: Sequence[int], sampler: Sampler) -> Iterator[DraftToken]:
        ((logits,), hidden), history = self._take(tokens, outputs=1), list(tokens)
        while True:
            require_finite(logits, f"the draft head of {self._context.name}")
            yield (proposal := draft_token(logits, sampler, history, len(history) - len(tokens)))
            history.append(proposal.token)
            (logits,), hidden = self._run(Span(history[-1:], len(history) - 2), hidden)
