"""Anthropic's Messages API, through its own client."""

import anthropic
import pytest

from tests.runtime.serving.servers import dictate
from tests.runtime.serving.test_openai import CITIES, HELLO, WEATHER, WORKED, Answer, chat, last_prompt

ASKED = {"model": "any", "messages": HELLO, "max_tokens": 400}
TOOLS = [
    {"name": "weather", "input_schema": WEATHER["parameters"]},
    {"type": "web_search_20250305", "name": "web_search"},
]


def both(server, **options):
    """The message as it is streamed, and as it comes whole."""
    with server.anthropic.messages.stream(**ASKED | options) as stream:
        return stream.get_final_message(), server.anthropic.messages.create(**ASKED | options)


def test_a_reply_is_that_of_a_chat_and_its_prompt_is_counted(server):
    system, greedy = "y" * 150, {"temperature": 0, "ignore_eos": True}
    messages = both(server, system=[{"type": "text", "text": system}], max_tokens=24, extra_body=greedy)
    wanted = chat(server, messages=[{"role": "developer", "content": system}, *HELLO], extra_body=greedy)
    counted = server.anthropic.messages.count_tokens(model="m", system=system, messages=HELLO).input_tokens
    for message, cached in zip(messages, (0, 128), strict=True):
        assert (message.content[0].text, message.stop_reason) == (wanted.choices[0].message.content, "max_tokens")
        usage = message.usage
        assert (usage.cache_read_input_tokens, usage.input_tokens, usage.output_tokens) == (
            cached,
            counted - cached,
            24,
        )
    assert counted == wanted.usage.prompt_tokens


def test_a_tool_loop(server, monkeypatch):
    dictate(monkeypatch, server.service, WORKED)
    prompts = last_prompt(server, monkeypatch)
    for message in both(server, tools=TOOLS):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Two.", "Looking.", "tool_use")
        assert [call.input for call in calls] == CITIES
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "no", "is_error": True} for call in calls[:1]]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [*results, {"type": "text", "text": "Well?"}]},
    ]
    both(server, tools=TOOLS, messages=HELLO + turns)
    assert prompts[-1].endswith(f"|assistant\n{WORKED}||tool\nError: no||user\nWell?||assistant\n")


def test_a_begun_reply_is_continued_up_to_a_stop_sequence(server, monkeypatch):
    dictate(monkeypatch, server.service, " two three")
    prompts, begun = last_prompt(server, monkeypatch), [*HELLO, {"role": "assistant", "content": "one"}]
    for message in both(server, messages=begun, stop_sequences=["thr"]):
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
            " two ",
            "stop_sequence",
            "thr",
        )
    assert prompts[-1].endswith("|assistant\none")


def test_a_forced_tool_and_a_format(server):
    plain, tools = (
        {"thinking": {"type": "disabled"}},
        [{"name": n, "input_schema": Answer.model_json_schema()} for n in "ab"],
    )
    for message in both(server, tools=tools, tool_choice={"type": "tool", "name": "b"}, **plain):
        (call,) = message.content
        assert call.name == "b" and Answer(**call.input)
    assert isinstance(server.anthropic.messages.parse(**ASKED, **plain, output_format=Answer).parsed_output, Answer)


def test_models_and_errors(server, monkeypatch):
    assert [model.id for model in server.anthropic.models.list()] == ["tiny"]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError) as refusal:
        server.anthropic.messages.create(**ASKED | {"messages": [{"role": "user", "content": [image]}]})
    assert refusal.value.body["type"] == "error" and refusal.value.body["error"]["type"] == "invalid_request_error"
    dictate(monkeypatch, server.service, "ab")
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(server.anthropic.messages.create(**ASKED, stream=True, extra_body={"regex": "ac"}))
