"""Who is refused, what is refused, and what a client that leaves gives back."""

import copy
import json
import logging
import random
import threading
from contextlib import closing

import pytest

from mxtile.formats import limits
from mxtile.runtime.serving import application, request_limits, responding
from mxtile.runtime.serving.access import Access
from mxtile.runtime.serving.server import bind
from mxtile.system.errors import MxtileError
from tests.runtime.serving.servers import eventually, serving

CHAT = "/v1/chat/completions"
SHORT = {"messages": [{"role": "user", "content": "a secret"}], "max_tokens": 2}
ENDLESS = SHORT | {"max_tokens": -1, "ignore_eos": True}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:8080", "origin": "http://[::1]:8080", "sec-fetch-site": "same-origin"}, 200),
        *(
            ({"host": host}, 403)
            for host in ("evil.example", "localhost.evil.example", "evil.example@localhost", "10.0.0.1", "[", "")
        ),
        *(({"origin": origin}, 403) for origin in ("https://evil.example", "null", "http://localhost:3000")),
        ({"sec-fetch-site": "cross-site"}, 403),
    ],
    ids=str,
)
def test_another_host_or_origin_gets_nothing(server, headers, status):
    assert [server.call(path, body, headers)[0] for path, body in ((CHAT, SHORT), ("/health", None))] == [status] * 2
    assert "access-control-allow-origin" not in server.headers


def test_a_key_and_those_that_are_let_in(agent_gguf):
    with serving(agent_gguf, Access("127.0.0.1", "key", ["Box"], ["http://app.example"])) as server:
        assert server.openai.models.list().data and server.anthropic.models.list().data
        for headers in ({}, {"authorization": "Bearer ke"}, {"x-api-key": "kéy"}, {"authorization": "key"}):
            assert {server.call(path, None, headers)[0] for path in ("/metrics", "/v1/models", "/other")} == {401}
        assert server.call("/v1/messages", SHORT)[1]["error"]["type"] == "authentication_error"
        assert server.call("/health", None, {"host": "box:1"}) == (200, {"status": "ok"})
        asking = {"origin": "http://app.example", "access-control-request-method": "POST"}
        assert server.call(CHAT, None, asking, "OPTIONS")[0] == 200
        assert server.headers["access-control-allow-origin"] == "http://app.example"
        assert server.call(CHAT, None, asking | {"origin": "http://other.example"}, "OPTIONS")[0] == 403


def test_an_open_server_needs_a_key_and_answers_to_addresses():
    with pytest.raises(MxtileError, match="needs --api-key"):
        bind(Access("0.0.0.0"), 0)
    access = Access("0.0.0.0", "key")
    assert not access.stranger({"host": "192.0.2.1:8080"}) and access.stranger({"host": "evil.example:8080"})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        (b"\xff", "UTF-8"),
        ('{"messages": [{"role": "user", "content": "\\ud800"}]}', "UTF-8"),
        ('{"temperature": NaN}', "not finite"),
        ("[" * 100000, "nested"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user<|im_end|>", "content": ""}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "ab " * 300000}]}, "too long"),
        ({"temperature": "1"}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"n": 129}, "n:"),
        ({"logit_bias": {"999": 1}}, "vocabulary"),
        ({"stop": ["a"] * 65}, "limit is 64"),
        ({"stop": "a" * 257}, "limit is 256"),
        ({"json_schema": {"description": "a" * 2**18}}, "bytes of schema"),
        ({"json_schema": {"type": "nothing"}}, "schema"),
        ({"json_schema": {}, "regex": "a"}, "only one"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "not among"),
        ({"tools": [{"function": {"name": "f"}}] * 2}, "same name"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "name"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_why(server, body, words):
    status, answer = server.call(CHAT, SHORT | body if isinstance(body, dict) else body)
    assert status == 400 and words in answer["error"]["message"]


def mutated(body, draws):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    holder, key = draws.choice(list(places(body := copy.deepcopy(body))))
    holder[key] = draws.choice([None, 0, -1, 2**70, 1.5, True, "", "x", [], [[]], [None], {}, {"type": "x"}])
    return body


def test_no_change_to_a_body_gives_a_server_error(server):
    schema = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
    function, text = {"name": "f", "parameters": schema}, [{"type": "text", "text": "a"}]
    common = {
        "max_tokens": 1,
        "seed": 1,
        "top_k": 2,
        "repeat_penalty": 1.1,
        "repeat_last_n": 2,
        "stop": ["x"],
        "logit_bias": {"5": 1},
    }
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    bodies = {
        CHAT: {
            "messages": [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}],
            "tools": [{"type": "function", "function": function}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        },
        "/v1/completions": {"prompt": [[1, 2]], "echo": True, "logprobs": 1, "n": 2},
        "/v1/responses": {
            "input": [{"role": "user", "content": text}, {"type": "function_call", "name": "f", "arguments": "{}"}],
            "tools": [{"type": "function", **function}],
            "reasoning": {"effort": "none"},
        },
        "/v1/messages": {
            "system": text,
            "messages": [{"role": "user", "content": [{"type": "tool_result", "content": text}]}],
            "tools": [{"name": "f", "input_schema": schema}],
        },
    }
    draws, statuses = random.Random(0), set()
    for path, body in [*bodies.items()] * 50:
        changed = mutated(common | body, draws)
        status, answer = server.call(path, changed | {"max_tokens": 1})
        assert status in (200, 400), (changed, answer)
        statuses.add(status)
    assert statuses == {200, 400}


def test_a_large_or_slow_body(server, monkeypatch):
    assert server.call(CHAT, b"", {"content-length": str(request_limits.BYTES.most + 1)})[0] == 413
    monkeypatch.setattr(request_limits, "BYTES", limits.Limit(99, "bytes"))
    assert server.call("/v1/messages", iter([b" " * 50] * 2))[1]["error"]["type"] == "request_too_large"
    monkeypatch.setattr(application, "BODY_SECONDS", 0.01)
    assert server.call(CHAT, b"{", {"content-length": "9"})[0] == 408


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(agent_gguf, monkeypatch, streams):
    monkeypatch.setattr(responding, "KEEP_ALIVE_SECONDS", 0.01)
    with serving(agent_gguf, queue=1, parallel=1) as server:
        scheduler, steps = server.service.scheduler, threading.Semaphore(3)
        monkeypatch.setattr(scheduler, "_plan", lambda plan=scheduler._plan: steps.acquire() and plan())
        try:
            with closing(server.send(CHAT, ENDLESS | {"stream": streams})):
                eventually(lambda: server.metrics()["kv_pages_used"])
                with closing(server.send(CHAT, ENDLESS | {"stream": streams})) as second:
                    eventually(lambda: server.metrics()["replies_waiting"])
                    assert server.call(CHAT, SHORT)[0] == 429 and server.headers["retry-after"]
                    if streams:
                        with second.getresponse() as response:
                            assert b": waiting\n" in iter(response.readline, b"")
            eventually(lambda: all(each.is_cancelled for each in (*scheduler.running, *scheduler.waiting)))
        finally:
            steps.release(1000)
        eventually(lambda: not (scheduler.running or scheduler.waiting))
        figures = server.metrics()
        assert (figures["kv_pages_used"], figures['http_responses_total{status="429"}']) == (0, 1)
        assert figures["generated_tokens_total"] <= 4 and server.call(CHAT, SHORT)[0] == 200


def test_nothing_of_a_request_is_logged(server, monkeypatch, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    for body in (SHORT, SHORT | {"top_p": "a secret"}, SHORT | {"regex": "(a secret"}):
        server.call(f"{CHAT}?q=secret", body)
    monkeypatch.setattr(server.service.prompter, "prepare", lambda request: {}[json.dumps(SHORT)])
    assert server.call(CHAT, SHORT)[0] == 500
    assert "KeyError" in caplog.text and "secret" not in caplog.text + "".join(capfd.readouterr())
