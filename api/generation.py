"""`load`, and what it returns."""

import json
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, overload

from mxtile.api.arguments import AnyPath, explained, require_range, thread_count
from mxtile.formats.limits import CACHE_BITS, DEFAULT_PARALLEL, MOST_PARALLEL
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.model import Model
from mxtile.runtime.serving.apis.bodies import read_body
from mxtile.runtime.serving.apis.openai_chat import assistant_message
from mxtile.runtime.serving.batch import Defaults
from mxtile.runtime.serving.service import Capacity, Followed, Service
from mxtile.system.errors import MxtileError
from mxtile.system.mapping import close_unused

Messages = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    reasoning: str
    tool_calls: Sequence[Mapping[str, Any]]
    message: Mapping[str, Any]
    """All three as an assistant's message, to append to the chat."""
    finish_reason: str
    tokens: Sequence[int]
    prompt_tokens: Sequence[int]
    cached_tokens: int
    seed: int


class Stream:
    """Yields a reply's text as it is generated. Closing it, or dropping it, cancels the reply."""

    def __init__(self, model: "LoadedModel", followed: Followed) -> None:
        self._model, self._completion = model, followed.completion  # The model has to stay open.
        self._texts = (delta.text for delta in followed if delta.part.kind == "text")
        self._cancel = weakref.finalize(self, followed.completion.cancel)

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        return next(self._texts)

    def close(self) -> None:
        self._cancel()

    def result(self) -> Reply:
        """Waits for the rest, and returns the whole reply."""
        for _ in self:
            pass
        reply, message = self._completion.reply, assistant_message(completion := self._completion)
        return Reply(
            text=completion.joined("text"),
            reasoning=completion.joined("reasoning"),
            tool_calls=message.get("tool_calls", []),
            message=message,
            finish_reason=reply.finish or "cancelled",
            tokens=reply.tokens,
            prompt_tokens=reply.prompt_tokens,
            cached_tokens=reply.cached,
            seed=completion.prepared.seed,
        )


class LoadedModel:
    """Any number of threads may call it at once, and their replies are then computed together."""

    def __init__(self, service: Service) -> None:
        self._service: Service | None = service
        self._close = weakref.finalize(self, service.close)

    def _reply(self, entry: dict[str, Any], is_raw: bool, streams: bool) -> Reply | Stream:
        try:
            given = read_body(json.dumps(entry), "the call")
        except (TypeError, ValueError) as error:
            raise MxtileError(f"messages and settings should be plain JSON values: {error}") from error
        if (service := self._service) is None:
            raise MxtileError("the model has been closed")
        prompter = service.prompter
        request = Defaults(prompter.chat.has_template, is_raw=is_raw, splits_thought=True).request(given)
        stream = Stream(self, service.follow(prompter.prepare(request), streams))
        return stream if streams else stream.result()

    @overload
    def generate(self, prompt: str, *, stream: Literal[False] = False, **settings: Any) -> Reply: ...
    @overload
    def generate(self, prompt: str, *, stream: Literal[True], **settings: Any) -> Stream: ...
    def generate(self, prompt: str, *, stream: bool = False, **settings: Any) -> Reply | Stream:
        """Continues the prompt as it is, like `mxtile run --raw`."""
        return self._reply(settings | {"prompt": prompt}, True, stream)

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **settings: Any) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **settings: Any) -> Stream: ...
    def chat(self, messages: Messages, *, stream: bool = False, **settings: Any) -> Reply | Stream:
        """Replies to messages in OpenAI's form, or to the text of one user's message."""
        return self._reply(settings | {"prompt" if isinstance(messages, str) else "messages": messages}, False, stream)

    def close(self) -> None:
        """Frees its threads, memory and file. Replies that are unfinished raise MxtileError."""
        self._close()
        self._service = None
        close_unused()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()


@explained()
def load(
    model: AnyPath,
    *,
    context: int | None = None,
    parallel: int = DEFAULT_PARALLEL,
    spec: AnyPath = "off",
    cache_type: str = "f16",
    backend: str = "auto",
    threads: int | None = None,
    gpu_layers: int | None = None,
    cpu_moe: bool = False,
) -> LoadedModel:
    """Opens a GGUF as `mxtile serve` does."""
    require_range(0, context=context, gpu_layers=gpu_layers)
    require_range(1, MOST_PARALLEL, parallel=parallel)
    if cache_type not in CACHE_BITS:
        raise MxtileError(f"cache_type should be one of {', '.join(CACHE_BITS)}, not {cache_type}")
    options = EngineOptions(
        backend_name=backend,
        threads=thread_count(threads),
        cache_type=cache_type,
        gpu_layers=gpu_layers,
        cpu_moe=cpu_moe,
    )
    capacity = Capacity(parallel=parallel, context=context, speculation=str(spec))
    return LoadedModel(Service(Model.load(Path(model)), options, capacity))
