"""Times a server's first token with and without a cached prompt, and its decoding with and without a schema.

python -m tests.runtime.serving.latency URL [REPETITIONS]
"""

import json
import secrets
import statistics
import sys
import time
from contextlib import closing

from mxtile.runtime.benchmark.servers import prompt
from tests.runtime.serving.servers import Client

WORDS, REPLY_TOKENS = 4000, 128
QUESTION = "Write a JSON array of 30 cities, each with its name, country, population and a sentence about it."
FIELDS = {"name": "string", "country": "string", "population": "integer", "about": "string"}
CITY = {"type": "object", "properties": {key: {"type": kind} for key, kind in FIELDS.items()}, "required": [*FIELDS]}
SCHEMA = {"type": "array", "items": CITY, "minItems": 30}


def chat(client, text, **settings):
    """The seconds until the first text, the tokens a second after it, and the usage."""
    body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": REPLY_TOKENS}
    body |= {"stream": True, "stream_options": {"include_usage": True}} | settings
    started = time.perf_counter()
    with closing(client.send("/v1/chat/completions", body)) as connection:
        connection.sock.settimeout(None)
        response = connection.getresponse()
        events = [(time.perf_counter(), json.loads(line[6:])) for line in response if line.startswith(b"data: {")]
    first = next(at for at, event in events if any(choice["delta"].get("content") for choice in event["choices"]))
    ended, usage = events[-1][0], events[-1][1]["usage"]
    return first - started, (usage["completion_tokens"] - 1) / (ended - first), usage


def first_tokens(client):
    """Two questions about one new document."""
    document, seconds = f"Document {secrets.randbelow(10**9)}:{prompt(WORDS, 0)}\n\n", []
    for question in ("What is this text about?", "Which word is the most common?"):
        wait, _, usage = chat(client, document + question, max_tokens=4)
        seconds.append(wait)
    print(f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']} tokens were cached")
    return seconds


def decoding_rates(client):
    return [chat(client, QUESTION, **settings)[1] for settings in ({"ignore_eos": True}, {"json_schema": SCHEMA})]


def main(url, repetitions=3):
    client = Client(url)
    for label, measure in (
        ("tokens/s, free and held", decoding_rates),
        ("first token s, new and cached", first_tokens),
    ):
        pairs = [measure(client) for _ in range(int(repetitions))]
        ratios = sorted(second / first for first, second in pairs)
        medians = ", ".join(f"{statistics.median(each):.2f}" for each in zip(*pairs, strict=True))
        print(f"{label}: {medians}; ratio {statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
