"""`mxtile run` with --messages, --json-schema or --batch, which go through the service as a server's requests do."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from mxtile.cli import output, replies
from mxtile.cli.prompts import STANDARD_INPUT, file_blocks
from mxtile.formats.text import lenient_lines
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.serving.apis.bodies import Json, read_body
from mxtile.runtime.serving.apis.openai_chat import assistant_message
from mxtile.runtime.serving.batch import Defaults, run_batch
from mxtile.runtime.serving.completion import Completion
from mxtile.runtime.serving.requests import BadRequest, Prompter
from mxtile.runtime.serving.service import Capacity, Followed, Service
from mxtile.system.errors import MxtileError


def read_object(path: Path, list_key: str | None = None) -> Json:
    """A file's JSON object. If it holds a list instead, that is put under `list_key`."""
    text, source = "".join(file_blocks(path)), "standard input" if path == STANDARD_INPUT else str(path)
    return read_body(f'{{"{list_key}": {text}}}' if list_key and text.lstrip().startswith("[") else text, source)


def _record(service: Service, completion: Completion) -> dict[str, object]:
    parts = {key: value for key, value in assistant_message(completion).items() if key not in ("role", "content")}
    facts = {"backend": service.backend.name, "seed": completion.prepared.seed}
    return replies.as_json(completion.reply, completion.joined("text"), service.store) | parts | facts


def _texts(followed: Followed) -> Iterator[str]:
    """The reply's text, and then each call as a line of JSON."""
    yield from (delta.text for delta in followed if delta.part.kind == "text")
    for number, call in enumerate(followed.completion.calls):
        gap = "\n" * bool(number or followed.completion.joined("text"))
        yield f'{gap}{{"name": "{call.name}", "arguments": {call.text}}}'


def answer(
    prompter: Prompter,
    engine: EngineOptions,
    capacity: Capacity,
    defaults: Defaults,
    entry: Json,
    source: object,
    as_json: bool,
) -> None:
    """Writes one reply. `source` names the entry in errors."""
    model = prompter.model
    try:
        prepared = prompter.prepare(request := defaults.request(entry))
    except BadRequest as error:
        raise MxtileError(f"{source}: {error}") from error
    size = model.context_size(
        capacity.context, len(prepared.tokens), request.max_tokens, is_streamed=bool(engine.streaming)
    )
    alone = replace(capacity, parallel=1, context=size, kv_tokens=size, idle_tokens=0)
    with Service(model, engine, alone, prompter, request.max_tokens) as service:
        completion = (followed := service.follow(prepared)).completion
        if as_json:
            output.print_json(_record(service, followed.result()))
            replies.warn_if_full(completion.reply, size)
        else:
            replies.show(completion.reply, _texts(followed), size)
            output.notice(f"{replies.timings(completion.reply, capacity.speculation != 'off')}; {service.backend.name}")
    if request.shape and completion.is_cut_off:
        raise MxtileError(
            "the reply was cut off before it was complete; raise -n or -c, or bound its strings and arrays"
        )


def answer_lines(prompter: Prompter, engine: EngineOptions, capacity: Capacity, defaults: Defaults, path: Path) -> None:
    """Writes a line for each line of the file."""
    failed, number = list[int](), 0
    with (
        nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file,
        Service(prompter.model, engine, capacity, prompter) as service,
    ):
        for number, (name, outcome) in enumerate(run_batch(service, defaults, lenient_lines(file)), 1):
            if isinstance(outcome, MxtileError):
                failed.append(number)
                output.print_json({"id": name, "error": f"line {number}: {outcome}"})
            else:
                output.print_json({"id": name} | _record(service, outcome))
    if failed:
        raise MxtileError(
            f"{path}: {len(failed)} of {number} lines got an error in place of a reply, first line {failed[0]}"
        )
