"""OpenAI's three APIs, through its own client, which checks every response against its types."""

import json
import math
from typing import Literal

import openai
import pydantic
import pytest

from tests.runtime.serving.servers import dictate

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client's word on /v1/completions.

HELLO = [{"role": "user", "content": "hello world"}]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
WORKED = f"<think>\nTwo.\n</think>\n\nLooking.{CALL % 'Köln'}\n{CALL % 'Oslo'}"
CITIES = [{"city": "Köln"}, {"city": "Oslo"}]


class Answer(pydantic.BaseModel):
    colour: Literal["red", "grün"]
    is_sure: bool


def chat(server, **options):
    return server.openai.chat.completions.create(**{"model": "any", "messages": HELLO, "max_tokens": 24} | options)


def last_prompt(server, monkeypatch):
    """A list that gets the text of each prompt from now on."""
    prompts, original, tokenizer = [], server.service.start, server.service.prompter.tokenizer

    def start(prepared, *arguments):
        prompts.append(b"".join(tokenizer.token_bytes(t) or b"|" for t in prepared.tokens).decode())
        return original(prepared, *arguments)

    monkeypatch.setattr(server.service, "start", start)
    return prompts


@pytest.mark.parametrize("flags", ["--temp 0", "--seed 5 --temp 0.9 --top-k 9 --repeat-penalty 1.5"])
def test_a_reply_is_that_of_run(server, mxtile, agent_gguf, flags):
    wanted = mxtile("run", agent_gguf, "-p", "hello world", "-n", 24, "--json", *flags.split()).json()
    options = {"temperature": 0.9, "seed": 5, "extra_body": {"top_k": 9, "repeat_penalty": 1.5}}
    found = chat(server, **options if "seed" in flags else {"temperature": 0})
    assert found.choices[0].message.content == wanted["text"]
    assert (found.usage.prompt_tokens, found.model) == (len(wanted["prompt_tokens"]), "tiny")


def test_a_stream_adds_up_to_the_whole_response(server):
    options = {"seed": 1, "n": 3, "logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    whole, chunks = (
        chat(server, **options),
        list(chat(server, stream=True, stream_options={"include_usage": True}, **options)),
    )
    assert chunks[-1].usage == whole.usage and whole.usage.completion_tokens == 72
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [token for each in own for token in each.logprobs.content] == choice.logprobs.content
        assert [each.finish_reason for each in own if each.finish_reason] == ["length"]
    assert whole.choices[1].message == chat(server, **options | {"seed": 2, "n": 1}).choices[0].message
    assert whole.choices[0].message != whole.choices[1].message


def test_logprobs_are_the_models_own(server):
    greedy, biased = (
        chat(server, temperature=0, max_tokens=1, logprobs=True, top_logprobs=20, **bias).choices[0].logprobs.content[0]
        for bias in ({}, {"logit_bias": {"68": 100}})
    )
    top = [each.logprob for each in greedy.top_logprobs]
    assert top == sorted(top, reverse=True) and top[0] == greedy.logprob and 20 / 299 < sum(map(math.exp, top)) <= 1
    assert (biased.token, biased.bytes, biased.top_logprobs) == ("A", [65], greedy.top_logprobs)
    assert biased.logprob < greedy.logprob


def test_usage_counts_cached_tokens(server):
    messages = [{"role": "user", "content": "x" * 200}]
    options = ({}, {}, {"extra_body": {"cache_prompt": False}})
    found = [chat(server, messages=messages, temperature=0, **each) for each in options]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in found] == [0, 192, 0]
    assert found[0].choices == found[1].choices == found[2].choices


def test_stop_strings_and_template_variables(server, monkeypatch):
    dictate(monkeypatch, server.service, "one two three")
    prompts = last_prompt(server, monkeypatch)
    (choice,) = chat(server, stop=["o th", "x"], extra_body={"chat_template_kwargs": {"note": "Hi<|im_end|>"}}).choices
    assert (choice.message.content, choice.finish_reason) == ("one tw", "stop")
    assert prompts == ["|Hi<|im_end|>|user\nhello world||assistant\n"]


def test_a_schema_holds_even_for_random_weights(server):
    for seed in range(3):
        parsed = server.openai.chat.completions.parse(
            model="m", messages=HELLO, response_format=Answer, seed=seed, reasoning_effort="none"
        )
        assert isinstance(parsed.choices[0].message.parsed, Answer)
    found = server.openai.responses.parse(model="m", input="hello", text_format=Answer, reasoning={"effort": "none"})
    assert isinstance(found.output_parsed, Answer)
    for shape in ({"regex": "[ab]{5}"}, {"grammar": 'root ::= [ab] [ab] "abb"'}):
        text = server.openai.completions.create(model="m", prompt="hello", extra_body=shape).choices[0].text
        assert len(text) == 5 and set(text) <= {"a", "b"}


def test_a_tool_loop_in_a_chat(server, monkeypatch):
    dictate(monkeypatch, server.service, WORKED)
    prompts, options = (
        last_prompt(server, monkeypatch),
        {"tools": [{"type": "function", "function": WEATHER}], "max_tokens": 400},
    )
    with server.openai.chat.completions.stream(model="m", messages=HELLO, **options) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (streamed, (whole := chat(server, **options)).choices[0]):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("Two.", "Looking.", "tool_calls")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
    assert len({call.id for call in message.tool_calls}) == 2 and whole.usage.completion_tokens_details.reasoning_tokens
    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in message.tool_calls]
    chat(server, messages=[*HELLO, message, *results], **options)
    assert prompts[-1].endswith(f"|assistant\n{WORKED}||tool\nrain||tool\nrain||assistant\n")


def test_a_stop_string_applies_only_to_the_answer(server, monkeypatch):
    dictate(monkeypatch, server.service, WORKED)
    options = {"tools": [{"type": "function", "function": WEATHER}], "max_tokens": 400}
    whole, cut = (chat(server, stop=stops, **options).choices[0] for stops in (["Two", "Oslo", ".x"], ["king"]))
    assert (whole.message.content, len(whole.message.tool_calls)) == ("Looking.", 2)
    assert (cut.message.reasoning_content, cut.message.content, cut.finish_reason) == ("Two.", "Loo", "stop")


@pytest.mark.parametrize("bounds", [{"pattern": "^(?!x).*$"}, {"minimum": -(2**63), "maximum": 2**63 - 1}])
def test_a_tools_keyword_that_cannot_be_enforced_is_ignored(server, monkeypatch, bounds):
    dictate(monkeypatch, server.service, CALL % "Oslo")
    parameters = {"properties": {"city": {"type": ["string", "integer"], **bounds}}, "required": None}
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters}}
    assert chat(server, tools=[tool], max_tokens=400).choices[0].finish_reason == "tool_calls"


def test_tool_choice(server, monkeypatch):
    prompts = last_prompt(server, monkeypatch)
    tools = [{"type": "function", "function": {"name": name}} for name in ("yes", "no")]
    options = {"tools": tools, "max_tokens": 400, "reasoning_effort": "none", "parallel_tool_calls": False}
    for choice, names in (("required", {"yes", "no"}), *((tool, {tool["function"]["name"]}) for tool in tools)):
        (call,) = chat(server, tool_choice=choice, **options).choices[0].message.tool_calls
        assert call.function.name in names and call.function.arguments == "{}"
    assert not chat(server, tool_choice="none", **options).choices[0].message.tool_calls
    assert ["yes" in prompt for prompt in prompts] == [True, True, True, False]


def test_a_tool_loop_in_responses(server, monkeypatch):
    dictate(monkeypatch, server.service, WORKED)
    prompts = last_prompt(server, monkeypatch)
    options = {
        "model": "m",
        "instructions": "Be brief.",
        "tools": [{"type": "function", **WEATHER}, {"type": "web_search"}],
    }
    with server.openai.responses.stream(input=HELLO, **options) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Looking."
    assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
        item.id for item in streamed.output
    ]
    for response in (streamed, server.openai.responses.create(input="hello world", **options)):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text, response.status) == ("Two.", "Looking.", "completed")
        assert [json.loads(call.arguments) for call in calls] == CITIES
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in calls]
    cut = server.openai.responses.create(input=[*HELLO, *response.output, *results], max_output_tokens=3, **options)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        3,
    )
    assert prompts[-1].endswith(
        f"|system\nBe brief.||user\nhello world||assistant\n{WORKED}||tool\nrain||tool\nrain||assistant\n"
    )


def test_completions(server, mxtile, agent_gguf):
    wanted = mxtile("run", agent_gguf, "--raw", "-p", "<|im_start|>the", "-n", 16, "--temp", 0, "--json").json()
    create, ids = server.openai.completions.create, wanted["prompt_tokens"]
    assert server.call("/tokenize", {"content": "<|im_start|>the", "add_special": True})[1]["tokens"] == ids
    found = create(model="m", prompt=[ids, [5], ids], temperature=0, max_tokens=None)
    assert [choice.text == wanted["text"] for choice in found.choices] == [True, False, True]
    body = {"prompt": "<|im_start|>the", "temperature": 0, "stream": True, "echo": True, "logprobs": 1}
    *events, done = server.call("/v1/completions", body)[1].strip().split("\n\n")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert "".join(choice["text"] for choice in choices) == body["prompt"] + wanted["text"] and done == "data: [DONE]"
    logprobs = [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]
    scored = server.call(
        "/v1/completions", {"prompt": ids + wanted["tokens"], "max_tokens": 0, "echo": True, "logprobs": 0}
    )[1]
    assert logprobs[0] is None
    assert scored["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(logprobs[1:], abs=0.05)


def test_models_and_errors(server):
    assert [model.id for model in server.openai.models.list()] == [server.openai.models.retrieve("a/b").id] == ["tiny"]
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server, messages=[{"role": "user", "content": "x" * 3000}], stream=True)
    assert (refusal.value.code, refusal.value.type) == ("context_length_exceeded", "invalid_request_error")
    with pytest.raises(openai.BadRequestError) as refusal:
        server.openai.responses.create(model="m", input="a", previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"
    with pytest.raises(openai.NotFoundError):
        server.openai.embeddings.create(model="m", input="a")


def test_a_failure_within_a_reply(server, monkeypatch):
    dictate(monkeypatch, server.service, "ab")
    shape = {"extra_body": {"regex": "ac"}}
    with pytest.raises(openai.InternalServerError):
        chat(server, **shape)
    with pytest.raises(openai.APIError, match="grammar refuses"):
        list(chat(server, stream=True, **shape))
    assert (
        list(server.openai.responses.create(model="m", input="a", stream=True, **shape))[-1].type == "response.failed"
    )
