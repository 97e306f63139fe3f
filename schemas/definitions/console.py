"""Who may use the console, and for what."""

from typing import Annotated, Literal, Self

from pydantic import Field, IPvAnyNetwork, model_validator

from .parts import Definition, HeaderName, Name, Secret

Role = Literal["viewer", "approver", "operator"]


class ConsoleUser(Definition):
    token: Annotated[Secret, Field(min_length=16)] | None = None
    roles: list[Role] = ["viewer"]
    groups: list[Name] = []


class Proxy(Definition):
    header: HeaderName
    addresses: list[IPvAnyNetwork] = Field(min_length=1)


class Console(Definition):
    users: dict[Annotated[str, Field(min_length=1)], ConsoleUser] = {}
    proxy: Proxy | None = None
    hosts: list[str] = []
    currency: str = Field(default="USD", pattern=r"^[A-Z]{3}$")

    @model_validator(mode="after")
    def _tells_users_apart(self) -> Self:
        tokens = [user.token.get_secret_value() for user in self.users.values() if user.token]
        if len(set(tokens)) < len(tokens):
            raise ValueError("two users have the same token")
        if self.proxy is None and len(tokens) < len(self.users):
            raise ValueError("without a 'proxy', every user needs a 'token'")
        return self
