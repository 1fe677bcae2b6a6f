from collections import deque
from types import SimpleNamespace

from mxtile.runtime.generation.decoding import Piece
from mxtile.runtime.serving import completion


def test_the_first_text_and_the_end_are_passed_on_at_once_and_quick_tokens_together(monkeypatch):
    clock, decoding, woken = SimpleNamespace(monotonic=lambda: now), SimpleNamespace(reply=None), []
    monkeypatch.setattr(completion, "time", clock)
    completion.Completion(None, decoding, SimpleNamespace(events=deque()), lambda: woken.append(now), streams=True)
    for now, token, text in [
        (1, 7, ""),
        (1.01, 7, "a"),
        (1.03, 7, "b"),
        (1.05, 7, "c"),
        (1.07, 7, "d"),
        (1.08, None, ""),
    ]:  # noqa: B007
        decoding.listener(Piece(token, text))
    assert woken == [1, 1.01, 1.07, 1.08]
