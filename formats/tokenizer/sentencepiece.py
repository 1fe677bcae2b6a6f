"""SentencePiece's BPE, which has a score for each token in place of a list of merges."""

import heapq
import re
from collections.abc import Collection, Iterator, Mapping

from mxtile.formats.tokenizer.pretokenizers import SPACE_MARK

_WORD = re.compile(f"{SPACE_MARK}*[^{SPACE_MARK}]+|{SPACE_MARK}+")
_SPANS_WORDS = re.compile(f"[^{SPACE_MARK}\0]{SPACE_MARK}")


class SentencePiece:
    def __init__(self, scores: Mapping[str, float], added: Collection[str], adds_space: bool, unknown: str) -> None:
        """`added` tokens are found in the raw text. `unknown` stands for a character that no bytes spell."""
        self._scores, self._prefix, self._unknown = scores, " " * adds_space, unknown
        longest_first = sorted(added, key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._by_words = not _SPANS_WORDS.search("\0".join(scores))

    def _merged(self, text: str) -> list[str]:
        """Joins the neighbours whose token scores highest, the leftmost first, until none can be joined."""
        ends, starts = list(range(1, len(text) + 1)), list(range(-1, len(text)))
        # A piece runs from i to ends[i], which is 0 once it is joined to its left. starts[j] begins the one before j.
        queue: list[tuple[float, int, int, int]] = []

        def offer(left: int, middle: int) -> None:
            if left >= 0 and middle < len(text) and (score := self._scores.get(text[left : ends[middle]])) is not None:
                heapq.heappush(queue, (-score, left, middle, ends[middle]))

        for middle in range(1, len(text)):
            offer(middle - 1, middle)
        while queue:
            _, left, middle, end = heapq.heappop(queue)
            if ends[left] == middle and ends[middle] == end:
                ends[left], ends[middle], starts[end] = end, 0, left
                offer(starts[left], left)
                offer(left, end)
        return [text[start:end] for start, end in enumerate(ends) if end]

    def _tokens_of(self, text: str) -> Iterator[str]:
        for piece in self._merged(text):
            tokens = [piece] if piece in self._scores else [f"<0x{byte:02X}>" for byte in piece.encode()]
            yield from tokens if all(token in self._scores for token in tokens) else [self._unknown]

    def pieces(self, text: str) -> list[str]:
        """Splits `text` into tokens. As in llama.cpp, the text after an added token gets a leading space too."""
        found: list[str] = []
        known: dict[str, list[str]] = {}
        for place, part in enumerate(self._added.split(text)):
            if place % 2:
                found.append(part)
            elif part:
                marked = (self._prefix + part).replace(" ", SPACE_MARK)
                for word in _WORD.findall(marked) if self._by_words else [marked]:
                    if word not in known:
                        known[word] = list(self._tokens_of(word))
                    found += known[word]
        return found
