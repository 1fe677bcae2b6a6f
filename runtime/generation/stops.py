"""Stop strings, found across the borders of tokens."""

from collections.abc import Sequence


class StopStrings:
    """Passes text through, but holds back any suffix that may yet grow into a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self.held = ""
        self.found = ""
        """The stop string, once there is one."""
        self.dropped = 0
        """The number of characters cut off, from the start of the stop string on."""

    def add(self, text: str) -> str:
        """Returns the text that can be released now. Once a stop string is found, that is the text before it."""
        text = self.held + text
        if matches := [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]:
            end, start = min(matches)
            self.held, self.found, self.dropped = "", text[start:end], len(text) - start
            return text[:start]
        starts = (start for start in range(len(text)) for stop in self._stops if stop.startswith(text[start:]))
        cut = next(starts, len(text))
        self.held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Gives up what is held back."""
        held, self.held = self.held, ""
        return held
