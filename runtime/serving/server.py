"""Listens, and runs the application under uvicorn until it is drained."""

import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import uvicorn

from mxtile.runtime.serving.access import Access, is_loopback
from mxtile.runtime.serving.application import Application
from mxtile.system.errors import MxtileError
from mxtile.system.sockets import keep_port_to_itself

DRAIN_SECONDS = 600
IDLE_SECONDS = 75
"""How long an idle connection is kept. Clients drop theirs sooner, so that none sends into one that is closing."""


def bind(access: Access, port: int) -> socket.socket:
    """Takes the port, so that a mistake shows before the model is loaded. Connections are refused until it serves."""
    host = access.host
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if access.key is None and not is_loopback(str(address[0])):
            raise MxtileError(f"other machines could reach --host {host}, so it needs --api-key")
        listener = socket.socket(family, kind, protocol)
        try:
            keep_port_to_itself(listener)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MxtileError(f"cannot listen on {host}, port {port}: {cause}. Choose another --host or --port") from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, application: Application, listener: socket.socket) -> None:
        config = uvicorn.Config(
            application,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",  # Its tracebacks and its access log could quote a request.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        super().__init__(config)
        self._application, self._listener = application, listener

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The program handles its own."""
        yield

    def drain(self) -> None:
        """Stops listening, and lets `serve_until_drained` return once every request is answered. Any thread may."""
        self.should_exit = True

    def serve_until_drained(self, on_ready: Callable[[], None] = lambda: None) -> None:
        with closing(self._application):
            self._listener.listen(self.config.backlog)
            on_ready()
            self.run([self._listener])
