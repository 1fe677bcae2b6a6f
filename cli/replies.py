"""How `mxtile run` shows replies: streamed, as a record, or turn by turn in a chat."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from mxtile.cli import output
from mxtile.runtime.chat.parser import ReplyParser
from mxtile.runtime.generation.conversation import Conversation
from mxtile.runtime.generation.decoding import Reply
from mxtile.runtime.generation.generator import Generator
from mxtile.runtime.streaming.figures import as_record
from mxtile.system import signals
from mxtile.system.errors import MxtileError
from mxtile.system.standard_streams import END_OF_INPUT

if TYPE_CHECKING:
    from mxtile.native.streaming.binding import ExpertStore

CHAT_HELP = f"""\
/clear        forgets all but the system message
/exit, /quit  leaves, as {END_OF_INPUT} does
/help         shows this
//TEXT        says /TEXT to the model
Ctrl-C        stops a reply"""

log = logging.getLogger(__name__)


def _start(
    generator: Generator, conversation: Conversation, prompt: Sequence[int]
) -> tuple[Reply, Iterator[str], list[str]]:
    """The reply, the pieces to print, and those of the answer alone, which grow as the others are taken."""
    parser = ReplyParser(form := conversation.reply_form)
    generator.turn_end, generator.marks = conversation.turn_end, form.used_marks
    with output.progress_bar("Reading the prompt") as progress:
        reply, pieces = generator.start(prompt, conversation.is_chat, progress)

    def shown() -> Iterator[str]:
        for piece in chain(pieces, [None]):
            retold = "".join(event.text for event in parser.add(piece or "", is_last=piece is None))
            yield form.marks.spelled(piece or "") if generator.shows_special else retold

    return reply, filter(None, shown()), parser.answer


def warn_if_full(reply: Reply, context: int) -> None:
    if reply.finish == "context":
        log.warning("the context of %d tokens is full, so the reply ends here; -c sets it", context)


def show(reply: Reply, pieces: Iterator[str], context: int) -> None:
    """Prints the reply as it is generated: verbatim to a pipe, and with control characters escaped to a terminal."""
    shown = output.plain if sys.stdout.isatty() else str
    try:
        for piece in pieces:
            print(shown(piece), end="", flush=True)
    finally:
        print(flush=True)
    warn_if_full(reply, context)


def stream(generator: Generator, conversation: Conversation, prompt: Sequence[int]) -> Reply:
    reply, pieces, _ = _start(generator, conversation, prompt)
    show(reply, pieces, generator.context.size)
    return reply


def timings(reply: Reply, speculates: bool) -> str:
    decoding = f" at {reply.decode_rate:.1f}/s" if reply.decoded else ""
    decoding += f"; {reply.accepted} of {reply.drafted} draft tokens accepted" if speculates else ""
    decoding += f"; {reply.streamed}" if reply.streamed else ""
    return f"{reply.prefilled} prompt tokens at {reply.prefill_rate:.1f}/s; {len(reply.tokens)} generated{decoding}"


def as_json(reply: Reply, text: str, store: "ExpertStore | None") -> dict[str, object]:
    return {
        "text": text,
        "tokens": reply.tokens,
        "prompt_tokens": reply.prompt_tokens,
        "finish_reason": reply.finish,
        "prefill_tokens_per_second": reply.prefill_rate,
        "decode_tokens_per_second": reply.decode_rate,
        "drafted": reply.drafted,
        "accepted": reply.accepted,
        "cache_bytes": store and store.bytes,
        **as_record(reply.streamed),
    }


def record(generator: Generator, conversation: Conversation, prompt: Sequence[int]) -> dict[str, object]:
    reply, pieces, _ = _start(generator, conversation, prompt)
    text = "".join(pieces)
    warn_if_full(reply, generator.context.size)
    return as_json(reply, text, generator.context.store)


@signals.stopping_engines()
def _turn(generator: Generator, conversation: Conversation, text: str) -> None:
    """Runs one chat turn. If the reply is interrupted, the part generated so far stays in the conversation."""
    prompt = conversation.prompt(conversation.gather([text], generator.context.size))
    if len(prompt) >= generator.context.size:
        size = generator.context.size
        raise MxtileError(f"the chat would take {len(prompt)} tokens of a context of {size}; /clear starts afresh")
    reply, pieces, answer = _start(generator, conversation, prompt)
    try:
        show(reply, pieces, generator.context.size)
    finally:
        conversation.remember(text, conversation.transcript(reply.tokens, reply.dropped), "".join(answer))
    output.notice(f"({timings(reply, bool(generator.speculation))})")


def _ask() -> str:
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)
    return input()


@signals.surviving_ctrl_c()
def chat(generator: Generator, conversation: Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)

    output.notice(f"/help lists the commands, Ctrl-C stops a reply, and /exit or {END_OF_INPUT} leaves.")
    while True:
        try:
            text = _ask().strip()
        except EOFError:
            output.notice("")
            return
        if (command := text.lower()) in ("/exit", "/quit"):
            return
        if command == "/clear":
            conversation.clear()
        elif command in ("/help", "/?"):
            for line in CHAT_HELP.splitlines():
                output.notice(line)
        elif text.startswith("/") and not text.startswith("//"):
            output.notice("That is not a command; /help lists them. To say it to the model, begin it with //.")
        elif text:
            try:
                _turn(generator, conversation, text.removeprefix("/"))
            except KeyboardInterrupt:
                output.notice("(stopped)")
            except MxtileError as error:
                output.notice(f"error: {error}")
