"""A Python tool means what pydantic means."""

from functools import partial
from typing import Annotated, Literal
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, model_validator

from stepline import CallContext, DefinitionError, StepFailed, tool
from stepline.testing import simulate
from tests.agents.handler.test_determinism import app_of


def called(function, /, **arguments):
    """The result, or the cause of the failure."""
    made = tool(effect="read")(function)

    async def handle(task):
        try:
            return await task.call(made.name, **arguments)
        except StepFailed as failure:
            return failure.cause

    return simulate(app_of(handle, made), {}).output


def refund(
    amount: int = Field(gt=0, le=100),
    to: Annotated[str, Field(alias="payee", min_length=1)] = "shop",
    tags: list[str] = Field(default_factory=list, max_length=1),  # noqa: B008
) -> list[str]:
    return [str(amount), to, *tags]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"amount": 5}, ["5", "shop"]),
        ({"amount": 5, "payee": "Ann", "tags": ["a"]}, ["5", "Ann", "a"]),
        ({"amount": 5, "to": "Ann"}, ["5", "Ann"]),
        ({}, "invalid_arguments"),
        ({"amount": 5000}, "invalid_arguments"),
        ({"amount": 5, "payee": ""}, "invalid_arguments"),
        ({"amount": 5, "tags": ["a", "b"]}, "invalid_arguments"),
    ],
)
def test_fields_give_defaults_limits_and_aliases(arguments, expected):
    assert called(refund, **arguments) == expected


def test_the_model_sees_aliases_and_limits():
    schema = tool(effect="read")(refund).signature("refund").parameters
    assert (list(schema["properties"]), schema["required"]) == (
        ["amount", "payee", "tags"],
        ["amount"],
    )
    assert schema["properties"]["amount"]["maximum"] == 100


class Detail(BaseModel):
    notes: dict[str, int] = {}
    level: int = 0


class Paid(BaseModel):
    state: Literal["paid"] = "paid"
    cents: int = Field(serialization_alias="amount")
    fee: int = 0
    id: UUID = Field(default_factory=uuid4)
    detail: Detail = Detail()
    warnings: list[str] = []

    @model_validator(mode="after")
    def _in_cents(self):
        self.cents *= 100
        return self


class WithSecret(Paid):
    password: str = ""


def changed():
    paid = Paid(cents=1)
    paid.detail.notes["a"] = 1
    return paid


PAID = {"state": "paid", "amount": 100}


@pytest.mark.parametrize(
    ("returns", "make", "expected"),
    [
        (Paid, lambda: Paid(cents=1), PAID),
        (Paid, lambda: WithSecret(cents=1, password="x"), PAID),
        (Paid, changed, PAID | {"detail": {"notes": {"a": 1}}}),
        (list[Paid | None], lambda: [Paid(cents=1), None], [PAID, None]),
        (dict[int, Paid], lambda: {1: Paid(cents=1)}, {"1": PAID}),
        (Paid, lambda: {"cents": 1}, {"amount": 100}),
        (Paid, lambda: Paid.model_construct(), "unconfirmed"),
        (Paid, lambda: Paid.model_construct(cents="many"), "unconfirmed"),
        (Paid, lambda: Detail(level=1), "unconfirmed"),
        (set[int], lambda: {2, 1}, [1, 2]),
    ],
)
def test_a_result_has_what_was_given_or_changed_and_no_other_default(returns, make, expected):
    seen = []

    def work():
        return make()

    work.__annotations__["return"] = returns
    made = tool(effect="read")(work)

    async def handle(task):
        try:
            seen.append(await task.call("work"))
        except StepFailed as failure:
            seen.append(failure.cause)

    simulate(app_of(handle, made), {})
    assert seen == [expected]


def search(database: str, text: str, *, key: str = "", context: CallContext | None = None) -> str:
    """Search."""
    return f"{database} {text} {key} {context.tool}"


class Searcher:
    """Search."""

    async def __call__(self, text: str) -> str:
        return text


def test_a_partial_and_a_callable_object_are_tools():
    fixed = partial(search, "main", key="k")
    assert (called(fixed, text="a"), called(Searcher(), text="a")) == ("main a k search", "a")
    assert called(fixed, text="a", key="other") == "invalid_arguments"
    assert {tool(effect="read")(each).description for each in (fixed, Searcher())} == {"Search."}


def test_a_decorated_function_can_still_be_called():
    assert tool(effect="read")(refund)(5, "Ann", []) == ["5", "Ann"]


def generator(text: str) -> str:
    yield text


def variadic(*texts: str) -> str: ...
def untyped(text) -> str: ...
def unknowable(lock: Searcher) -> str: ...
def no_result(text: str): ...
def clash(a: int = Field(alias="b"), b: int = 0) -> str: ...


@pytest.mark.parametrize(
    "function", [generator, variadic, untyped, unknowable, no_result, clash, Paid]
)
def test_a_signature_that_cannot_work_is_refused_when_the_app_is_made(function):
    async def handle(task): ...

    with pytest.raises(DefinitionError, match=f"'{function.__name__}' cannot be used"):
        app_of(handle, tool(effect="read")(function))
