"""Anthropic's /v1/messages."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from mxtile.runtime.chat.messages import Call, Message, Tool, Toolbox
from mxtile.runtime.serving.apis import bodies
from mxtile.runtime.serving.apis.bodies import Body, Content, Json, JsonFormat, Settings, text_of
from mxtile.runtime.serving.apis.exchange import Exchange, Failure
from mxtile.runtime.serving.completion import Delta, Part, new_id
from mxtile.runtime.serving.requests import BadRequest, Request

_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ERRORS |= {429: "rate_limit_error"}
_DELTAS = {"text": ("text", "text"), "reasoning": ("thinking", "thinking"), "call": ("input_json", "partial_json")}


def anthropic_error(failure: Failure) -> Json:
    kind = _ERRORS.get(failure.status, "api_error" if failure.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": failure.message}}


class _Block(Body):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: bodies.ToolName | None = None
    input: Json = {}
    tool_use_id: str = ""
    content: Content = []
    is_error: bool = False


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], bodies.Parts]

    def messages(self) -> Iterator[Message]:
        """A user's turn holds the results of tools, which chat templates take as messages of their own."""
        results = [block for block in self.content if block.type == "tool_result"]
        for result in results:
            yield Message("tool", "Error: " * result.is_error + text_of(result.content), call_id=result.tool_use_id)
        text = "\n".join(block.text for block in self.content if block.type == "text")
        if self.role == "assistant":
            calls = [Call(block.id, block.name, block.input) for block in self.content if block.name]
            yield Message("assistant", text, "".join(block.thinking for block in self.content), calls)
        elif text or not results:
            yield Message(self.role, text)


class _Tool(Body):
    name: bodies.ToolName
    type: str = "custom"
    description: str = ""
    input_schema: bodies.Parameters | None = None


class _Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputConfig(Body):
    format: JsonFormat | None = None
    effort: str | None = None


class CountBody(Settings):
    messages: list[_Message] = Field(min_length=1)
    system: Content = []
    tools: list[_Tool] = []
    tool_choice: _Choice = _Choice.model_construct()
    thinking: Json = {}
    stop_sequences: list[str] | None = None
    output_config: _OutputConfig = _OutputConfig.model_construct()
    output_format: JsonFormat | None = None

    def _toolbox(self) -> Toolbox:
        """Tools that Anthropic itself defines, such as web search, come without a schema and are left out."""
        if any(tool.type == "custom" and not tool.input_schema for tool in self.tools):
            raise BadRequest("a tool needs an input_schema", "tools")
        tools = [Tool(each.name, each.description, each.input_schema) for each in self.tools if each.input_schema]
        kind, is_parallel = self.tool_choice.type, not self.tool_choice.disable_parallel_tool_use
        only = {"tool": [self.tool_choice.name], "none": []}.get(kind)
        return Toolbox(tools, only, kind in ("any", "tool"), is_parallel and kind != "tool")

    def message_request(self) -> Request:
        messages = [Message("system", text_of(self.system))] if text_of(self.system) else []
        messages += [message for given in self.messages for message in given.messages()]
        format = self.output_config.format or self.output_format
        return self.request(
            format.shape() if format else None,
            messages=bodies.with_one_system(messages),
            continues=messages[-1].role == "assistant" and not messages[-1].calls,
            toolbox=self._toolbox(),
            stops=self.stop_sequences,
            thinks=self.thinking["type"] != "disabled" if "type" in self.thinking else None,
            effort=self.output_config.effort,
        )


class _MessageBody(CountBody):
    max_tokens: int = Field(ge=0)
    stream: bool = False


def _block(part: Part, is_new: bool = False) -> Json:
    if part.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{part.key}",
            "name": part.name,
            "input": {} if is_new else part.arguments,
        }
    text = "" if is_new else part.text
    return (
        {"type": "text", "text": text}
        if part.kind == "text"
        else {"type": "thinking", "thinking": text, "signature": ""}
    )


class MessageExchange(Exchange):
    names_events = True

    def read(self, body: Json) -> None:
        given = _MessageBody.of(body)
        self.requests, self.streams, self._id = [given.message_request()], given.stream, new_id("msg_")
        self._has_started, self._blocks = False, 0

    def _usage(self, generated: int) -> Json:
        reply = self.completions[0].reply
        cache = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": reply.cached}
        return {"input_tokens": reply.prefilled, **cache, "output_tokens": generated}

    def _ending(self) -> Json:
        completion = self.completions[0]
        reasons = {"length": "max_tokens", "context": "model_context_window_exceeded", "stop": "stop_sequence"}
        reason = reasons.get(str(completion.reply.finish), "tool_use" if completion.calls else "end_turn")
        return {"stop_reason": reason, "stop_sequence": completion.reply.stop}

    def _message(self) -> Json:
        message = {"id": self._id, "type": "message", "role": "assistant", "model": self.model, "content": []}
        return message | {"stop_reason": None, "stop_sequence": None, "usage": self._usage(0)}

    def whole(self) -> Json:
        completion = self.completions[0]
        filled = {"content": list(map(_block, completion.parts)), "usage": self._usage(completion.reply.generated)}
        return self._message() | filled | self._ending()

    def _close_block(self) -> Iterator[Json]:
        if self._blocks:
            yield {"type": "content_block_stop", "index": self._blocks - 1}

    def progress(self, index: int, deltas: Sequence[Delta]) -> Iterator[Json]:
        if not self._has_started:  # Only now is it known how much of the prompt was cached.
            self._has_started = True
            yield {"type": "message_start", "message": self._message()}
        for delta in deltas:
            if delta.is_first:
                yield from self._close_block()
                yield {"type": "content_block_start", "index": self._blocks, "content_block": _block(delta.part, True)}
                self._blocks += 1
            kind, key = _DELTAS[delta.part.kind]
            change = {"type": f"{kind}_delta", key: delta.text}
            yield {"type": "content_block_delta", "index": self._blocks - 1, "delta": change}

    def closing(self) -> Iterator[Json]:
        yield from self._close_block()
        yield {
            "type": "message_delta",
            "delta": self._ending(),
            "usage": self._usage(self.completions[0].reply.generated),
        }
        yield {"type": "message_stop"}

    def interrupted(self, failure: Failure) -> Json:
        return anthropic_error(failure)
