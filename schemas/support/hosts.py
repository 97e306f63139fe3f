"""The list of hosts that tools may reach. Anything that it does not name is denied."""

from collections.abc import Iterable

import httpx

_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "smtp": 587, "smtps": 465}


def origin(url: str | httpx.URL) -> tuple[str, str, int]:
    # The parser that sends the request also reads the host, so the two cannot disagree.
    parsed = httpx.URL(url)
    return parsed.scheme, parsed.host, parsed.port or _DEFAULT_PORTS.get(parsed.scheme, 0)


def host_and_port(url: str) -> str:
    return httpx.URL(url).netloc.decode()


def check_url(text: str, schemes: tuple[str, ...] = ("http", "https")) -> str:
    try:
        url = httpx.URL(text)
        if url.scheme in schemes and url.host and url.port != 0 and (url.port or 0) < 2**16:
            return text
    except httpx.InvalidURL:
        pass
    raise ValueError(f"expected a URL that starts with {':// or '.join(schemes)}://")


class AllowedHosts:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = {entry.lower() for entry in entries}

    def __contains__(self, url: str | httpx.URL) -> bool:
        _, host, port = origin(url)
        spellings = (host, f"[{host}]") if ":" in host else (host,)
        return any(name in self._entries or f"{name}:{port}" in self._entries for name in spellings)
