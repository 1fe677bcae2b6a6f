from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from mxtile.formats.tokenizer.sentencepiece import SentencePiece


@given(
    st.dictionaries(st.text("ab▁", min_size=2, max_size=4), st.integers(0, 3), min_size=8), st.text("ab ", min_size=6)
)
def test_the_best_pair_is_joined_first_and_of_equals_the_leftmost(scores, text):
    scores |= dict.fromkeys("ab▁", 0)
    expected = list(text.replace(" ", "▁"))
    while pairs := [(-scores[a + b], at) for at, (a, b) in enumerate(pairwise(expected)) if a + b in scores]:
        at = min(pairs)[1]
        expected[at : at + 2] = [expected[at] + expected[at + 1]]
    assert SentencePiece(scores, [], False, "?").pieces(text) == expected


def test_added_tokens_bytes_and_unknown_characters():
    encoder = SentencePiece(dict.fromkeys(["▁", "a", "▁a", "<0xC3>", "<0xA9>"], 0), ["[x", "[x]"], True, "<unk>")
    assert encoder.pieces("aé[x][xaü") == ["▁a", "<0xC3>", "<0xA9>", "[x]", "[x", "▁a", "<unk>"]
