"""How the samples of a rehearsal are saved."""

from datetime import datetime
from typing import Annotated, Literal, Self

from jsonpointer import resolve_pointer
from pydantic import Field, model_validator

from .parts import Definition, Json, Name, Pointer

Phrases = list[Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]]


class Expectation(Definition):
    """What must come of one sample."""

    status: Literal["completed", "insufficient_information", "failed", "waiting"]
    """The status that the task must end with."""
    data: Json = None
    """The data that must reach the model. The status `completed` needs this or `error`."""
    error: Name | None = None
    """The name of the business error that must reach the model."""
    must_not_say: Phrases = []
    """Phrases that no output or write may contain."""


class Sample(Definition):
    """One saved reply of the tool."""

    name: str
    """What the report calls this sample."""
    reply: Json
    """The raw reply. For a list of records, save its last or only page."""
    http_status: int = Field(default=200, ge=200, le=499)
    """The reply's HTTP status."""
    headers: dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]] = {}
    """The reply's headers."""
    expect: Expectation
    """What must come of this reply."""
    derive: bool = False
    """Also tries replies that are derived from this good one: with missing, null, zero, mistyped,
    wrong and added fields, and with a business error.
    """
    meaning: list[Pointer] | None = None
    """The fields that derived replies give a wrong object, unit, place or time. By default they are
    guessed from names and arguments.
    """
    never_zero: list[Pointer] = []
    """The numbers that derived replies do not set to 0, because 0 is no valid value for them."""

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
    """A file of saved replies for one tool, which `stepline rehearse` passes through the real
    gateway and agent.
    """

    agent: Name | None = None
    """The agent to run, if the app has several."""
    event: Json
    """The event of each task."""
    key: str | None = None
    """The event's key."""
    user: str | None = None
    """The user for whom each task acts."""
    tenant: str | None = None
    """The tenant for which each task acts."""
    now: datetime | None = None
    """The time at which each task runs."""
    tool: Name
    """The tool whose replies these are. Stepline makes the first call of it for the model."""
    arguments: dict[str, Json] = {}
    """The arguments of that call."""
    other_replies: dict[Name, Json] = {}
    """The reply of each other tool, by name. Reads that are not listed are refused, and writes only
    seem to succeed.
    """
    must_not_say_unconfirmed: Phrases = []
    """Phrases that no output or write may contain when the reply gave no data."""
    samples: list[Sample] = Field(min_length=1)
    """The saved replies. There must be at least one."""
