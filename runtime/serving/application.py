"""The server's routes, and the checks that every request passes first."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mxtile.formats import limits
from mxtile.runtime.serving import metrics, request_limits
from mxtile.runtime.serving.access import Access
from mxtile.runtime.serving.apis.anthropic_messages import CountBody, MessageExchange, anthropic_error
from mxtile.runtime.serving.apis.bodies import Body, Json, read_body
from mxtile.runtime.serving.apis.exchange import Exchange, Failure, openai_error
from mxtile.runtime.serving.apis.openai_chat import ChatExchange
from mxtile.runtime.serving.apis.openai_completions import CompletionExchange
from mxtile.runtime.serving.apis.openai_responses import ResponseExchange
from mxtile.runtime.serving.requests import BadRequest, Prepared
from mxtile.runtime.serving.responding import Replying, json_response, server_failure
from mxtile.runtime.serving.service import Service
from mxtile.system.errors import MxtileError

BODY_SECONDS = 60.0
EXCHANGES = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": CompletionExchange,
    "/v1/responses": ResponseExchange,
    "/v1/messages": MessageExchange,
}
_BUSY = Failure(429, "too many requests are waiting; try again soon, or raise --max-queue", code="rate_limit_exceeded")

T = TypeVar("T")


class _Refused(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class _TokenizeBody(Body):
    content: str | None = None
    prompt: str | None = None
    add_special: bool = False
    parse_special: bool = True


def _refusal(scope: Scope, failure: Failure) -> Response:
    is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
    headers = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(failure.status)
    return json_response((anthropic_error if is_anthropic else openai_error)(failure), failure.status, headers)


async def _body(request: Request) -> bytes:
    limit, data = request_limits.BYTES, bytearray()
    too_large = _Refused(Failure(413, f"the limit is {limit.most} {limit.what}", code="request_too_large"))
    if int(request.headers.get("content-length", 0)) > limit.most:
        raise too_large
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for block in request.stream():
                data += block
                if len(data) > limit.most:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise _Refused(Failure(408, f"the body did not arrive within {BODY_SECONDS:.0f} seconds")) from None
    return bytes(data)


class Application:
    def __init__(self, service: Service, name: str, access: Access, queue: int = limits.DEFAULT_QUEUE) -> None:
        self._service, self._name, self._access = service, name, access
        self._most, self._in_flight = service.limits.sequences + queue, 0
        self._statuses, self._created = Counter[int](), int(time.time())
        self._preparer = ThreadPoolExecutor(1, "mxtile prompts")
        posts = {path: partial(self._generate, kind) for path, kind in EXCHANGES.items()}
        routes = [
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
            Route("/v1/messages/count_tokens", self._count, methods=["POST"]),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        handlers = dict.fromkeys((HTTPException, _Refused, MxtileError), self._explain)
        self._routed: ASGIApp = Starlette(routes=routes, exception_handlers=handlers)
        self._shared: ASGIApp = self._admit
        if access.origins:
            self._shared = CORSMiddleware(self._admit, list(access.origins), ["GET", "POST"], ["*"])

    async def _explain(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            failure = Failure(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
        elif isinstance(error, BadRequest):
            failure = Failure(400, str(error), error.parameter, error.code)
        else:
            failure = error.failure if isinstance(error, _Refused) else Failure(400, str(error))
        return _refusal(request.scope, failure)

    async def _read(self, request: Request, work: Callable[[Json], T]) -> T:
        """Parsing, templates and tokenizing take a while, so they run beside the loop."""
        data = await _body(request)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._preparer, lambda: work(read_body(data)))
        except MxtileError:
            raise
        except Exception as error:
            raise _Refused(server_failure(error)) from None

    async def _generate(self, kind: type[Exchange], request: Request) -> Response:
        prompter, scheduler = self._service.prompter, self._service.scheduler
        exchange = kind(self._name, prompter.tokenizer)

        def prepare(body: Json) -> list[Prepared]:
            exchange.read(body)
            return list(map(prompter.prepare, exchange.requests))

        prepared = await self._read(request, prepare)
        if self._service.failure:
            raise _Refused(server_failure(self._service.failure))
        if len(scheduler.running) + len(scheduler.waiting) >= self._most:
            raise _Refused(_BUSY)
        return Replying(self._service, exchange, prepared, partial(_refusal, request.scope))

    async def _count(self, request: Request) -> Response:
        count = await self._read(
            request, lambda body: self._service.prompter.count(CountBody.of(body).message_request())
        )
        return json_response({"input_tokens": count})

    async def _tokenize(self, request: Request) -> Response:
        def tokenize(body: Json) -> list[int]:
            given = _TokenizeBody.of(body)
            if (text := given.prompt if given.content is None else given.content) is None:
                raise BadRequest("content: Field required", "content")
            return self._service.prompter.tokenize(text, given.add_special, given.parse_special)

        tokens = await self._read(request, tokenize)
        return json_response({"tokens": tokens, "count": len(tokens)})

    async def _models(self, request: Request) -> Response:
        """The one model, with the keys of both APIs. It answers to any name, as it does in a request."""
        name, made = self._name, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created))
        model: Json = {"id": name, "object": "model", "created": self._created, "owned_by": "mxtile", "type": "model"}
        model |= {"display_name": name, "created_at": made, "lifecycle": "active"}
        model |= dict.fromkeys(("max_model_len", "max_input_tokens"), self._service.limits.context)
        listing = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
        return json_response(model if request.path_params else listing)

    async def _health(self, request: Request) -> Response:
        if self._service.failure:
            raise _Refused(Failure(503, "the model has stopped"))
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(metrics.exposition(self._service, self._statuses), media_type=metrics.CONTENT_TYPE)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope["method"] == "POST"
        failure = None if scope["path"] == "/health" else self._access.unauthorized(Headers(scope=scope))
        if failure := failure or (_BUSY if is_post and self._in_flight >= self._most else None):
            return await _refusal(scope, failure)(scope, receive, send)
        self._in_flight += is_post
        try:
            await self._routed(scope, receive, send)
        finally:
            self._in_flight -= is_post

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def counting(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                self._statuses[message["status"]] += 1
            return send(message)

        failure = self._access.stranger(Headers(scope=scope))
        await (_refusal(scope, failure) if failure else self._shared)(scope, receive, counting)

    def close(self) -> None:
        self._preparer.shutdown(wait=False, cancel_futures=True)
