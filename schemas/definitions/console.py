"""Who may use the console, and for what."""

from typing import Annotated, Literal, Self

from pydantic import Field, IPvAnyNetwork, model_validator

from .parts import Definition, HeaderName, Name, Secret

Role = Literal["viewer", "approver", "operator"]


class ConsoleUser(Definition):
    """One user of the console."""

    token: Annotated[Secret, Field(min_length=16)] | None = None
    """The token that the user logs in with, of 16 or more characters. Required unless there is a
    `proxy`.
    """
    roles: list[Role] = ["viewer"]
    """Every role sees everything, including unmasked events and results. An `approver` may also
    approve, reject and resolve. An `operator` may pause, cancel, signal, retry, redrive, dismiss,
    replay, act on contract reports, and export or erase a customer.
    """
    groups: list[Name] = []
    """The approval groups that the user belongs to. A request that names a group can be decided
    only by its members.
    """


class Proxy(Definition):
    """A reverse proxy that logs users in. It must provide TLS, and replace the header in every
    request.
    """

    header: HeaderName
    """The header in which the proxy names the user, such as `X-Forwarded-User`."""
    addresses: list[IPvAnyNetwork] = Field(min_length=1)
    """The networks that the proxy connects from. The header counts only in requests from them."""


class Console(Definition):
    """Who may use the web console, and how it shows costs."""

    users: dict[Annotated[str, Field(min_length=1)], ConsoleUser] = {}
    """The users, by name. `*` stands for anyone whom the proxy names. Without users, the console
    prints a link with a token that has every right.
    """
    proxy: Proxy | None = None
    """A reverse proxy that is trusted to name the user."""
    hosts: list[str] = []
    """The host names under which the console is reached. A request whose `Host` is neither loopback
    nor one of these is refused.
    """
    currency: str = Field(default="USD", pattern=r"^[A-Z]{3}$")
    """The three-letter code in which costs are shown. Nothing is converted and the built-in prices
    are in USD, so with another currency give every model its `prices`.
    """

    @model_validator(mode="after")
    def _tells_users_apart(self) -> Self:
        tokens = [user.token.get_secret_value() for user in self.users.values() if user.token]
        if len(set(tokens)) < len(tokens):
            raise ValueError("two users have the same token")
        if self.proxy is None and len(tokens) < len(self.users):
            raise ValueError("without a 'proxy', every user needs a 'token'")
        return self
