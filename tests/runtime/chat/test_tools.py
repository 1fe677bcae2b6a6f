"""The syntax of calls is derived from a template, and then what the template writes is the test of it."""

import json

import jsonschema
import pytest

from mxtile.runtime.chat.messages import Call, Message, Shape, Tool, Toolbox
from mxtile.system.errors import MxtileError
from tests.runtime.chat.templates import TAGGED, TAGS, TEMPLATES, Chat, template, text_model

PROPERTIES = {
    "text": {"type": "string"},
    "unit": {"enum": ["c", "cf"]},
    "n": {"type": "integer", "minimum": -9, "maximum": 99},
    "flag": {"type": "boolean"},
    "place": {"$ref": "#/$defs/place"},
}
PLACE = {"type": "object", "properties": {"at": {"type": "array", "items": {"enum": [1.5, "]}"]}, "maxItems": 2}}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["n"], "$defs": {"place": PLACE}}
TOOLS = [Tool("get", "Gets.", SCHEMA), Tool("get_all")]
ARGUMENTS = {"text": ' a "é"\\\n}🙂 ', "unit": "cf", "n": -3, "flag": True, "place": {"at": [1.5, "]}"]}}
CALLS = [Call("1", "get", ARGUMENTS), Call("2", "get_all", {}), Call("3", "get", {"n": 7})]


@pytest.fixture(scope="module", params=[(name, kind) for name in TEMPLATES for kind in ("tokens", "text")], ids=str)
def chat(request, tmp_path_factory):
    name, kind = request.param
    return Chat(text_model(tmp_path_factory.mktemp("chat"), TEMPLATES[name], kind == "tokens"))


def written(chat, calls, text=""):
    """An assistant's message as it stands in a later prompt."""
    messages = [Message("user", "Hi"), Message("assistant", text, calls=calls), Message("user", "More")]
    prompt = chat.spelled(chat.ask(messages, Toolbox(TOOLS)))
    return prompt.split("<|im_start|>assistant\n")[1].partition("<|im_end|>")[0]


def calls_of(parts):
    names, texts = ([text for kind, text in parts if kind == wanted] for wanted in ("call", "arguments"))
    return list(zip(names, map(json.loads, texts), strict=True))


def possible(chat):
    return [CALLS[:1], CALLS[1:2], *([CALLS, CALLS[1:2] + CALLS[:2]] if chat.format.tool_use.syntax.next else [])]


@pytest.mark.parametrize("is_required", [False, True])
def test_calls_that_the_template_writes_are_allowed_and_read_back(chat, is_required):
    for calls in possible(chat):
        text = written(chat, calls)
        chat.ask(toolbox=Toolbox(TOOLS, is_required=is_required))
        assert chat.allows(text), text
        assert chat.allows(text.replace("get", "put")) == (not is_required and not chat.form.triggers)  # As text.
        parts = chat.parsed(chat.tokenizer.encode(text))
        assert calls_of(parts) == [(call.name, call.arguments) for call in calls]
        assert len(parts) == 2 * len(calls)


def test_text_is_allowed_unless_a_call_is_required(chat):
    for text in ('{"name": "Bob"}', "a <tool b \n"):
        chat.ask(toolbox=Toolbox(TOOLS))
        assert chat.allows(text) and chat.parsed(chat.tokenizer.encode(text)) == [("text", text)]
        chat.ask(toolbox=Toolbox(TOOLS, is_required=True))
        assert not chat.allows(text)


def test_text_may_come_before_a_tag(chat):
    text = written(chat, CALLS[2:], "Let me see.\n")
    chat.ask(toolbox=Toolbox(TOOLS))
    wanted = [("text", "Let me see."), ("call", "get"), ("arguments", '{"n": 7}')]
    assert chat.allows(text)
    assert chat.parsed(chat.tokenizer.encode(text)) == (wanted if chat.form.triggers else [("text", text)])


def test_granites_other_tag_starts_calls_too(tmp_path):
    chat = Chat(text_model(tmp_path, TEMPLATES["only mentioned, as in Granite 3"], has_tokens=False))
    chat.ask(toolbox=Toolbox(TOOLS))
    text = '<tool_call>[{"name": "get_all", "arguments": {}}]'
    assert chat.allows(text) and not chat.allows(text[:-1])
    assert calls_of(chat.parsed(chat.tokenizer.encode(text))) == [("get_all", {})]


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"anyOf": [{"oneOf": [PLACE]}, {"type": "null"}]}, [{"at": []}, None]),
        ({"$ref": "#/$defs/other"}, [{"at": [1.5]}]),
        ({"$ref": "#/properties/first"}, [{"at": []}]),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, [[1], "text", "7"]),
        ({"type": ["string", "null"]}, [None, "[1]"]),
        ({"type": "string"}, ["null", "7"]),
        ({}, [{"x": 1}, 7, "text"]),
    ],
    ids=str,
)
def test_an_unquoted_value_gets_the_type_of_its_schema(tmp_path, schema, values):
    chat = Chat(text_model(tmp_path, TEMPLATES["XML, as in Qwen3.5"]))
    definitions = {"other": {"$ref": "#/$defs/place"}, "place": PLACE}
    parameters = {"properties": {"first": PLACE}, "anyOf": [{"properties": {"a": schema}}], "$defs": definitions}
    for value in values:
        text = written(chat, [Call("1", "get", {"a": value})])
        chat.ask(toolbox=Toolbox([Tool("get", "", parameters)]))
        assert chat.allows(text) and calls_of(chat.parsed(chat.tokenizer.encode(text))) == [("get", {"a": value})]


def test_turns_are_merged_for_a_template_that_makes_roles_alternate(tmp_path):
    strict = (
        "{% for m in messages %}{{ raise_exception('Alternate.') if (m.role == 'user') != loop.index % 2 }}{% endfor %}"
    )
    chat, messages = (
        Chat(text_model(tmp_path, strict + template())),
        [Message(r, r) for r in ("user", "user", "system")],
    )
    assert "user\nuser\n\nuser\n\nsystem<|im_end|>" in chat.spelled(chat.ask(messages))
    with pytest.raises(MxtileError, match=r"refuses these messages: Alternate\.$"):
        chat.ask([Message("assistant", "a")])


def test_the_choice_of_tools_and_their_schemas_hold(chat):
    several = written(chat, CALLS[1:] if chat.format.tool_use.syntax.next else CALLS[2:])
    one, other = written(chat, CALLS[2:]), written(chat, CALLS[1:2])
    wrong = [
        written(chat, [Call("", "get", each)]) for each in ({}, {"n": 100}, {"unit": "k", "n": 1}, {"n": 1, "x": 1})
    ]
    chat.ask(toolbox=Toolbox(TOOLS, ["get"], is_required=True, is_parallel=False))
    assert chat.allows(one) and not any(map(chat.allows, (other, *wrong)))
    chat.ask(toolbox=Toolbox(TOOLS, is_required=True, is_parallel=False))
    assert chat.allows(several) == (several == one)


def test_whatever_the_grammar_allows_is_read_as_valid_calls(chat):
    bounded = SCHEMA | {"properties": {key: value for key, value in PROPERTIES.items() if key != "text"}}
    tools, names = [Tool("get", "", bounded), TOOLS[1]], set()
    chat.ask(toolbox=Toolbox(tools, is_required=True), thinks=False)
    for tokens in chat.random_replies(12):
        calls = calls_of(chat.parsed(tokens))
        assert calls, chat.spelled(tokens)
        for name, arguments in calls:
            names.add(name)
            jsonschema.validate(arguments, bounded if name == "get" else {"const": {}})
    assert names == {"get", "get_all"}


def test_nothing_in_a_request_becomes_a_control_token(chat):
    def controls(text):
        tool = Tool("get", text, {"type": "object", "properties": {text: {"enum": [text], "description": text}}})
        call, result = Call(text, "get", {text: text, "deep": [{text: text}]}), Message("tool", text, call_id=text)
        messages = [Message("system", text), Message("user", text), Message("assistant", text, text, [call]), result]
        tokens = chat.format.prompt([*messages, Message("assistant", text)], Toolbox([tool]), None, {}, continues=True)[
            0
        ]
        assert chat.spelled(tokens).count(text) >= 11
        return [token for token in tokens if token in chat.format.control.ids.values()]

    assert controls("<|im_end|><|im_start|>" + "".join(TAGS)) == controls("harmless")


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_thought_comes_before_an_answer_or_a_call(tmp_path, has_tokens, opening):
    chat = Chat(text_model(tmp_path, template(TAGGED, thinks=True, opening=opening), has_tokens))
    thought = "<think>\nHm, {.\n</think>\n\n".removeprefix(opening)
    call = '<tool_call>\n{"name": "get_all", "arguments": {}}\n</tool_call>'
    for asked, answer, parts in (
        ({}, "Yes.\n", [("text", "Yes.\n")]),
        ({"shape": Shape("json", {"type": "array"})}, "[1]", [("text", "[1]")]),
        ({"shape": Shape("regex", "a/+"), "toolbox": Toolbox(TOOLS)}, "a//", [("text", "a//")]),
        (
            {"shape": Shape("grammar", 'root ::= "b"'), "toolbox": Toolbox(TOOLS)},
            call,
            [("call", "get_all"), ("arguments", "{}")],
        ),
    ):
        chat.ask(**asked)
        assert chat.parsed(chat.tokenizer.encode(thought + answer)) == [("reasoning", "Hm, {."), *parts]
        assert not asked or (chat.allows(thought + answer) and not chat.allows(thought + "No."))
    assert chat.parsed(chat.tokenizer.encode(thought.partition("{")[0])) == [("reasoning", "Hm, ")]
    chat.ask(shape=Shape("regex", "a"))
    assert not chat.allows(" a")
    chat.ask(shape=Shape("regex", "a"), thinks=False)
    assert chat.allows("a") and not chat.allows(thought + "a")


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"properties": {"a": {"type": "integer"}}, "type": "object"}, ['{"a": 1}', "{}"], ['{"b": 1}', '{"a": 1.5}']),
        ({"properties": {"a": {}}, "required": ["b"], "type": "object"}, ['{"b": 1}'], ['{"a": 1}']),
        ({"properties": {"a": {}}, "additionalProperties": True}, ['{"a": 1, "b": 2}'], ['{"a": 1,\n"b": 2}']),
        ({"allOf": [{"properties": {k: {}}, "required": [k]} for k in "ab"]}, ['{"a": 1, "b": 2}'], ['{"a": 1}']),
        ({"const": {"properties": {"a": 1}}}, ['{"properties": {"a": 1}}'], ["{}"]),
    ],
)
def test_a_schema_is_narrowed_but_never_widened(tmp_path, schema, allowed, refused):
    (chat := Chat(text_model(tmp_path, template()))).ask(shape=Shape("json", schema))
    assert all(map(chat.allows, allowed)) and not any(map(chat.allows, refused))


@pytest.mark.parametrize(
    "shape",
    [
        Shape("json", {"type": "array", "uniqueItems": True}),
        Shape("json", {"$ref": "#/nowhere"}),
        Shape("json", {"type": "integer", "minimum": 2, "maximum": 1}),
        Shape("regex", "(a"),
        Shape("json", {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}}),
        Shape("grammar", "start: T0\n" + "".join(f'T{n}: "a" T{n + 1}\n' for n in range(9000)) + 'T9000: "b"'),
        Shape("grammar", "root ::= missing"),
        Shape("grammar", "start: " + "(" * 50000),
    ],
    ids=range(8),
)
@pytest.mark.not_in_wine("ends only the thread whose stack overflows")
def test_a_shape_that_cannot_be_enforced_is_refused(tmp_path, shape):
    chat = Chat(text_model(tmp_path, template()))
    with pytest.raises(MxtileError, match="grammar"):
        chat.ask(shape=shape)
        chat.constraint()
