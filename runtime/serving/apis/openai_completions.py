"""OpenAI's /v1/completions, which continues a prompt as it is."""

from collections.abc import Iterator, Sequence

from mxtile.formats.tokenizer.encoding import Detokenizer
from mxtile.runtime.serving import request_limits
from mxtile.runtime.serving.apis.bodies import Json, JsonFormat, Settings, TopLogprobs
from mxtile.runtime.serving.apis.exchange import Exchange
from mxtile.runtime.serving.apis.openai_chat import Streamable, finish_reason, usage
from mxtile.runtime.serving.completion import Delta, new_id
from mxtile.runtime.serving.requests import BadRequest

DEFAULT_TOKENS = 16
"""OpenAI's default for max_tokens in this API."""


class _CompletionBody(Settings, Streamable):
    prompt: str | list[int] | list[str] | list[list[int]]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    response_format: JsonFormat | None = None
    best_of: int | None = None
    suffix: str = ""


class CompletionExchange(Exchange):
    def read(self, body: Json) -> None:
        self._body = given = _CompletionBody.of(body)
        for name, is_unsupported in (("suffix", given.suffix), ("best_of", given.best_of not in (None, 1, given.n))):
            if is_unsupported:
                raise BadRequest(f"{name} is not supported", name)
        is_one = isinstance(given.prompt, str) or not given.prompt or isinstance(given.prompt[0], int)
        prompts: Sequence[object] = [given.prompt] if is_one else given.prompt
        if (count := len(prompts) * given.n) > request_limits.CHOICES.most:
            raise BadRequest(
                f"the request asks for {count} replies, and the limit is {request_limits.CHOICES.most}", "prompt"
            )
        shape = given.response_format.shape() if given.response_format else None
        own = {"max_tokens": DEFAULT_TOKENS if given.max_tokens is None else None, "top_logprobs": given.logprobs}
        scores = given.echo and given.logprobs is not None
        self.requests = [given.request(shape, prompt=each, scores_prompt=scores, **own) for each in prompts]
        self.choices, self.streams, self._id = given.n, given.stream, new_id("cmpl-")
        self._sent: dict[int, tuple[int, int]] = {}
        """For each choice that has begun, its logprobs that have been written, and the length of their text."""

    def _name(self, token: int) -> str:
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _logprobs(self, index: int) -> Json | None:
        completion, is_first = self.completions[index], index not in self._sent
        count, offset = self._sent.get(index, (0, 0))
        fresh = completion.logprobs[count:]
        rows: list[tuple[int, float | None, list[tuple[int, float]] | None]] = list(fresh)
        if is_first and completion.decoding.scores_prompt:
            rows[:0] = [(completion.reply.prompt_tokens[0], None, None), *completion.reply.prompt_logprobs]
        elif is_first and self._body.logprobs is not None:
            offset = len(self._prompt_text(index))
        found: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        detokenizer = Detokenizer(self.tokenizer)
        for token, own, top in rows:
            alternatives = None if top is None else {self._name(each): value for each, value in (*top, (token, own))}
            for column, value in zip(found.values(), (self._name(token), own, alternatives, offset), strict=True):
                column.append(value)
            offset += len(detokenizer.add([token]))
        self._sent[index] = count + len(fresh), offset
        return None if self._body.logprobs is None else found

    def _prompt_text(self, index: int) -> str:
        prompt = self.completions[index].prepared.request.prompt
        return prompt if isinstance(prompt, str) else Detokenizer(self.tokenizer, starts_text=True).add(prompt)

    def _choice(self, index: int, text: str) -> Json:
        completion, echoed = self.completions[index], self._body.echo and index not in self._sent
        finish = finish_reason(completion) if completion.is_done else None
        text = self._prompt_text(index) + text if echoed else text
        return {"index": index, "text": text, "logprobs": self._logprobs(index), "finish_reason": finish}

    def _response(self, choices: list[Json]) -> Json:
        return {"id": self._id, "object": "text_completion", "created": self.created, "model": self.model} | {
            "choices": choices
        }

    def whole(self) -> Json:
        choices = [self._choice(index, each.joined("text")) for index, each in enumerate(self.completions)]
        return self._response(choices) | {"usage": usage(self.completions, self.choices)}

    def progress(self, index: int, deltas: Sequence[Delta]) -> Iterator[Json]:
        yield self._response([self._choice(index, "".join(delta.text for delta in deltas))])

    def closing(self) -> Iterator[Json]:
        if self._body.stream_options.include_usage:
            yield self._response([]) | {"usage": usage(self.completions, self.choices)}
