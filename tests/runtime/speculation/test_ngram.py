from itertools import islice

from hypothesis import given
from hypothesis import strategies as st

from mxtile.formats.progress import silent
from mxtile.runtime.speculation.ngram import NgramDrafter


def guessed(drafter, tokens, count):
    return [guess.token for guess in islice(drafter.propose(tokens, None), count)]


def begun(prompt):
    drafter = NgramDrafter()
    drafter.begin(prompt, silent)
    return drafter


@given(st.lists(st.integers(0, 3), min_size=2, max_size=30))
def test_it_goes_on_as_the_latest_of_the_longest_matches_did(tokens):
    expected = []
    for length in range(1, len(tokens)):
        for end in range(length, len(tokens)):
            if tokens[end - length : end] == tokens[-length:]:
                expected = (tokens[end:] * 5)[:5]
    assert guessed(begun(tokens[:1]), tokens, 5) == expected


def test_a_rewrite_goes_on_from_where_it_was_after_an_edit():
    source = [1, 2, 3, 4, 5, 6, 0, 7, 8, 0, 9, 9]
    drafter = begun(source)
    assert guessed(drafter, [*source, 1, 2, 3, 4, 5], 2) == [6, 0]
    assert guessed(drafter, [*source, 1, 2, 3, 4, 5, 66], 2) == []
    assert guessed(drafter, [*source, 1, 2, 3, 4, 5, 66, 0], 2) == [7, 8]
