"""Chat templates with each kind of tool call that the supported families use, and a reply's way through one."""

from dataclasses import replace

import numpy as np

from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.runtime.chat.chat_format import ChatFormat
from mxtile.runtime.chat.grammar import reply_grammar
from mxtile.runtime.chat.messages import NO_TOOLS, Message
from mxtile.runtime.chat.parser import ReplyParser
from mxtile.runtime.generation.constraints import Grammars
from mxtile.runtime.generation.reply_text import ReplyText
from tests.tokenizer_families import SMOLLM2

TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<|q|>")


def template(calls="", lists=True, thinks=False, opening=""):
    thought = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}" * thinks
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}" * lists
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + thought
        + "{{ m.content }}"
        + "{% if m.tool_calls %}{% set calls = m.tool_calls %}" + calls + "{% endif %}"
        + "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )  # fmt: skip


def each_call(body, between=""):
    joint = "{{ '' if loop.first else " + repr(between) + " }}"
    return "{% for c in calls %}" + joint + "{% set f = c.function %}" + body + "{% endfor %}"


def each_argument(body, between=""):
    return (
        "{% for k, v in f.arguments.items() %}{{ '' if loop.first else " + repr(between) + " }}" + body + "{% endfor %}"
    )


TAGGED = each_call('<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>', "\n")
_PARAMETER = "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>{{ '\\n' }}"
_QUOTED = "{{ k }}:{{ '<|q|>' + v + '<|q|>' if v is string else v | tojson }}"
_ONLY_ONE = "{{ raise_exception('one call') if calls[1:] }}"
TEMPLATES = {
    "tagged JSON, as in Qwen3": template(TAGGED, thinks=True),
    "bare JSON, as in Llama 3": template(
        _ONLY_ONE + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    ),
    "a list with ids, as in Mistral Nemo": template(
        "[TOOL_CALLS]["
        + each_call(
            "{{ raise_exception('id') if c.id | length != 9 }}"
            '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ c.id }}"}',
            ", ",
        )
        + "]"
    ),
    "tokens between, as in Ministral": template(each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
    "arguments as text": template(each_call("<call>{{ f.name + ' ' + f.arguments }}</call>"), lists=False),
    "XML, as in Qwen3.5": template(
        each_call(
            "<tool_call>\n<function={{ f.name }}>\n" + each_argument(_PARAMETER) + "</function>\n</tool_call>", "\n"
        ),
        thinks=True,
    ),
    "Python": template(
        "<calls>"
        + each_call("{{ f.name }}(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")", "\n")
        + "</calls>"
    ),
    "quoted by tokens": template(
        each_call("<tool_call>{{ f.name }}{{ '{' }}" + each_argument(_QUOTED, ",") + "}</tool_call>")
    ),
    "only mentioned, as in Granite 3": "{# <|tool_call|> #}" + template(),
    "unknown to it, as in SmolLM2": template(lists=False),
}


def text_model(folder, source, has_tokens=True):
    added = {tag: {"special": tag.startswith(("[", "<|"))} for tag in TAGS if has_tokens or tag.startswith("<|")}
    return replace(SMOLLM2, last=added, template=source).write(folder)


class Chat:
    def __init__(self, model):
        self.tokenizer = Tokenizer(model)
        self.format, self.rows = ChatFormat(model, self.tokenizer), len(model.metadata["tokenizer.ggml.tokens"])
        self.grammars = Grammars(self.tokenizer, self.format.control, self.rows)

    def spelled(self, tokens):
        return b"".join(
            self.tokenizer.token_bytes(t) or self.tokenizer.special_text(t).encode() for t in tokens
        ).decode()

    def ask(self, messages=None, toolbox=NO_TOOLS, shape=None, **options):
        tokens, end, self.form = self.format.prompt(messages or [Message("user", "Hi")], toolbox, shape, {}, **options)
        self.ends, self.grammar = sorted({*self.tokenizer.stop_ids, *end.ids}), reply_grammar(self.form)
        return tokens

    def constraint(self):
        return self.grammars.compile(self.grammar, self.ends)

    def allows(self, text):
        """Whether the grammar lets a model write all of `text`, and then end."""
        constraint = self.constraint()
        for token in self.tokenizer.encode(text):
            if not constraint._matcher.try_consume_tokens([token]):
                return False
        return bool(np.isfinite(constraint.allowed(np.zeros(self.rows, np.float32))[self.ends[0]]))

    def random_replies(self, count):
        draws = np.random.default_rng(0)
        for _ in range(count):
            constraint, tokens = self.constraint(), []
            while (token := int(constraint.allowed(draws.random(self.rows, np.float32)).argmax())) not in self.ends:
                tokens.append(token)
                assert len(tokens) < 5000, self.spelled(tokens[:200])
                if constraint.advance(token):
                    break
            yield tokens

    def _parts(self, pieces):
        parser, parts = ReplyParser(self.form), []
        for kind, piece in [event for each in pieces for event in parser.add(each)] + parser.add("", True):
            if parts and parts[-1][0] == kind != "call":
                piece = parts.pop()[1] + piece
            parts.append((kind, piece))
        return parts

    def parsed(self, tokens):
        """The reply's parts as pairs of a kind and a text, which are the same by tokens, by letters and at once."""
        text = ReplyText(self.tokenizer, marks=self.form.used_marks)
        whole = "".join(pieces := [*map(text.add, tokens), text.end(None)])
        parts = self._parts(pieces)
        assert parts == self._parts(whole) == self._parts([whole])
        return parts
