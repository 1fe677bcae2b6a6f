"""What an API gives the server for one HTTP request: the replies to start, and how to write them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.runtime.serving.apis.bodies import Json
from mxtile.runtime.serving.completion import Completion, Delta
from mxtile.runtime.serving.requests import Request


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    parameter: str | None = None
    code: str | None = None


def openai_error(failure: Failure) -> Json:
    kind = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}.get(failure.status)
    kind = kind or ("server_error" if failure.status >= 500 else "invalid_request_error")
    return {"error": {"message": failure.message, "type": kind, "param": failure.parameter, "code": failure.code}}


@dataclass
class Exchange:
    """A stream is `opening`, then `progress` whenever a reply has news, then `closing`. Otherwise there is `whole`."""

    names_events: ClassVar[bool] = False
    """Whether each event is sent under its `type`. If not, the stream ends with [DONE]."""

    model: str
    tokenizer: Tokenizer
    requests: Sequence[Request] = field(init=False)
    choices: int = field(default=1, init=False)
    """The replies to each request."""
    streams: bool = field(default=False, init=False)
    completions: list[Completion] = field(default_factory=list, init=False)
    created: int = field(default_factory=lambda: int(time.time()), init=False)

    def read(self, body: Json) -> None:
        raise NotImplementedError

    def whole(self) -> Json:
        raise NotImplementedError

    def opening(self) -> Iterator[Json]:
        return iter(())

    def progress(self, index: int, deltas: Sequence[Delta]) -> Iterator[Json]:
        raise NotImplementedError

    def closing(self) -> Iterator[Json]:
        return iter(())

    def interrupted(self, failure: Failure) -> Json:
        """The event that ends a stream in an error."""
        return openai_error(failure)

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer.token_bytes(token) or self.tokenizer.special_text(token).encode()
