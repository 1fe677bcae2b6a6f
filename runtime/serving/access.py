"""Who may use the server. A browser lets any page send requests to a local port, so those are refused."""

import hmac
import ipaddress
import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from mxtile.runtime.serving.apis.exchange import Failure


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def is_loopback(host: str) -> bool:
    return address.is_loopback if (address := _address(host)) else host == "localhost"


@dataclass(frozen=True)
class Access:
    host: str
    """Where the server listens."""
    key: str | None = None
    hosts: Collection[str] = ()
    """Further names by which clients may call it."""
    origins: Collection[str] = ()
    """The web pages that may."""

    def _is_own(self, header: str) -> bool:
        """A page can point a name of its own at this machine (DNS rebinding), but that name is then in the header."""
        try:
            name = (urlsplit(f"//{header}").hostname or "").removesuffix(".") if "@" not in header else ""
        except ValueError:
            return False
        if is_loopback(name) or name in map(str.lower, (self.host, *self.hosts)):
            return bool(name)
        return not is_loopback(self.host) and (bool(_address(name)) or name == socket.gethostname().lower())

    def stranger(self, headers: Mapping[str, str]) -> Failure | None:
        if not self._is_own(host := headers.get("host", "")):
            return Failure(403, "the Host header is not a name of this server; --allow-host adds one")
        origin, site = headers.get("origin"), headers.get("sec-fetch-site", "none")
        if origin not in self.origins and (
            origin not in (None, f"http://{host}") or site not in ("none", "same-origin")
        ):
            return Failure(403, "requests from other web pages are refused; --allow-origin lets one in")
        return None

    def unauthorized(self, headers: Mapping[str, str]) -> Failure | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if self.key is None or any(hmac.compare_digest(each.encode("latin-1"), self.key.encode()) for each in given):
            return None
        return Failure(401, "the API key is missing or wrong", code="invalid_api_key")
