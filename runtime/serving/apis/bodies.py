"""What the bodies of all requests have in common: how they are checked, and the settings that every API takes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from mxtile.formats.text import parse_json
from mxtile.runtime.chat.messages import Message, Shape, Tool
from mxtile.runtime.serving import request_limits
from mxtile.runtime.serving.requests import BadRequest, Request
from mxtile.system.errors import MxtileError

Json = dict[str, Any]
Count = Annotated[int, Field(ge=-1)]
"""-1 means no limit, as in llama.cpp."""
TopLogprobs = Annotated[int, Field(ge=0, le=request_limits.TOP_LOGPROBS.most)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Strings = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n")
_PENALTIES = ("presence_penalty", "frequency_penalty")


def read_body(text: str | bytes, source: str = "the request") -> Json:
    try:
        body = parse_json(text if isinstance(text, str) else text.decode("utf-8-sig"), source)
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeError:
        raise BadRequest(f"{source} holds text that is not valid UTF-8") from None
    except ValueError:
        raise BadRequest(f"{source} holds a number that is not finite") from None
    except MxtileError as error:
        raise BadRequest(str(error).partition("; mend")[0].removesuffix(". Get an intact copy")) from None
    return body


class Body(BaseModel):
    """Types are checked strictly, though 3.0 is 3. A null counts as a missing key, and unknown keys are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _tidied(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        whole = {key: int(value) for key, value in given.items() if isinstance(value, float) and value.is_integer()}
        return {key: value for key, value in given.items() if value is not None} | whole

    @classmethod
    def of(cls, body: object) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            problem = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
            place = ".".join(str(step) for step in problem["loc"] if str(step).replace("_", "").isalnum())
            raise BadRequest(
                f"{place or 'the request'}: {problem['msg'].removeprefix('Value error, ')}", place
            ) from None


def _as_parts(given: object) -> object:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


class TextPart(Body):
    type: str
    text: str = ""
    refusal: str = ""

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        if self.type not in ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text"):
            raise ValueError("only text is supported, not images, audio or files")
        return self


Parts = BeforeValidator(_as_parts)
Content = Annotated[list[TextPart], Parts]


def text_of(content: Iterable[TextPart]) -> str:
    return "\n".join(part.text + part.refusal for part in content)


def _checked_parameters(schema: Json) -> Json:
    schema = {key: value for key, value in schema.items() if value is not None}
    required = schema.get("required", [])
    if schema.get("type", "object") != "object" or not isinstance(schema.get("properties", {}), dict):
        raise ValueError("it should be the schema of an object")
    if not (isinstance(required, list) and all(isinstance(name, str) for name in required)):
        raise ValueError("`required` should be a list of names")
    return {"type": "object", "properties": {}} | schema


Parameters = Annotated[Json, AfterValidator(_checked_parameters)]


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: Parameters = Field({}, validate_default=True)

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters)


def arguments_of(given: str | Json) -> Json:
    """The arguments of an earlier call. Those that were cut off count as none, so that the chat can go on."""
    try:
        return given if isinstance(given, dict) else read_body(given)
    except BadRequest:
        return {}


def with_one_system(messages: Sequence[Message]) -> list[Message]:
    """Joins the system messages at the start, as most templates read only one."""
    count = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    text = "\n\n".join(message.content for message in messages[:count] if message.content)
    return [*([Message("system", text)] if count else []), *messages[count:]]


class JsonFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(None, alias="schema")
    json_schema: Json = {}

    def shape(self) -> Shape | None:
        schema = self.json_schema.get("schema", self.schema_)
        if self.type == "json_schema" and not isinstance(schema, dict):
            raise BadRequest("a format of type json_schema needs a schema", "response_format")
        return (
            None if self.type == "text" else Shape("json", schema if isinstance(schema, dict) else {"type": "object"})
        )


class Settings(Body):
    """Beyond each API's own, these are spelled as in llama.cpp's server."""

    temperature: float | None = None
    top_k: Count | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    max_tokens: Count | None = None
    stop: Strings = []
    json_schema: Json | None = None
    regex: str | None = None
    grammar: str | None = None
    chat_template_kwargs: Json = {}
    ignore_eos: bool = False
    cache_prompt: bool = True

    def request(self, shape: Shape | None = None, **own: Any) -> Request:
        """The request with these settings, and then the API's `own`."""
        shapes = Shape("json", self.json_schema), Shape("regex", self.regex), Shape("grammar", self.grammar)
        if len(given := [each for each in (shape, *shapes) if each and each.source is not None]) > 1:
            raise BadRequest("give only one of a response format, json_schema, regex and grammar")
        if reserved := {"messages", "tools"} & set(self.chat_template_kwargs):
            raise BadRequest(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        sampling = self.model_dump(include={*_SAMPLING, *_PENALTIES}, exclude_none=True)
        request = Request(
            shape=given[0] if given else None,
            variables=self.chat_template_kwargs,
            sampling=sampling | ({"top_k": 0} if self.top_k == -1 else {}),
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=None if self.seed == -1 else self.seed,
            max_tokens=self.max_tokens,
            stops=self.stop,
            ignores_eos=self.ignore_eos,
            uses_cache=self.cache_prompt,
        )
        request = replace(request, **_given(own))
        if isinstance(switch := self.chat_template_kwargs.get("enable_thinking"), bool):
            request = replace(request, thinks=switch and request.thinks is not False)
        return replace(request, max_tokens=None) if request.max_tokens == -1 else request


def thinking_at(effort: object) -> Json:
    """The fields of a request for one of OpenAI's reasoning efforts."""
    return {} if effort is None else {"thinks": effort != "none", "effort": str(effort)}


def _given(values: Mapping[str, Any]) -> Json:
    return {name: value for name, value in values.items() if value is not None}
