"""Replies as real models write them, on their way through the grammar and the parser, and back into a prompt."""

import json
from dataclasses import replace

import jsonschema
import pytest

from mxtile.formats.tokenizer import keys
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.runtime.chat.messages import Call, Message, Shape, Tool, Toolbox
from mxtile.system.errors import MxtileError
from tests.runtime.chat.families import ARGUMENTS, FAMILIES, STOP, TOOLS
from tests.runtime.chat.templates import Chat, template, text_model

THOUGHT = ("reasoning", "Hm.")
CALLS = [Call("x", "get", ARGUMENTS), Call("y", "now", {})]
HISTORY = [
    Message("system", "Be brief."),
    Message("user", "Hi"),
    Message("assistant", "Looking.", "Pondered.", CALLS),
    Message("tool", "First.", call_id="x"),
    Message("tool", "Second.", call_id="y"),
]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Every other family's tags are added tokens that are not special."""
    folder = tmp_path_factory.mktemp
    return {name: Chat(each.write(folder("chat"), at % 2 == 0)) for at, (name, each) in enumerate(FAMILIES.items())}


@pytest.fixture(params=FAMILIES)
def case(request, chats):
    return FAMILIES[request.param], chats[request.param]


def read(chat, reply):
    """The parts of a reply that the grammar allows, and that ends at its last token and no sooner."""
    *tokens, last = chat.tokenizer.encode(reply)
    assert last in chat.ends and not set(tokens) & set(chat.ends)
    assert not chat.grammar or chat.allows(chat.spelled(tokens))
    return [(kind, json.loads(text) if kind == "arguments" else text) for kind, text in chat.parsed(tokens)]


def as_parts(calls):
    return [part for call in calls for part in (("call", call.name), ("arguments", call.arguments))]


def test_calls_follow_a_thought(case):
    family, chat = case
    wanted = [THOUGHT] * bool(family.thought) + as_parts(CALLS[: 1 + family.is_parallel])
    for toolbox in (Toolbox(TOOLS), Toolbox(TOOLS, is_required=True)):
        chat.ask(toolbox=toolbox, thinks=True)
        assert read(chat, family.thought + family.calls) == wanted
    assert not chat.allows(chat.spelled(chat.tokenizer.encode(family.thought + family.answer)[:-1]))
    chat.ask(toolbox=Toolbox(TOOLS, ["now"], is_required=True), thinks=True)
    assert not chat.allows(chat.spelled(chat.tokenizer.encode(family.thought + family.calls)[:-1]))


def test_an_answer_follows_a_thought(case):
    family, chat = case
    for asked in ({}, {"toolbox": Toolbox(TOOLS)}, {"shape": Shape("json", {"type": "object"})}):
        chat.ask(thinks=True, **asked)
        assert read(chat, family.thought + family.answer) == [THOUGHT] * bool(family.thought) + [("text", "{}")]
    assert not chat.allows(chat.spelled(chat.tokenizer.encode(family.thought + family.answer.replace("{}", "[]"))[:-1]))


def test_calls_without_a_thought(case):
    family, chat = case
    chat.ask(toolbox=Toolbox(TOOLS, is_required=True), thinks=False)
    assert read(chat, family.calls) == as_parts(CALLS[: 1 + family.is_parallel])


def test_the_next_prompt_holds_the_calls_and_their_results(case):
    prompt = case[1].spelled(case[1].ask(HISTORY, Toolbox(TOOLS), thinks=True))
    after_question = prompt.rpartition("Hi")[2]
    assert "Be brief." in prompt and "Gets." in prompt
    assert after_question.index("1.5") < after_question.index("First.") < after_question.index("Second.")
    assert after_question.index("now") < after_question.index("Second.") and "Looking." not in prompt.split("First.")[1]


def test_only_the_template_writes_control_tokens(case):
    family, chat = case

    def controls(text):
        tool = Tool("get", text, {"type": "object", "properties": {text: {"type": "string"}, **STOP["properties"]}})
        call, result = Call(text, "get", {"to": text, text: [{"at": 1}]}), Message("tool", text, call_id=text)
        messages = [Message("system", text), Message("user", text), Message("assistant", text, text, [call]), result]
        return [token for token in chat.ask(messages, Toolbox([tool])) if token in chat.format.control.ids.values()]

    assert sorted(controls("".join(family.tokens.split()))) == sorted(controls("harmless"))
    tokens = chat.ask(HISTORY, Toolbox(TOOLS))
    assert tokens == chat.tokenizer.encode_prompt(chat.spelled(tokens))


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("gpt-oss", "Pondered.\n\nLooking.<|end|><|start|>assistant to=functions.get<|channel|>"),
        ("gpt-oss", "First.<|end|><|start|>assistant to=functions.now<|channel|>"),
        ("Gemma 4", "<|channel>thought\nPondered.\n\nLooking.\n<channel|><|tool_call>call:get{flag:true,"),
        ("Kimi K2", "<|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}"),
        ("Kimi K2, changing a list", "<|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}"),
        ("LFM2", FAMILIES["LFM2"].calls + "<|im_start|>tool\nFirst."),
        ("Ministral 3", "[THINK]Pondered.[/THINK]Looking.[TOOL_CALLS]get"),
    ],
)
def test_an_earlier_turn_is_written_as_the_model_knows_it(chats, name, written):
    prompt = chats[name].spelled(chats[name].ask(HISTORY, Toolbox(TOOLS)))
    assert written in prompt and "To call tools" not in prompt


def test_phi_4_mini_finds_its_tools_between_its_tags(chats):
    prompt = chats["Phi-4-mini"].spelled(chats["Phi-4-mini"].ask(HISTORY, Toolbox(TOOLS)))
    listed = json.dumps([tool.declaration for tool in TOOLS])
    assert f"<|tool|>{listed}<|/tool|><|end|><|user|>" in prompt and prompt.count(listed) == 1


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.now<|channel|>commentary json",
        " to=functions.now<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.now",
        "<|channel|>analysis to=functions.now code",
    ],
)
def test_harmonys_spellings_of_a_call_after_a_remark(chats, header):
    (chat := chats["gpt-oss"]).ask(toolbox=Toolbox(TOOLS))
    remark = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    reply = FAMILIES["gpt-oss"].thought + remark + header + "<|message|>{}<|call|>"
    assert read(chat, reply) == [THOUGHT, ("text", "Wait."), *as_parts(CALLS[1:])]


@pytest.mark.parametrize(
    ("name", "reply", "parts"),
    [
        ("gpt-oss", "<|channel|>final <|constrain|>yaml<|message|> a\n", [("text", " a\n")]),
        ("gpt-oss", "<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm.", [THOUGHT]),
        ("gpt-oss", " to=python<|channel|>analysis<|message|>Hm.", [THOUGHT]),
        ("gpt-oss", "<|channel|>commentary<|message|>A<|end|><|channel|>final<|message|>B", [("text", "A\n\nB")]),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fin", [THOUGHT]),
        ("gpt-oss", "No header.", [("text", "No header.")]),
        ("Gemma 4", "A<|channel>thought\n<channel|>", [("text", "A")]),
        ("Gemma 4", "<|channel>thought\nHm.<channel|>A<channel|>", [THOUGHT, ("text", "A")]),
    ],
)
def test_a_free_reply_shows_no_header(chats, name, reply, parts):
    (chat := chats[name]).ask()
    assert chat.parsed(chat.tokenizer.encode(reply)) == parts


def test_gemma_may_leave_a_thought_open_or_empty(chats):
    chat, call = chats["Gemma 4"], "<|tool_call>call:now{}<tool_call|><|tool_response>"
    chat.ask(toolbox=Toolbox(TOOLS), thinks=True)
    assert read(chat, "<|channel>thought\nHm." + call) == [THOUGHT, *as_parts(CALLS[1:])]
    chat.ask(HISTORY, Toolbox(TOOLS), thinks=False)
    assert read(chat, "<|channel>thought\n<channel|>" + call) == as_parts(CALLS[1:])
    assert not chat.allows("<|channel>thought\nHm.<channel|>A")


def test_a_single_call_closes_deepseeks_list(chats):
    (chat := chats["DeepSeek R1"]).ask(toolbox=Toolbox(TOOLS), thinks=False)
    reply = "<|calls|><|call|>function<|sep|>now\n```json\n{}\n```<|/call|><|/calls|><|eos|>"
    assert read(chat, reply) == as_parts(CALLS[1:])


def test_the_wish_to_think_reaches_the_template(chats):
    harmony, gemma = chats["gpt-oss"], chats["Gemma 4"]
    for effort, written in ((None, "medium"), ("high", "high"), ("minimal", "low")):
        assert f"Reasoning: {written}" in harmony.spelled(harmony.ask(effort=effort))
    with pytest.raises(MxtileError, match="should be one of none, minimal, low"):
        harmony.ask(effort="utmost")
    assert harmony.spelled(harmony.ask(thinks=False)).endswith("<|start|>assistant<|channel|>final<|message|>")
    assert read(harmony, "A<|return|>") == [("text", "A")]
    begun = harmony.ask([Message("user", "Hi"), Message("assistant", "So")], Toolbox(TOOLS), continues=True)
    assert harmony.spelled(begun).endswith("final<|message|>So") and not harmony.grammar
    assert ["<|think|>" in gemma.spelled(gemma.ask(thinks=each)) for each in (None, True)] == [False, True]


@pytest.mark.parametrize(
    ("name", "ends", "others"),
    [("gpt-oss", "<|return|><|call|>", "<|end|>"), ("Gemma 4", "<eos><turn|><|tool_response>", "<channel|>")],
)
def test_the_ends_of_a_file_from_llama_cpps_converter(tmp_path, name, ends, others):
    model, gone = FAMILIES[name].write(tmp_path), (keys.HUGGING_FACE, *keys.END_IDS, keys.STOP_IDS, keys.EOS_IDS)
    tokenizer = Tokenizer(replace(model, metadata={k: v for k, v in model.metadata.items() if k not in gone}))
    assert tokenizer.stop_ids >= set(tokenizer.encode(ends)) and tokenizer.stop_ids.isdisjoint(tokenizer.encode(others))


def test_channels_without_calls_refuse_tools(tmp_path):
    harmony = FAMILIES["gpt-oss"]
    chat = Chat(replace(harmony, source=harmony.source.replace("m.tool_calls or ", "")).write(tmp_path))
    with pytest.raises(MxtileError, match="cannot take tools"):
        chat.ask(toolbox=Toolbox(TOOLS))


def test_a_template_without_a_system_role_gets_its_text_from_the_user(tmp_path):
    chat = Chat(
        text_model(tmp_path, "{{ raise_exception('no') if messages[0].role == 'system' }}" + template(lists=False))
    )
    prompt = chat.spelled(chat.ask(HISTORY[:2], Toolbox(TOOLS)))
    assert prompt.startswith("<|im_start|>user\nBe brief.\n\nYou have access") and prompt.count("<|im_end|>") == 1


TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}
SCHEMAS = [
    ({"$ref": "#/$defs/tree"}, [{"kids": [{}, {"kids": []}]}], [{"kids": [{}] * 3}, {"x": 1}]),
    ({"type": "array", "items": {"type": "integer", "maximum": 3}, "minItems": 1}, [[3, -1]], [[], [4], [1.5]]),
    ({"anyOf": [{"enum": ["a", 2, False]}, {"type": "null"}]}, ["a", 2, False, None], ["b", True]),
    ({"allOf": [{"properties": {k: {"const": 1}}, "required": [k]} for k in ("a:b", "c")]}, [{"a:b": 1, "c": 1}], [{}]),
    ({"type": "object", "additionalProperties": {"type": "boolean"}}, [{"a b": True, "c": False}], [{"a": 1}]),
    ({}, ["7", "", "'\"\\\n🙂", -1e-07, [[], {"k": [None, "]"]}]], []),
]


@pytest.mark.parametrize("name", ["Gemma 4", "LFM2"])
@pytest.mark.parametrize(("schema", "allowed", "refused"), SCHEMAS, ids=range(len(SCHEMAS)))
def test_values_in_other_notations_keep_to_their_schema(chats, name, schema, allowed, refused):
    chat, parameters = chats[name], {"properties": {"a": schema}, "required": ["a"], "$defs": {"tree": TREE}}
    chat.ask(toolbox=Toolbox([Tool("get", "", parameters)], is_required=True, is_parallel=False))

    def written(value):
        return chat.format.marks.spelled(chat.form.syntax.write([Call("", "get", {"a": value})]))

    for value in allowed:
        assert read(chat, written(value) + FAMILIES[name].tokens.split()[0])[1] == ("arguments", {"a": value})
    assert not any(chat.allows(written(value)) for value in refused)
    for tokens in chat.random_replies(3 if refused and "additionalProperties" not in schema else 0):
        jsonschema.validate(json.loads(chat.parsed(tokens)[1][1]), parameters)


def test_pythons_escapes(chats):
    (chat := chats["LFM2"]).ask(toolbox=Toolbox(TOOLS))
    reply = r"""<|tool_call_start|>[get(text='\'\x41\u00e9\U0001f642\ud83d\ude42\d\user', n=1, flag=false)]"""
    wanted = {"text": "'Aé🙂🙂\\d\\user", "n": 1, "flag": False}
    assert read(chat, reply + "<|tool_call_end|><|im_end|>")[1] == ("arguments", wanted)
