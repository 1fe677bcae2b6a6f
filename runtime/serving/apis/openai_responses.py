"""OpenAI's /v1/responses. Nothing is stored, so each request holds its whole conversation."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator

from mxtile.runtime.chat.messages import Call, Message, Toolbox
from mxtile.runtime.serving.apis import bodies
from mxtile.runtime.serving.apis.bodies import Body, Content, Function, Json, JsonFormat, Settings, text_of
from mxtile.runtime.serving.apis.exchange import Exchange, Failure
from mxtile.runtime.serving.apis.openai_chat import logprob_records
from mxtile.runtime.serving.completion import Delta, Part, new_id
from mxtile.runtime.serving.requests import BadRequest

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_ECHOED: Json = dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p"))
_ECHOED |= {"metadata": {}, "text": {"format": {"type": "text"}}}
_ECHOED |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class _Item(Body):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = []
    call_id: str = ""
    name: bodies.ToolName | None = None
    arguments: str = ""
    output: Content = []

    def message(self) -> Message:
        if self.type == "function_call_output":
            return Message("tool", text_of(self.output), call_id=self.call_id)
        if self.type == "reasoning":
            return Message("assistant", reasoning=text_of(self.content))
        if self.type == "function_call" and self.name:
            return Message("assistant", calls=[Call(self.call_id, self.name, bodies.arguments_of(self.arguments))])
        if not self.role:
            raise BadRequest("a message needs a role, and a function call a name", "input")
        return Message("system" if self.role == "developer" else self.role, text_of(self.content))


class _Named(Body):
    name: str


class _Choice(Body):
    type: Literal["function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Named] = []


class _Text(Body):
    format: JsonFormat | None = None


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _ResponseBody(Settings):
    input: Annotated[list[_Item], BeforeValidator(_as_items)]
    instructions: str = ""
    tools: list[Json] = []
    tool_choice: Literal["none", "auto", "required"] | _Choice = "auto"
    parallel_tool_calls: bool = True
    text: _Text | None = None
    max_output_tokens: bodies.Count | None = None
    reasoning: Json = {}
    include: list[str] = []
    top_logprobs: bodies.TopLogprobs = 0
    stream: bool = False

    def toolbox(self) -> Toolbox:
        """Tools that OpenAI itself would run, such as web search, are left out."""
        if any(tool.get("type") == "custom" for tool in self.tools):
            raise BadRequest("custom tools are not supported; give them as functions", "tools")
        tools = [Function.of(tool).tool() for tool in self.tools if tool.get("type") == "function"]
        if isinstance(choice := self.tool_choice, str):
            return Toolbox(tools, () if choice == "none" else None, choice == "required", self.parallel_tool_calls)
        if choice.type == "function":
            return Toolbox(tools, [choice.name], is_required=True, is_parallel=False)
        return Toolbox(tools, [each.name for each in choice.tools], choice.mode == "required", self.parallel_tool_calls)

    def messages(self) -> list[Message]:
        """A thought, a text and calls that follow each other are one turn of the assistant."""
        messages = [Message("system", self.instructions)] if self.instructions else []
        for new in (item.message() for item in self.input):
            if (
                messages
                and (last := messages[-1]).role == new.role == "assistant"
                and not (last.content and new.content)
            ):
                calls = [*messages.pop().calls, *new.calls]
                new = Message("assistant", last.content + new.content, last.reasoning + new.reasoning, calls)
            messages.append(new)
        return bodies.with_one_system(messages)


class ResponseExchange(Exchange):
    names_events = True

    def read(self, body: Json) -> None:
        given = _ResponseBody.of(body)
        if stateful := [name for name in _STATEFUL if body.get(name)]:
            raise BadRequest(
                f"{stateful[0]} is not supported, as nothing is stored; send all of the input", stateful[0]
            )
        request = given.request(
            given.text.format.shape() if given.text and given.text.format else None,
            messages=given.messages(),
            toolbox=given.toolbox(),
            max_tokens=given.max_output_tokens,
            top_logprobs=given.top_logprobs if "message.output_text.logprobs" in given.include else None,
            **bodies.thinking_at(given.reasoning.get("effort")),
        )
        self.requests, self.streams, self._id = [request], given.stream, new_id("resp_")
        self._echoed = {key: default if body.get(key) is None else body[key] for key, default in _ECHOED.items()}
        self._numbers, self._sent_logprobs = itertools.count(), 0
        self._open: Part | None = None

    def _content(self, part: Part, text: str) -> Json:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = logprob_records(self, self.completions[0].logprobs if text else ())
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _item(self, part: Part, is_new: bool = False) -> Json:
        completion = self.completions[0]
        is_cut = completion.is_done and completion.is_cut_off and part is completion.parts[-1]
        item = {
            "id": f"item_{part.key}",
            "status": "in_progress" if is_new else "incomplete" if is_cut else "completed",
        }
        if part.kind == "call":
            call = {"call_id": f"call_{part.key}", "name": part.name, "arguments": "" if is_new else part.text}
            return item | {"type": "function_call"} | call
        own: Json = (
            {"type": "message", "role": "assistant"} if part.kind == "text" else {"type": "reasoning", "summary": []}
        )
        return item | own | {"content": [] if is_new else [self._content(part, part.text)]}

    def _response(self, status: str) -> Json:
        response = {"id": self._id, "object": "response", "created_at": self.created, "model": self.model}
        unset = dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id"))
        return response | self._echoed | unset | {"status": status, "output": [], "store": False}

    def whole(self) -> Json:
        reply, is_cut = (completion := self.completions[0]).reply, completion.is_cut_off
        usage = {
            "input_tokens": len(reply.prompt_tokens),
            "input_tokens_details": {"cached_tokens": reply.cached, "cache_write_tokens": 0},
            "output_tokens": reply.generated,
            "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
            "total_tokens": len(reply.prompt_tokens) + reply.generated,
        }
        return self._response("incomplete" if is_cut else "completed") | {
            "output": list(map(self._item, completion.parts)),
            "usage": usage,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        }

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _place(self, part: Part) -> Json:
        place = {"item_id": f"item_{part.key}", "output_index": self.completions[0].parts.index(part)}
        return place | ({} if part.kind == "call" else {"content_index": 0})

    def opening(self) -> Iterator[Json]:
        return (self._event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress"))

    def _close_part(self) -> Iterator[Json]:
        if not (part := self._open):
            return
        place, done = self._place(part), f"{_EVENTS[part.kind]}.done"
        if part.kind == "call":
            yield self._event(done, **place, name=part.name, arguments=part.text)
        else:
            content = self._content(part, part.text)
            yield self._event(done, **place, **{key: content[key] for key in ("text", "logprobs") if key in content})
            yield self._event("content_part.done", **place, part=content)
        yield self._event("output_item.done", output_index=place["output_index"], item=self._item(part))

    def progress(self, index: int, deltas: Sequence[Delta]) -> Iterator[Json]:
        for delta in deltas:
            place = self._place(part := delta.part)
            if delta.is_first:
                yield from self._close_part()
                self._open = part
                yield self._event("output_item.added", output_index=place["output_index"], item=self._item(part, True))
                if part.kind != "call":
                    yield self._event("content_part.added", **place, part=self._content(part, ""))
            if part.kind == "text":
                place["logprobs"] = logprob_records(self, self.completions[0].logprobs[self._sent_logprobs :])
                self._sent_logprobs += len(place["logprobs"])
            if delta.text:
                yield self._event(f"{_EVENTS[part.kind]}.delta", **place, delta=delta.text)

    def closing(self) -> Iterator[Json]:
        yield from self._close_part()
        yield self._event((response := self.whole())["status"], response=response)

    def interrupted(self, failure: Failure) -> Json:
        error = {"code": "server_error", "message": failure.message}
        return self._event("failed", response=self._response("failed") | {"error": error})
