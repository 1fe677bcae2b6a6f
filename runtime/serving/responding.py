"""Sends an exchange's replies as they come, and cancels them if the client leaves."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mxtile.runtime.serving.apis.bodies import Json
from mxtile.runtime.serving.apis.exchange import Exchange, Failure
from mxtile.runtime.serving.requests import Prepared
from mxtile.runtime.serving.service import Service
from mxtile.system.errors import MxtileError

KEEP_ALIVE_SECONDS = 10.0
"""A stream that has nothing to say gets a comment this often, so that no client takes a long prompt for a hang."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

log = logging.getLogger(__name__)


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")


def server_failure(error: BaseException) -> Failure:
    """Only the error's type is logged, since its message may quote the request."""
    log.warning("a request failed with %s; its client has been told why", type(error).__name__)
    return Failure(500, str(error) if isinstance(error, MxtileError) else f"unexpected {type(error).__name__}: {error}")


class Replying(Response):
    def __init__(
        self, service: Service, exchange: Exchange, prepared: Sequence[Prepared], refuse: Callable[[Failure], Response]
    ) -> None:
        self._service, self._exchange, self._prepared, self._refuse = service, exchange, prepared, refuse
        self._loop, self._news, self._has_left = asyncio.get_running_loop(), asyncio.Event(), False

    def _wake(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._news.set)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._has_left = True
        self._cancel()
        self._news.set()

    def _cancel(self) -> None:
        for completion in self._exchange.completions:
            completion.cancel()

    async def _progress(self) -> AsyncIterator[list[Json] | None]:
        """Yields the events of each round of news, or None after a long silence, until all replies are done."""
        exchange = self._exchange
        while not (self._has_left or all(each.is_done for each in exchange.completions)):
            timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._news.set)
            await self._news.wait()
            timer.cancel()
            self._news.clear()
            news = [(index, each.read()) for index, each in enumerate(exchange.completions) if each.has_news]
            if exchange.streams and not self._has_left:
                is_silent = not news and timer.when() <= self._loop.time()
                yield None if is_silent else [event for each in news for event in exchange.progress(*each)]

    def _encoded(self, events: Iterable[Json]) -> str:
        name = "event: {type}\n" * self._exchange.names_events
        return "".join(
            f"{name.format_map(event)}data: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events
        )

    async def _stream(self, send: Send) -> None:
        async def write(text: str, is_last: bool = False) -> None:
            if text or is_last:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

        exchange = self._exchange
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        await write(self._encoded(exchange.opening()))
        try:
            async for events in self._progress():
                await write(": waiting\n\n" if events is None else self._encoded(events))
            ending = "" if self._has_left else self._encoded(exchange.closing())
        except Exception as error:
            ending = self._encoded([exchange.interrupted(server_failure(error))])
        await write(ending + "data: [DONE]\n\n" * (not exchange.names_events), is_last=True)

    async def _whole(self) -> Response:
        try:
            async for _ in self._progress():
                pass
            return Response(status_code=499) if self._has_left else json_response(self._exchange.whole())
        except Exception as error:
            return self._refuse(server_failure(error))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, watcher = self._exchange, asyncio.create_task(self._watch(receive))
        try:
            for prepared in self._prepared:
                for choice in range(exchange.choices):
                    exchange.completions.append(self._service.start(prepared, self._wake, choice, exchange.streams))
            if exchange.streams:
                await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._cancel()
            exchange.completions.clear()  # Each refers back to this response.
