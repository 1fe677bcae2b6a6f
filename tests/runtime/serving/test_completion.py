from collections import deque
from types import SimpleNamespace

from mxtile.runtime.generation.decoding import Piece
from mxtile.runtime.serving import completion


def test_the_first_text_and_the_end_are_passed_on_at_once_and_quick_tokens_together(monkeypatch):
    times, woken, decoding = [], [], SimpleNamespace(reply=None)
    monkeypatch.setattr(completion, "time", SimpleNamespace(monotonic=lambda: times[-1]))
    completion.Completion(None, decoding, SimpleNamespace(events=deque()), lambda: woken.append(times[-1]), True)
    for now, text in [(1, ""), (1.01, "a"), (1.03, "b"), (1.05, "c"), (1.07, "d"), (1.08, None)]:
        times.append(now)
        decoding.listener(Piece(None, "") if text is None else Piece(7, text))
    assert woken == [1, 1.01, 1.07, 1.08]
