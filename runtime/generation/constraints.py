"""Holds a reply to a grammar, with llguidance."""

from collections.abc import Collection
from functools import lru_cache, partial

import llguidance
import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.tokenizer.control_tokens import ControlTokens
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.system.confinement import Failure, confined
from mxtile.system.errors import MxtileError
from mxtile.system.threads import with_stack

_NO_TEXT = b"\xff"
"""How llguidance marks a token that a grammar can name, but that matches no text."""
LONGEST_CAUSE = 300
TRIAL_STACK_BYTES, STACK_BYTES = 2 << 20, 8 << 20
"""A grammar that has compiled on the first in the worker is safe to compile on the second."""


class _Vocabulary:
    """The tokenizer as llguidance reads it. Its end token is one more than the model has, as replies have several."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, control: ControlTokens, rows: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, rows
        textless = {*control.ids.values(), *tokenizer.stop_ids, *tokenizer.banned_ids(rows), rows}
        texts = (b"" if index in textless else tokenizer.token_bytes(index) for index in range(rows + 1))
        self.tokens = [text or b"%s<%d>" % (_NO_TEXT, index) for index, text in enumerate(texts)]
        self._by_byte = {text[0]: index for index, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`. After a line feed, SentencePiece adds no space of its own."""
        for prefix in ("\n" * self._tokenizer.adds_space, ""):
            ids, spelled = self._tokenizer.encode(prefix + text.decode()), b""
            for start in reversed(range(len(ids))):
                if (spelled := self.tokens[min(ids[start], self.eos_token_id)] + spelled) == text:
                    return ids[start:]
        return [self._by_byte[byte] for byte in text if byte in self._by_byte]


def _cause(matcher: llguidance.LLMatcher) -> str:
    return " ".join(matcher.get_error().split())[:LONGEST_CAUSE]


def _try_compiling(grammar: str) -> None:
    """For the confined worker. llguidance follows references by recursion, and a long chain overflows its stack."""
    with_stack(TRIAL_STACK_BYTES, partial(llguidance.LLMatcher.validate_grammar, grammar))


@lru_cache(maxsize=16)
def _require_harmless(grammar: str) -> None:
    try:
        confined(_try_compiling, grammar)
    except Failure as error:
        raise MxtileError("the schema or grammar is too complex, or its references are chained too deeply") from error


class Constraint:
    """One reply's progress through a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, end_ids: Collection[int]) -> None:
        self._matcher, self._end_ids = matcher, list(end_ids)

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._end_ids)

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            raise MxtileError(f"the reply cannot go on within its schema or grammar: {_cause(self._matcher)}")

    def allowed(self, logits: Floats) -> Floats:
        """The logits, with minus infinity for every token that cannot come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        self._require_sound()
        mask[self._end_ids] = self._matcher.is_accepting()
        if not mask.any():
            raise MxtileError("the reply cannot go on within its schema or grammar: the model has no token for it")
        return np.where(mask, logits, np.float32(-np.inf))

    def advance(self, token: int) -> bool:
        """Returns whether nothing more can follow."""
        self._matcher.consume_token(token)
        self._require_sound()
        return self._matcher.is_stopped()


class Grammars:
    """Compiles grammars for one model."""

    def __init__(self, tokenizer: Tokenizer, control: ControlTokens, rows: int) -> None:
        self._rows = rows
        tokenizer.warm_up()  # llguidance has it tokenize the text that a grammar leaves no choice about.
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer, control, rows)))

    def compile(self, grammar: str, end_ids: Collection[int]) -> Constraint:
        _require_harmless(grammar)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        make = partial(llguidance.LLMatcher, self._tokenizer, grammar, log_level=0, limits=limits)
        if (matcher := with_stack(STACK_BYTES, make)).is_error():
            raise MxtileError(f"the schema or grammar cannot be used: {_cause(matcher)}")
        return Constraint(matcher, [index for index in end_ids if 0 <= index < self._rows])
