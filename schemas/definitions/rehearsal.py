"""How the samples of a rehearsal are saved."""

from datetime import datetime
from typing import Annotated, Literal, Self

from jsonpointer import resolve_pointer
from pydantic import Field, model_validator

from .parts import Definition, Json, Name, Pointer

Phrases = list[Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]]


class Expectation(Definition):
    status: Literal["completed", "insufficient_information", "failed", "waiting"]
    data: Json = None
    error: Name | None = None
    must_not_say: Phrases = []


class Sample(Definition):
    name: str
    reply: Json
    http_status: int = Field(default=200, ge=200, le=499)
    headers: dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]] = {}
    expect: Expectation
    derive: bool = False
    meaning: list[Pointer] | None = None
    never_zero: list[Pointer] = []

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        expect = self.expect
        if expect.status == "completed" and not {"data", "error"} & expect.model_fields_set:
            raise ValueError("say under 'expect' which 'data' or 'error' may reach the model")
        if self.derive and (expect.status != "completed" or expect.data is None or expect.error):
            raise ValueError("'derive' needs a sample that expects completed, with 'data'")
        for pointer in (*(self.meaning or ()), *self.never_zero):
            if resolve_pointer(self.reply, pointer, self) is self:
                raise ValueError(f"the reply has nothing at {pointer}")
        return self


class Rehearsal(Definition):
    agent: Name | None = None
    event: Json
    key: str | None = None
    user: str | None = None
    tenant: str | None = None
    now: datetime | None = None
    tool: Name
    arguments: dict[str, Json] = {}
    other_replies: dict[Name, Json] = {}
    must_not_say_unconfirmed: Phrases = []
    samples: list[Sample] = Field(min_length=1)
