"""How the samples of a rehearsal are saved."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from stepline.schemas import exact_json
from stepline.schemas.definition_parts import Definition, Name, Pointer

Json = Annotated[Any, AfterValidator(lambda value: exact_json.round_trip(value)[1])]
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
