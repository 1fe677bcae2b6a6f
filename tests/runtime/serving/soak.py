"""Sends a server mixed requests from 32 clients, with disconnects and bad bodies, and checks every reply.

python -m tests.runtime.serving.soak URL PID [REQUESTS]
"""

import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil

from tests.runtime.serving.servers import Client, eventually
from tests.tiny_tokenizer import CORPUS

CLIENTS, KINDS = 32, 40
SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
TOOLS = [{"type": "function", "function": {"name": "answer", "parameters": SCHEMA}}]
BAD = (b"{", b"\xff", {"messages": 3}, {"prompt": [-1], "input": 1}, {"json_schema": {"type": 1}, "prompt": "a"})


def request(number):
    """Prompts share their beginnings, and the settings go through every API."""
    draws = random.Random(number)
    text = CORPUS[: draws.choice((0, 120, 240))] + " ".join(draws.choices(CORPUS.split(), k=draws.randrange(1, 30)))
    body = {"seed": number, "temperature": number % 3 / 2, "max_tokens": draws.randrange(1, 48)}
    body |= draws.choice([{}, {}, {"json_schema": SCHEMA}, {"stop": "e "}, {"ignore_eos": True}])
    messages = [{"role": "user", "content": text}]
    path, own = (
        ("/v1/chat/completions", {"messages": messages, "n": 1 + number % 2}),
        ("/v1/chat/completions", {"messages": messages, "tools": TOOLS, "tool_choice": "required"}),
        ("/v1/completions", {"prompt": text}),
        ("/v1/responses", {"input": text}),
        ("/v1/messages", {"messages": messages}),
    )[number % 5]
    return path, body | own


def generated(value):
    """The strings that a model wrote, in a response or in the events of a stream of one choice."""
    if isinstance(value, list):
        return "".join(map(generated, value))
    if not isinstance(value, dict) or value.get("type", "").endswith((".done", "ed", "incomplete")):
        return ""
    texts = ("text", "content", "arguments", "delta")
    return "".join(item if key in texts and isinstance(item, str) else generated(item) for key, item in value.items())


def answer(client, path, body):
    status, found = client.call(path, body)
    assert status == 200, found
    if body.get("stream"):
        found = [json.loads(line[6:]) for line in found.split("\n") if line.startswith("data: {")]
    return generated(found)


def soak(client, pid, count):
    kinds, process = list(map(request, range(KINDS))), psutil.Process(pid)
    alone = [answer(client, path, body | {"cache_prompt": False}) for path, body in kinds]
    assert len(set(alone)) > KINDS // 2

    def one(number):
        path, body = kinds[kind := (draws := random.Random(f"job {number}")).randrange(KINDS)]
        body, chance = body | {"stream": body.get("n", 1) == 1 and draws.random() < 0.5}, draws.random()
        if chance < 0.1:
            return "refused" if client.call(path, draws.choice(BAD))[0] == 400 else "wrong"
        if chance < 0.25:
            path, body = request(KINDS + number)
            with closing(client.send(path, body | {"stream": chance < 0.2, "max_tokens": 300})) as connection:
                if chance < 0.2:
                    with connection.getresponse() as response:
                        for _ in range(draws.randrange(9)):
                            response.readline()
            return "left"
        return "right" if answer(client, path, body) == alone[kind] else "wrong"

    found = Counter(wrong=0)
    with ThreadPoolExecutor(CLIENTS) as clients:
        for label, numbers in (("MB after a quarter", range(count // 4)), ("MB at the end", range(count // 4, count))):
            found.update(clients.map(one, numbers))
            found[label] = process.memory_info().rss / 1e6
    eventually(lambda: not client.metrics()["replies_running"])
    figures = client.metrics()
    return dict(found) | {"pages in use": figures["kv_pages_used"], "preemptions": figures["preemptions_total"]}


if __name__ == "__main__":
    print(soak(Client(sys.argv[1]), int(sys.argv[2]), int(*sys.argv[3:] or [2000])))
