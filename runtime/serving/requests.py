"""A request for a reply, whichever API it came by, and all the work on it that comes before the model runs."""

import json
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from mxtile.formats import limits
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.turn_end import TurnEnd
from mxtile.runtime.chat.chat_format import ChatFormat
from mxtile.runtime.chat.grammar import reply_grammar
from mxtile.runtime.chat.messages import NO_TOOLS, Message, Shape, Toolbox
from mxtile.runtime.chat.reply_form import ReplyForm
from mxtile.runtime.chat.reply_parts import ReplyParts
from mxtile.runtime.generation.constraints import Constraint, Grammars
from mxtile.runtime.generation.conversation import Conversation
from mxtile.runtime.generation.decoding import Decoding, Reply
from mxtile.runtime.generation.reply_text import ReplyText
from mxtile.runtime.generation.sampling import Sampler, Sampling
from mxtile.runtime.model import Model
from mxtile.runtime.serving import request_limits
from mxtile.system.errors import MxtileError


class BadRequest(MxtileError):
    def __init__(self, message: str, parameter: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.parameter, self.code = parameter, code


@dataclass(frozen=True)
class Request:
    prompt: str | Sequence[int] = ""
    """Text or tokens to continue, if there are no `messages`."""
    is_raw: bool = True
    """Whether control tokens that `prompt` spells out count as such."""
    messages: Sequence[Message] | None = None
    continues: bool = False
    """Whether the last message is the start of the reply."""
    toolbox: Toolbox = NO_TOOLS
    shape: Shape | None = None
    variables: Mapping[str, object] = field(default_factory=dict)
    thinks: bool | None = None
    """None leaves it to the chat template."""
    effort: str | None = None
    splits_thought: bool = True
    """If not, a thought stays in the text, unless there are tools or a shape."""
    sampling: Mapping[str, float] = field(default_factory=dict)
    """The fields of `Sampling` that differ from the model's own."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    ignores_eos: bool = False
    shows_special: bool = False
    top_logprobs: int | None = None
    scores_prompt: bool = False
    uses_cache: bool = True


@dataclass(frozen=True)
class Prepared:
    """A request that is known to be sound. It can start any number of replies."""

    request: Request
    tokens: list[int]
    form: ReplyForm
    turn_end: TurnEnd
    sampling: Sampling
    seed: int
    constraint: Constraint | None


def _too_long(tokens: object, context: int) -> BadRequest:
    message = f"prompt is too long: {tokens} tokens > {context} maximum context length; shorten it or raise -c"
    return BadRequest(message, code="context_length_exceeded")


def _check(request: Request) -> None:
    described = [tool.declaration for tool in request.toolbox.tools], request.shape and request.shape.source
    for limit, found in (
        (request_limits.TOOLS, len(request.toolbox.tools)),
        (request_limits.SCHEMA_BYTES, max(len(json.dumps(each)) for each in described)),
        (request_limits.STOPS, len(request.stops)),
        (request_limits.STOP_LENGTH, max(map(len, request.stops), default=0)),
    ):
        if found > limit.most:
            raise BadRequest(f"the request has {found} {limit.what}, and the limit is {limit.most}")
    names = [tool.name for tool in request.toolbox.tools]
    if len(set(names)) < len(names):
        raise BadRequest("two tools have the same name", "tools")
    if unknown := set(request.toolbox.only or ()) - set(names):
        raise BadRequest(f"tool_choice names {min(unknown)}, which is not among the tools", "tool_choice")
    if request.continues and (request.shape or request.toolbox.is_required):
        raise BadRequest("a reply that is already begun cannot be held to a format or to a call", "messages")
    if request.toolbox.is_required and not request.toolbox.callable:
        raise BadRequest("tool_choice requires a call, but there are no tools", "tool_choice")


class Prompter:
    """Prepares requests for one model. Any thread may call it, and one works at a time."""

    def __init__(self, model: Model, tokenizer: Tokenizer, context: int, sampling: Sampling | None = None) -> None:
        """`sampling` is what a request's settings change. By default it is the model's own."""
        self._sampling = sampling or Sampling.for_model(model.file)
        self.tokenizer, self.context, self.rows = tokenizer, context, model.program.logits.width
        self.chat = ChatFormat(model.file, self.tokenizer)
        self.model, self._lock = model, threading.Lock()
        self._plain = Conversation(model.file, self.tokenizer, raw=True)
        self._banned = self.tokenizer.banned_ids(self.rows)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.chat.control, self.rows)

    def _refuse_long(self, texts: Sequence[str], context: int) -> None:
        """Tokenizes no more of a huge text than it takes to see that it cannot fit."""
        try:
            self._plain.gather(texts, context)
        except MxtileError:
            raise _too_long(f"more than {context}", context) from None

    def _encode(self, text: str, is_raw: bool) -> list[int]:
        return self.tokenizer.encode(text) if is_raw else self.tokenizer.encode_segments([text], self.chat.control)

    def _prompt(self, request: Request, context: int) -> tuple[list[int], TurnEnd, ReplyForm]:
        prompt, form = request.prompt, ReplyForm(self.chat.marks, shape=request.shape)
        if request.messages is not None:
            self._refuse_long([each.content for each in request.messages], context)
            asked = request.messages, request.toolbox, request.shape, request.variables
            return self.chat.prompt(*asked, thinks=request.thinks, effort=request.effort, continues=request.continues)
        if not isinstance(prompt, str):
            if not all(0 <= token < self.model.program.vocabulary for token in prompt):
                raise BadRequest(f"a token id is outside the vocabulary of {self.model.program.vocabulary}", "prompt")
            return list(prompt), TurnEnd(), form
        self._refuse_long([prompt], context)
        return self.tokenizer.with_bos(self._encode(prompt, request.is_raw)), TurnEnd(), form

    def _constraint(self, form: ReplyForm, end_ids: set[int]) -> Constraint | None:
        try:
            return self._grammars.compile(grammar, end_ids) if (grammar := reply_grammar(form)) else None
        except MxtileError:
            if (looser := form.with_looser_tools()).toolbox.callable == form.toolbox.callable:
                raise
            return self._constraint(looser, end_ids)

    def tokenize(self, text: str, adds_bos: bool, is_raw: bool) -> list[int]:
        with self._lock:
            tokens = self._encode(text, is_raw)
            return self.tokenizer.with_bos(tokens) if adds_bos else tokens

    def count(self, request: Request) -> int:
        """The tokens of its prompt, whether or not they fit."""
        _check(request)
        with self._lock:
            return len(self._prompt(request, limits.CONTEXT.most)[0])

    def prepare(self, request: Request) -> Prepared:
        _check(request)
        if not all(0 <= token < self.rows for token in request.logit_bias):
            raise BadRequest(f"logit_bias names a token outside the vocabulary of {self.rows}", "logit_bias")
        with self._lock:
            sampling = replace(self._sampling, **request.sampling)  # type: ignore[arg-type]
            tokens, turn_end, form = self._prompt(request, self.context)
            if not tokens:
                raise BadRequest("the prompt is empty", "prompt")
            if len(tokens) > self.context:
                raise _too_long(len(tokens), self.context)
            constraint = self._constraint(form, {*self.tokenizer.stop_ids, *turn_end.ids})
        form = form if request.splits_thought or constraint else self.chat.with_thought_in_text(form)
        seed = int.from_bytes(os.urandom(4)) if request.seed is None else request.seed
        return Prepared(request, tokens, form, turn_end, sampling, seed, constraint)

    def decoding(self, prepared: Prepared, choice: int = 0) -> tuple[Decoding, ReplyParts]:
        """A reply that is ready for the scheduler. Each `choice` takes the next seed."""
        request, form = prepared.request, prepared.form
        end_ids = {*self.tokenizer.stop_ids, *prepared.turn_end.ids}
        endless = request.ignores_eos and not prepared.constraint
        banned = [*self._banned, *(index for index in end_ids if endless and 0 <= index < self.rows)]
        # A stop string that spells a control token is matched before the parser, which does not see those.
        late = [
            stop for stop in request.stops if (form.thought or form.syntax) and not self.chat.control.split(stop)[1:]
        ]
        text = ReplyText(
            self.tokenizer,
            [stop for stop in request.stops if stop not in late],
            () if endless else prepared.turn_end.texts,
            starts_text=request.messages is not None and not request.continues and not request.shape,
            shows_special=request.shows_special,
            marks=form.used_marks,
        )
        parts = ReplyParts(text, form, late)
        decoding = Decoding(
            Reply(prepared.tokens),
            Sampler(prepared.sampling, prepared.seed + choice, banned, request.logit_bias),
            parts,
            end_ids,
            request.max_tokens,
            prepared.constraint and prepared.constraint.copy(),
            request.top_logprobs,
            request.scores_prompt,
            request.uses_cache,
        )
        return decoding, parts
