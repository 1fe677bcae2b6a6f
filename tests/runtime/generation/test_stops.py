from hypothesis import given, settings
from hypothesis import strategies as st

from mxtile.runtime.generation.stops import StopStrings


@settings(max_examples=150)
@given(pieces=st.lists(st.text("abc", max_size=3)), stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_the_borders_of_pieces_make_no_difference(pieces, stops):
    text = "".join(pieces)
    ending = [(end, end - len(stop)) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
    finder, released = StopStrings(stops), ""
    for piece in pieces:
        if not finder.found:
            released += finder.add(piece)
    assert bool(finder.found) == bool(ending)
    assert released + finder.held == (text[: min(ending)[1]] if ending else text)


def test_only_a_possible_beginning_is_held():
    finder = StopStrings(["END", ""])
    assert [finder.add(piece) for piece in ("the E", "N", "TRY E", "ND x")] == ["the ", "", "ENTRY ", ""]
