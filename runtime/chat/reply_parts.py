"""A reply's text, split into its thought, its answer and its calls. A user's stop strings apply only to the answer."""

from collections import deque
from collections.abc import Sequence

from mxtile.runtime.chat.parser import Event, ReplyParser
from mxtile.runtime.chat.reply_form import ReplyForm
from mxtile.runtime.generation.reply_text import ReplyText, Stopped
from mxtile.runtime.generation.stops import StopStrings


class ReplyParts:
    def __init__(self, text: ReplyText, form: ReplyForm, stops: Sequence[str]) -> None:
        self._text, self._parser, self._stops = text, ReplyParser(form), StopStrings(stops)
        self.events: deque[list[Event]] = deque()
        """Those of each piece of the reply, for another thread to take."""

    @property
    def stopped(self) -> Stopped | None:
        return Stopped(self._stops.found, self._stops.dropped) if self._stops.found else self._text.stopped

    def _parse(self, text: str, is_last: bool = False) -> str:
        events = []
        for event in self._parser.add(text, is_last):
            if self._stops.found:
                break
            if event.kind == "text":
                events.append(Event("text", self._stops.add(event.text)))
            else:
                events += [Event("text", self._stops.flush()), event]
        events.append(Event("text", self._stops.flush() if is_last else ""))
        self.events.append([event for event in events if event.text])
        return "".join(event.text for event in events if event.kind == "text")

    def add(self, token: int) -> str:
        return self._parse(self._text.add(token))

    def end(self, token: int | None) -> str:
        return self._parse(self._text.end(token), is_last=True)
