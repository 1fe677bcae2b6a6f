"""Writes the grammar of a whole reply for llguidance: a thought, and then text, an answer of some shape, or calls."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from mxtile.runtime.chat.messages import NO_TOOLS, Shape, Tool, Toolbox
from mxtile.runtime.chat.parameters import Parameter, parameters_of
from mxtile.runtime.chat.schemas import arguments_schema, for_llguidance, loosened
from mxtile.runtime.chat.syntax import ID_LENGTH, ID_MARK, MARK, CallSyntax, Keyed, Marks, Thought
from mxtile.system.errors import MxtileError

_TERMINALS = {"TEXT": "/(?s:.*)/", "SPACE": r"/\s{1,4}/"}


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may consist of."""

    marks: Marks
    thought: Thought | None = None
    is_thinking: bool = False
    """Whether the prompt has already opened the thought."""
    shape: Shape | None = None
    syntax: CallSyntax | None = None
    """None if it may call no tool."""
    toolbox: Toolbox = NO_TOOLS

    @property
    def triggers(self) -> list[str]:
        """The tags that start calls after some text. There are none where no text may come before them."""
        if not (self.syntax and self.syntax.trigger) or self.shape or self.toolbox.is_required:
            return []
        return [self.syntax.trigger, *self.syntax.other_triggers]

    def with_looser_tools(self) -> "ReplyForm":
        tools = [replace(tool, parameters=loosened(tool.parameters)) for tool in self.toolbox.tools]
        return replace(self, toolbox=replace(self.toolbox, tools=tools))

    @property
    def used_marks(self) -> set[str]:
        """The marks of the control tokens that the parser has to see."""
        return set(MARK.findall("".join(self.thought or ()) + (self.syntax.fixed_text if self.syntax else "")))

    @property
    def call_starts(self) -> list[str]:
        """How a reply that is nothing but calls begins."""
        syntax = self.syntax
        return [syntax.opening + syntax.head(tool.name) for tool in self.toolbox.callable] if syntax else []


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _shape_grammar(shape: Shape) -> dict[str, Any]:
    from llguidance import gbnf_to_lark, regex_to_lark

    if shape.kind == "json":
        return {"json_schema": for_llguidance(shape.source)}
    if shape.kind == "regex":
        return {"lark_grammar": f"start: /{regex_to_lark(shape.source, '')}/"}
    try:
        return {"lark_grammar": gbnf_to_lark.any_to_lark(shape.source)}
    except Exception as error:  # Its parser raises nothing more particular.
        raise MxtileError(f"the grammar is neither GBNF nor Lark: {str(error)[:200]}") from error


class _Writer:
    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self.rules: dict[str, str] = dict(_TERMINALS)
        self.nested: list[dict[str, Any]] = []

    def _rule(self, body: str, options: str = "") -> str:
        self.rules[(name := f"rule{len(self.rules)}") + options] = body
        return name

    def _nest(self, grammar: dict[str, Any]) -> str:
        self.nested.append({"name": (name := f"nested{len(self.nested)}"), **grammar})
        return f"@{name}"

    def _literal(self, text: str) -> str:
        def term(part: str) -> str:
            if MARK.fullmatch(part):
                return f"<[{self._form.marks.id_of(part)}]>"
            return f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/" if ID_MARK in part else json.dumps(part, ensure_ascii=False)

        return " ".join(map(term, filter(None, re.split(f"({ID_MARK}+|[\ud801-\udfff])", text)))) or '""'

    def _text_through(self, ending: str) -> str:
        """Any text, up to and including the first `ending`. No text matches a control token."""
        if not (first := MARK.split(ending)[0]):
            return f"TEXT {self._literal(ending)}"
        return f"{self._rule(f'TEXT {self._literal(first)}', '[lazy]')} {self._literal(ending[len(first) :])}"

    def _argument(self, keyed: Keyed, parameter: Parameter) -> str:
        before, after = parameter.name + keyed.after_key, keyed.after_value
        if not ("string" in parameter.types and keyed.has_raw_strings):
            value = self._nest({"json_schema": for_llguidance(parameter.schema, is_lenient=True)})
            return self._rule(f"{self._literal(before)} {value} {self._literal(after)}")
        before, after = before + keyed.quotes[0], keyed.quotes[1] + after
        choices = [self._literal(choice + after) for choice in parameter.choices]
        return self._rule(f"{self._literal(before)} {_either(choices) if choices else self._text_through(after)}")

    def _call(self, syntax: CallSyntax, tool: Tool, more: str | None) -> str:
        """A call after its head. `more` is the rule of any call, if another may follow."""

        def ending(closing: str, following: str | None) -> str:
            return _either(
                [self._literal(closing), *([f"{self._literal(following)} {more}"] if more and following else [])]
            )

        after_name = self._literal((tool.name + syntax.after_name).removeprefix(syntax.head(tool.name)))
        rest = self._rule(ending(syntax.closing, syntax.next))
        if not (keyed := syntax.keyed):
            return self._rule(f"{after_name} {self._nest({'json_schema': arguments_schema(tool)})} {rest}")
        starts = [ending(keyed.bare_closing, keyed.bare_next)]
        for parameter in reversed(parameters_of(tool)):
            argument = self._argument(keyed, parameter)
            starts = [f"{after_name} {argument} {rest}", *([] if parameter.is_required else starts)]
            rest = self._rule(f"({self._literal(keyed.between)} {argument}){'?' * (not parameter.is_required)} {rest}")
        return self._rule(_either(starts))

    def _answer(self) -> list[str]:
        form, syntax = self._form, self._form.syntax
        answers = [self._nest(_shape_grammar(form.shape))] if form.shape else []
        if not syntax:
            return answers
        more = "call" if form.toolbox.is_parallel else None
        rests = {syntax.head(tool.name): self._call(syntax, tool, more) for tool in form.toolbox.callable}
        self.rules["call"] = _either(f"{self._literal(head)} {rest}" for head, rest in rests.items())
        if form.triggers:
            rest = self._literal(syntax.opening.removeprefix(syntax.trigger))
            return ["TEXT", f"{_either(map(self._text_through, form.triggers))} {rest} call"]
        calls = [f"{self._literal(syntax.opening)} call"]
        if form.toolbox.is_required:
            return calls
        if any(map(MARK.search, form.call_starts)):
            return [*calls, *(answers or ["TEXT"])]
        # The lexer never goes back, so a call's start is one lexeme, which ends just where other text is ruled out.
        starts = {f"START{at}": f"/\\s*/ {self._literal(start)}" for at, start in enumerate(form.call_starts)}
        self.rules |= starts | {"OTHER": f"TEXT & ~({_either(starts)} TEXT)"}
        calls = [f"{start} {rest}" for start, rest in zip(starts, rests.values(), strict=True)]
        return [*calls, *(answers or ["OTHER"])]

    def start(self) -> str:
        form, answer = self._form, _either(self._answer())
        if not form.thought:
            return answer
        rest = f"{self._text_through(form.thought.closing)} SPACE?"
        return f"{rest} {answer}" if form.is_thinking else f"({self._literal(form.thought.opening)} {rest})? {answer}"


def reply_grammar(form: ReplyForm) -> str | None:
    """None if the reply is free."""
    if not (form.shape or form.syntax):
        return None
    start = (writer := _Writer(form)).start()
    lark = "".join(f"{name}: {body}\n" for name, body in ({"start": start} | writer.rules).items())
    return json.dumps({"grammars": [{"lark_grammar": lark}, *writer.nested]})
