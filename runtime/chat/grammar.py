"""Writes the grammar of a whole reply for llguidance: a thought, and then text, an answer of some shape, or calls."""

from functools import cached_property
from typing import Any

from mxtile.runtime.chat.marks import MARK
from mxtile.runtime.chat.messages import Shape, Tool
from mxtile.runtime.chat.parameters import Parameter, parameters_of
from mxtile.runtime.chat.reply_form import ReplyForm
from mxtile.runtime.chat.rules import Rules, either
from mxtile.runtime.chat.schemas import arguments_schema, for_llguidance
from mxtile.runtime.chat.syntax import CallSyntax, Keyed
from mxtile.runtime.chat.thoughts import Channels, Thought
from mxtile.runtime.chat.value_rules import ValueRules
from mxtile.system.errors import MxtileError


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


class _Writer(Rules):
    def __init__(self, form: ReplyForm) -> None:
        super().__init__(form.marks)
        self._form = form
        self._shaped = [self.nest(_shape_grammar(form.shape))] if form.shape else []

    def _argument(self, keyed: Keyed, parameter: Parameter, values: ValueRules) -> str:
        before, after = parameter.name + keyed.after_key, keyed.after_value
        if keyed.notation != "json":
            value = values.rule(parameter.own_schema)
        elif "string" in parameter.types and keyed.has_raw_strings:
            before, after = before + keyed.quotes[0], keyed.quotes[1] + after
            choices = [choice + after for choice in parameter.choices]
            return self.add(f"{self.literal(before)} {self.any_of(choices) if choices else self.text_through(after)}")
        else:
            as_json = self.nest({"json_schema": for_llguidance(parameter.schema, is_lenient=True)})
            value = either([as_json, *map(self.literal, parameter.constants)])
        return self.add(f"{self.literal(before)} {value} {self.literal(after)}")

    def _call(self, syntax: CallSyntax, tool: Tool) -> str:
        """A call after its head."""

        def ending(closing: str, following: str | None) -> str:
            """A model may write a line feed after every call, so that must not commit it to another."""
            more = [f"{self.literal(following)} call"] if following and self._form.toolbox.is_parallel else []
            return either([self.literal(closing), *([self.literal(closing + "\n")] if closing else []), *more])

        after_name = self.any_of((tool.name + each).removeprefix(syntax.head(tool.name)) for each in syntax.after_names)
        rest = self.add(ending(syntax.closing, syntax.next))
        if not (keyed := syntax.keyed):
            return self.add(f"{after_name} {self.nest({'json_schema': arguments_schema(tool)})} {rest}")
        starts, values = [ending(keyed.bare_closing, keyed.bare_next)], ValueRules(self, keyed, tool.parameters)
        by_name = {parameter.name: parameter for parameter in parameters_of(tool)}
        for parameter in map(by_name.__getitem__, reversed(keyed.in_order(by_name))):
            argument = self._argument(keyed, parameter, values)
            starts = [f"{after_name} {argument} {rest}", *([] if parameter.is_required else starts)]
            rest = self.add(f"({self.literal(keyed.between)} {argument}){'?' * (not parameter.is_required)} {rest}")
        return self.add(either(starts))

    @cached_property
    def _after_heads(self) -> dict[str, str]:
        """The rule for the rest of each tool's call, by its head."""
        syntax = self._form.syntax
        return {syntax.head(tool.name): self._call(syntax, tool) for tool in self._form.toolbox.callable if syntax}

    def _answer(self) -> list[str]:
        form, syntax = self._form, self._form.syntax
        if not syntax:
            return self._shaped
        if form.triggers:
            rest = self.literal(syntax.opening.removeprefix(syntax.trigger))
            return ["TEXT", f"{either(map(self.text_through, form.triggers))} {rest} call"]
        calls = [f"{self.literal(syntax.opening)} call"]
        if form.toolbox.is_required:
            return calls
        if any(map(MARK.search, form.call_starts)):
            return [*calls, *(self._shaped or ["TEXT"])]
        # The lexer never goes back, so a call's start is one lexeme, which ends just where other text is ruled out.
        starts = {f"START{at}": f"/\\s*/ {self.literal(start)}" for at, start in enumerate(form.call_starts)}
        self.bodies |= starts | {"OTHER": f"TEXT & ~({either(starts)} TEXT)"}
        calls = [f"{start} {rest}" for start, rest in zip(starts, self._after_heads.values(), strict=True)]
        return [*calls, *(self._shaped or ["OTHER"])]

    def _in_channels(self, thought: Thought, channels: Channels) -> str:
        """One thought and one remark at most, or a model that is kept from answering might never stop."""
        form, through = self._form, self.text_through(thought.closing)
        first = [f"({self.literal(thought.opening)} {through})?"] if form.thinking == "allowed" else []
        last = [f"{self.any_of(form.syntax.openings)} call"] if form.syntax else []
        if not form.toolbox.is_required:
            last.append(f"{self.any_of(channels.answers)} {either(self._shaped or ['TEXT'])}")
        if not (form.toolbox.is_required or form.shape):
            first.append(f"({self.literal(channels.remark)} {through})?")
            last.append(f"{self.literal(channels.remark)} TEXT")
        return " ".join([*first, either(last)])

    def _after_thought(self, thought: Thought, answer: str) -> str:
        form, opening = self._form, self.any_of([thought.opening, thought.lead + thought.opening])
        if form.thinking == "closed":
            return f"SPACE? {answer}"
        if form.thinking == "off":
            return (
                f"({opening} SPACE? {self.literal(thought.closing)} SPACE?)? {answer}" if thought.is_loose else answer
            )
        rests = [f"{self.text_through(thought.closing)} SPACE? {answer}"]
        if form.syntax and (tag := form.call_in_thought):
            rests.append(f"{self.text_through(tag)} {self.literal(form.syntax.opening.removeprefix(tag))} call")
        return either(rests) if form.thinking == "open" else f"{opening} {either(rests)} | {answer}"

    def start(self) -> str:
        if self._form.syntax:
            self.bodies["call"] = either(f"{self.literal(head)} {rest}" for head, rest in self._after_heads.items())
        if (thought := self._form.thought) and thought.channels:
            return self._in_channels(thought, thought.channels)
        answer = self.add(either(self._answer()))
        return self._after_thought(thought, answer) if thought else answer


def reply_grammar(form: ReplyForm) -> str | None:
    """None if the reply is free."""
    return (writer := _Writer(form)).grammar(writer.start()) if form.shape or form.syntax else None
