"""OpenAI's /v1/chat/completions. A line of `run --batch` and a call of `api.load`'s `chat` are the same request."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from mxtile.runtime.chat.messages import Call, Message, Role, Toolbox
from mxtile.runtime.generation.sampling import Logprobs
from mxtile.runtime.serving import request_limits
from mxtile.runtime.serving.apis import bodies
from mxtile.runtime.serving.apis.bodies import Body, Content, Function, Json, JsonFormat, Settings, text_of
from mxtile.runtime.serving.apis.exchange import Exchange
from mxtile.runtime.serving.completion import Completion, Delta, Part, new_id
from mxtile.runtime.serving.requests import BadRequest, Request


class _Called(Body):
    name: bodies.ToolName
    arguments: str | Json = ""


class _ToolCall(Body):
    id: str = ""
    function: _Called


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_ToolCall] = []
    tool_call_id: str = ""

    def message(self) -> Message:
        if self.content is None and self.role != "assistant":
            raise BadRequest(f"a {self.role} message needs content", "messages")
        role: Role = "system" if self.role == "developer" else self.role
        calls = [
            Call(each.id, each.function.name, bodies.arguments_of(each.function.arguments)) for each in self.tool_calls
        ]
        thought = self.reasoning_content or self.reasoning
        return Message(
            role, text_of(self.content or ()), thought, calls if role == "assistant" else (), self.tool_call_id
        )


class _Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class _Allowed(Body):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _Choice(Body):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: _Allowed | None = None


class ChatSettings(Settings):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Choice = "auto"
    parallel_tool_calls: bool = True
    response_format: JsonFormat | None = None
    max_completion_tokens: bodies.Count | None = None
    reasoning_effort: str | None = None

    def _toolbox(self) -> Toolbox:
        tools, choice = [tool.function.tool() for tool in self.tools], self.tool_choice
        if isinstance(choice, str):
            return Toolbox(tools, () if choice == "none" else None, choice == "required", self.parallel_tool_calls)
        if choice.function:
            return Toolbox(tools, [choice.function.name], is_required=True, is_parallel=False)
        if not (allowed := choice.allowed_tools):
            raise BadRequest("tool_choice names no function", "tool_choice")
        names = [tool.function.name for tool in allowed.tools]
        return Toolbox(tools, names, allowed.mode == "required", self.parallel_tool_calls)

    def chat_request(self, top_logprobs: int | None = None) -> Request:
        return self.request(
            self.response_format.shape() if self.response_format else None,
            messages=bodies.with_one_system([message.message() for message in self.messages]),
            toolbox=self._toolbox(),
            max_tokens=self.max_completion_tokens,
            top_logprobs=top_logprobs,
            **bodies.thinking_at(self.reasoning_effort),
        )


class _StreamOptions(Body):
    include_usage: bool = False


class Streamable(Body):
    n: Annotated[int, Field(ge=1, le=request_limits.CHOICES.most)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions.model_construct()


class _ChatBody(ChatSettings, Streamable):
    logprobs: bool = False
    top_logprobs: bodies.TopLogprobs = 0
    modalities: list[Literal["text"]] = []
    functions: list[Json] = []


def finish_reason(completion: Completion) -> str:
    return "length" if completion.is_cut_off else "tool_calls" if completion.calls else "stop"


def call_record(part: Part, arguments: str) -> Json:
    return {"id": f"call_{part.key}", "type": "function", "function": {"name": part.name, "arguments": arguments}}


def assistant_message(completion: Completion) -> Json:
    calls = [call_record(part, part.text) for part in completion.calls]
    message = {"role": "assistant", "content": completion.joined("text") or (None if calls else "")}
    extras = {"reasoning_content": completion.joined("reasoning"), "tool_calls": calls}
    return message | {key: value for key, value in extras.items() if value}


def usage(completions: Sequence[Completion], choices: int) -> Json:
    """A prompt counts once, however many choices it has."""
    firsts = [each.reply for each in completions[::choices]]
    prompt, generated = (
        sum(len(each.prompt_tokens) for each in firsts),
        sum(each.reply.generated for each in completions),
    )
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached for each in firsts)},
        "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in completions)},
    }


def logprob_records(exchange: Exchange, logprobs: Sequence[Logprobs]) -> list[Json]:
    def record(token: int, logprob: float) -> Json:
        data = exchange.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    return [record(token, own) | {"top_logprobs": [record(*each) for each in top]} for token, own, top in logprobs]


class ChatExchange(Exchange):
    def read(self, body: Json) -> None:
        self._body = given = _ChatBody.of(body)
        if given.functions:
            raise BadRequest("functions are not supported; give them as tools", "functions")
        if given.top_logprobs and not given.logprobs:
            raise BadRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        self.requests = [given.chat_request(given.top_logprobs if given.logprobs else None)]
        self.choices, self.streams, self._id = given.n, given.stream, new_id("chatcmpl-")
        self._sent = [0] * given.n
        """The logprobs of each choice that have been written."""

    def _response(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self._id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _logprobs(self, index: int) -> Json | None:
        fresh = self.completions[index].logprobs[self._sent[index] :]
        self._sent[index] += len(fresh)
        return {"content": logprob_records(self, fresh), "refusal": None} if self._body.logprobs else None

    def whole(self) -> Json:
        choices = [
            {"index": index, "message": assistant_message(each) | {"refusal": None}}
            | {"logprobs": self._logprobs(index), "finish_reason": finish_reason(each)}
            for index, each in enumerate(self.completions)
        ]
        return self._response("chat.completion", choices) | {"usage": usage(self.completions, self.choices)}

    def _chunk(self, index: int, delta: Json, finish: str | None = None) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": self._logprobs(index), "finish_reason": finish}
        has_usage = self._body.stream_options.include_usage
        return self._response("chat.completion.chunk", [choice]) | ({"usage": None} if has_usage else {})

    def opening(self) -> Iterator[Json]:
        return (self._chunk(index, {"role": "assistant", "content": ""}) for index in range(self.choices))

    def progress(self, index: int, deltas: Sequence[Delta]) -> Iterator[Json]:
        completion = self.completions[index]
        for delta in deltas:
            if (part := delta.part).kind == "call":
                call = call_record(part, "") if delta.is_first else {"function": {"arguments": delta.text}}
                yield self._chunk(index, {"tool_calls": [{"index": completion.calls.index(part)} | call]})
            else:
                yield self._chunk(index, {"content" if part.kind == "text" else "reasoning_content": delta.text})
        if completion.is_done:
            yield self._chunk(index, {}, finish_reason(completion))

    def closing(self) -> Iterator[Json]:
        if self._body.stream_options.include_usage:
            yield self._response("chat.completion.chunk", []) | {"usage": usage(self.completions, self.choices)}
