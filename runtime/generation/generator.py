"""One reply at a time, on the caller's thread: a scheduler with a single slot, which steps when text is asked for."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mxtile.formats.progress import Progress, silent
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.turn_end import TurnEnd
from mxtile.runtime.generation.context import Context
from mxtile.runtime.generation.decoding import Decoding, Piece, Reply
from mxtile.runtime.generation.prefixes import OwnHistory
from mxtile.runtime.generation.reply_text import ReplyText
from mxtile.runtime.generation.sampling import Sampler
from mxtile.runtime.generation.scheduler import Scheduler, Slot
from mxtile.runtime.speculation.pacing import Speculation


@dataclass
class Generator:
    context: Context
    tokenizer: Tokenizer
    sampler: Sampler
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    speculation: Speculation | None = None
    shows_special: bool = False
    turn_end: TurnEnd = field(default_factory=TurnEnd)
    """What ends a reply besides the tokenizer's stop tokens."""
    marks: Mapping[int, str] = field(default_factory=dict)
    """What stands for some control tokens in the text."""

    def __post_init__(self) -> None:
        self._scheduler = Scheduler([Slot(self.context, self.speculation)], OwnHistory())

    def _start(self, prompt: Sequence[int], starts_text: bool, progress: Progress) -> tuple[Reply, Iterator[Piece]]:
        scheduler, pieces = self._scheduler, deque[Piece]()
        for abandoned in (*scheduler.running, *scheduler.waiting):
            abandoned.is_cancelled = True
        text = ReplyText(
            self.tokenizer,
            self.stops,
            self.turn_end.texts,
            starts_text=starts_text,
            shows_special=self.shows_special,
            marks=self.marks,
        )
        end_ids = {*self.tokenizer.stop_ids, *self.turn_end.ids}
        decoding = Decoding(
            Reply(list(prompt)), self.sampler, text, end_ids, self.max_tokens, progress=progress, listener=pieces.append
        )

        def next_piece() -> Piece:
            while not pieces:
                scheduler.step()
            if decoding.error and pieces[0].token is None:
                raise decoding.error
            return pieces.popleft()

        def from_first(piece: Piece) -> Iterator[Piece]:
            yield piece
            while piece.token is not None:
                yield (piece := next_piece())

        scheduler.add(decoding)
        return decoding.reply, from_first(next_piece())

    def start_tokens(self, prompt: Sequence[int], progress: Progress = silent) -> tuple[Reply, Iterator[int]]:
        """Computes the prompt. Returns the reply, which fills as the iterator gives out its tokens."""
        reply, pieces = self._start(prompt, False, progress)
        return reply, (piece.token for piece in pieces if piece.token is not None)

    def start(
        self, prompt: Sequence[int], starts_text: bool = False, progress: Progress = silent
    ) -> tuple[Reply, Iterator[str]]:
        """Like `start_tokens`, but yields text. `starts_text` means a new text, not a continuation of the prompt."""
        reply, pieces = self._start(prompt, starts_text, progress)
        return reply, (piece.text for piece in pieces if piece.text)
