"""`mxtile run` with --messages, --json-schema and --batch."""

import json

import jsonschema
import pytest

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Köln", "Oslo"]}}, "required": ["city"]}
SAME = ("text", "tokens", "prompt_tokens", "finish_reason", "seed")


@pytest.fixture
def saved(tmp_path):
    def save(content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.json").write_bytes(
            text.encode(encoding, "surrogateescape")
        )
        return path

    return save


def same(record):
    return [record[key] for key in SAME]


def test_messages_give_the_reply_of_the_same_prompt(mxtile, tiny_gguf, saved):
    run = "run", tiny_gguf, "-n", 20, "--seed", 3, "--special"
    wanted = mxtile(*run, "--system", "Sé", "-p", "hello<|im_end|>", "--json").json()
    system, user = {"role": "system", "content": "Sé"}, {"role": "user", "content": "hello<|im_end|>"}
    for flags in (
        ["--messages", saved([system, user], "utf-16")],
        ["--messages", saved({"messages": [user]}), "--system", "Sé"],
        ["--messages", saved([system]), "-p", "hello<|im_end|>"],
    ):
        found = mxtile(*run, *flags, "--json").json()
        assert same(found) == same(wanted) and found.keys() == wanted.keys()
    assert mxtile(*run, *flags).out == wanted["text"] + "\n"


def test_a_reply_keeps_to_its_schema_or_the_command_fails(mxtile, tiny_gguf, saved):
    run = "run", tiny_gguf, "-p", "hello", "--json-schema", saved(SCHEMA, "utf-8-sig")
    for flags in ([], ["--raw"], ["--spec", "ngram"]):
        jsonschema.validate(json.loads(mxtile(*run, *flags).out), SCHEMA)
    status, out, err = mxtile(*run, "-n", 3)
    assert status == 1 and out.startswith('{"c') and "cut off" in err


def test_a_call_is_printed_as_json(mxtile, tiny_gguf, saved):
    tools = [{"type": "function", "function": {"name": "go", "parameters": SCHEMA}}]
    asked = {"prompt": "hello", "tools": tools, "tool_choice": tools[0]}
    run = "run", tiny_gguf, "--messages", saved(asked), "-c", 1000, "--temp", 0
    (call,) = mxtile(*run, "--json").json()["tool_calls"]
    assert json.loads(mxtile(*run).out) == {"name": "go", "arguments": json.loads(call["function"]["arguments"])}


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_a_batch_has_a_line_for_each_line(mxtile, tiny_gguf, saved, encoding, ending):
    good = [{"id": seed, "prompt": "hé\u2028" * (9 - seed), "seed": seed, "max_tokens": 40 - seed} for seed in range(9)]
    good.append({"messages": [{"role": "user", "content": "a"}], "json_schema": SCHEMA, "max_tokens": 99})
    bad = {"{": "not valid JSON", "": "empty", '{"id": "x"}': "needs a prompt", '{"prompt": "a", "tmp": 0}': "tmp"}
    bad |= {json.dumps({"prompt": "a" * 300}): "too long"} | (
        {'{"prompt": "\udcff"}': "UTF-8"} if encoding == "utf-8" else {}
    )
    lines = [json.dumps(each, ensure_ascii=False) for each in good]
    lines[2:2] = bad
    status, out, err = mxtile(
        "run", tiny_gguf, "--batch", saved(ending.join(lines) + ending, encoding), "--parallel", 3, "--top-k", 5
    )
    records = list(map(json.loads, out.splitlines()))
    errors, records[2 : 2 + len(bad)] = records[2 : 2 + len(bad)], []
    assert status == 1 and f"{len(bad)} of {len(lines)} lines" in err and errors[2]["id"] == "x"
    assert all(words in error["error"] for words, error in zip(bad.values(), errors, strict=True))
    assert [record["id"] for record in records] == [*range(9), None]
    jsonschema.validate(json.loads(records[-1]["text"]), SCHEMA)
    for line, record in list(zip(good, records, strict=True))[:9:4]:
        flags = "-p", line["prompt"], "--seed", line["seed"], "-n", line["max_tokens"], "--top-k", 5, "--json"
        assert same(record) == same(mxtile("run", tiny_gguf, *flags).json())


def test_a_lines_settings_replace_the_commands(mxtile, tiny_gguf, saved):
    lines = '{"prompt": "a"}\n{"prompt": "a", "n_predict": 2.0, "regex": "b+", "temp": 0}\n \n\n'
    status, out, _ = mxtile("run", tiny_gguf, "--batch", saved(lines), "--json-schema", saved({"const": 7}), "-n", 5)
    first, second = (json.loads(line)["text"] for line in out.splitlines())
    assert (status, first, second[0]) == (0, "7", "b") and len(second) <= 2


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--batch", "[]", "-p", "a"], 2, "--batch takes no"),
        (["--messages", "[]", "--raw"], 2, "needs the chat template"),
        (["--messages", "[{]"], 1, ".json is not valid JSON"),
        (["--messages", '[{"role": "boss"}]'], 1, ".json: messages.0.role"),
        (["--json-schema", '{"type": "nothing"}', "-p", "a"], 1, "schema"),
    ],
)
def test_bad_input(mxtile, tiny_gguf, saved, flags, status, words):
    found = mxtile("run", tiny_gguf, flags[0], saved(flags[1]), *flags[2:])
    assert (found.status, found.out) == (status, "") and words in found.err
