"""Who is asking, and whether the request really comes from them."""

import getpass
import ipaddress
import secrets
from dataclasses import dataclass

from aiohttp import web
from yarl import URL

from stepline.producers.ingest.signatures import same
from stepline.schemas.definitions.console import Console

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class User:
    name: str
    roles: list[str]
    # None stands for every group.
    groups: list[str] | None


class Access:
    def __init__(self, terms: Console, host: str) -> None:
        self._terms = terms
        self._hosts = {*_LOOPBACK, host, *map(str.lower, terms.hosts)}
        self._users = {name: User(name, [*u.roles], u.groups) for name, u in terms.users.items()}
        self._tokens = {
            u.token.get_secret_value(): name for name, u in terms.users.items() if u.token
        }
        #: Made up if nobody else could log in.
        self.owners_token = None if terms.users else secrets.token_urlsafe(24)
        if self.owners_token:
            name = self._tokens[self.owners_token] = getpass.getuser()
            self._users[name] = User(name, ["viewer", "approver", "operator"], None)

    def check_origin(self, request: web.Request) -> None:
        """A page elsewhere can make a browser send requests here, with a proxy's login."""
        try:
            host = URL(f"//{request.headers.get('Host', '')}").host
        except ValueError:
            host = None
        if host not in self._hosts:
            raise web.HTTPMisdirectedRequest(text="This host name is not in console.hosts.")
        if request.method in ("GET", "HEAD"):
            return
        # No other site can send this type without a preflight request, and none is answered.
        if request.content_type != "application/json":
            raise web.HTTPUnsupportedMediaType(text="Send Content-Type: application/json.")
        if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
            raise web.HTTPForbidden(text="The request comes from another site.")

    def user(self, request: web.Request) -> User:
        given = request.headers.get("Authorization", "").removeprefix("Bearer ")
        for token, name in self._tokens.items():
            if same(given, token):
                return self._users[name]
        if proxy := self._terms.proxy:
            peer = ipaddress.ip_address(request.remote or "0.0.0.0")
            names = request.headers.getall(proxy.header, [])
            if len(names) == 1 and names[0] and any(peer in network for network in proxy.addresses):
                if user := self._users.get(names[0]) or self._users.get("*"):
                    return User(names[0], user.roles, user.groups)
                raise web.HTTPForbidden(text="You are not listed in console.users.")
        raise web.HTTPUnauthorized(text="Log in with a token.")
