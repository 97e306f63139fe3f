"""Values belong to whoever got them, and are the same on every run."""

import datetime as dt
import enum
import ipaddress
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID, uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import (
    BaseModel,
    Field,
    HttpUrl,
    RootModel,
    SecretStr,
    field_serializer,
    field_validator,
)
from typing_extensions import TypedDict

from stepline import Agent, App, BusinessError, DefinitionError, Task, load_app, tool
from stepline.schemas.support import exact_json, secrets
from stepline.testing import FakeTool, ScriptedModel, simulate
from tests.agents.handler.test_determinism import app_of


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: Decimal
    at: dt.datetime


class Price(BaseModel):
    cents: int = Field(serialization_alias="amount")

    @field_validator("cents", mode="before")
    @classmethod
    def _from_euros(cls, euros):
        return euros * 100


class Basket(TypedDict):
    prices: list[Price]


class Everything(BaseModel):
    url: HttpUrl = HttpUrl("https://example.com/a")
    span: dt.timedelta = dt.timedelta(days=2)
    tags: set[str] = set("fedcba")
    by_number: dict[int, Colour] = {1: Colour.RED}
    exact: Decimal = Decimal("12345678901234567890.10")
    small: float = 1e-7
    point: Point = Point(Decimal("1.50"), dt.datetime(2026, 1, 2, tzinfo=dt.UTC))
    others: tuple[UUID, ipaddress.IPv4Address, bytes] = (UUID(int=1), ipaddress.ip_address(1), b"a")
    path: PurePosixPath = PurePosixPath("/a")
    recent: deque[int] = deque([1])
    basket: Basket = {"prices": [Price(cents=2)]}
    either: Price | RootModel[list[int]] | None = RootModel[list[int]]([1])


def twice(operation, *tools, **options):
    """What the operation gives on the first run, and after a wait."""
    seen = []

    async def handle(task):
        seen.append(await operation(task))
        await task.sleep(1)

    result = simulate(app_of(handle, *tools), {}, **options)
    assert result.status == "completed", result.reason
    return seen


def test_a_step_can_return_whatever_pydantic_can_write():
    first, again = twice(lambda task: task.step("all", Everything))
    assert repr(first) == repr(again)
    assert (first["span"], first["tags"]) == ("P2D", list("abcdef"))
    assert (first["by_number"], first["basket"]) == ({"1": "red"}, {"prices": [{"amount": 200}]})
    assert repr([first["exact"], first["small"]]) == "[12345678901234567890.10, 1e-07]"


def test_a_typed_step_and_a_typed_call_give_instances_whose_validators_ran_once():
    def make() -> Everything:
        return Everything.model_construct(**dict(Everything()))

    made = tool(effect="read")(make)
    assert twice(lambda task: task.step(make)) == [Everything()] * 2
    assert twice(lambda task: task.call(made), made) == [Everything()] * 2


def test_a_typed_step_without_a_return_type_must_give_plain_data():
    assert twice(lambda task: task.step(lambda: [1])) == [[1]] * 2
    with pytest.raises(AssertionError, match="states no return type"):
        twice(lambda task: task.step(lambda: dt.date(2026, 1, 1)))


def test_a_serializer_for_json_is_used():
    class Stamp(BaseModel):
        at: dt.date

        @field_serializer("at", when_used="json")
        def _year(self, at):
            return at.year

    assert twice(lambda task: task.step("a", Stamp, at=dt.date(2026, 1, 1)))[0] == {"at": 2026}


NUMBERS = st.floats(allow_nan=False, allow_infinity=False) | st.integers()


@given(st.recursive(NUMBERS | st.none(), lambda inner: st.dictionaries(st.text(max_size=1), inner)))
def test_a_number_is_spelled_alike_before_and_after_the_journal(value):
    raw, first = exact_json.round_trip(value)
    assert repr(first) == repr(exact_json.loads(raw)) == repr(value)


@pytest.mark.parametrize("rule", ["event.limit", "results.order.limits[0]", "memory.limits[0]"])
def test_nothing_that_a_handler_changes_reaches_a_rule(rule):
    @tool(effect="read")
    def order() -> dict[str, list[int]]:
        return {"limits": [100]}

    @tool(effect="write", approval={"unless": f"arguments.amount <= {rule}"})
    def refund(amount: int) -> bool:
        return True

    async def handle(task):
        (await task.call("order"))["limits"][0] = 500
        task.event["limit"] = task.memory["limits"][0] = 500
        await task.call("refund", amount=500)

    app = app_of(handle, order, refund, memory={"initial": {"limits": [100]}})
    [request] = simulate(app, {"limit": 100}, key="k").requests
    assert request["arguments"] == {"amount": 500}
    assert request["reason"].startswith("The call is outside the rule")


def test_what_a_tool_does_to_its_arguments_is_not_journaled():
    @tool(effect="write", approval="never")
    def send(items: list[object], rate: float) -> int:
        items[0].clear()
        return 1

    async def handle(task):
        mine = [{"price": Decimal("1.10")}]
        await task.call("send", items=mine, rate=1e-5)
        return mine

    for tools in ({}, {"send": send.python}):
        result = simulate(app_of(handle, send), {}, tools=tools)
        assert b"".join(result.journal.task.entries).count(b'[{"price":1.10}]') == 2


def test_a_business_errors_data_is_the_handlers_own():
    errors = [{"name": "gone", "when": "reply.gone", "fields": {"ids": "/ids"}}]

    @tool(effect="read", contract={"errors": errors})
    def find() -> dict[str, object]:
        return {"gone": True, "ids": [1]}

    async def operation(task):
        try:
            await task.call("find")
        except BusinessError as error:
            error.data["ids"].append(2)
            return error.data

    find = find.model_copy(update={"contract": find.contract.model_copy(update={"fields": {}})})
    assert twice(operation, find) == [{"ids": [1, 2]}] * 2


class Ticket(BaseModel):
    id: int


def test_a_handlers_annotation_types_and_checks_its_event():
    async def handle(task: Task[Ticket]):
        return task.event.id

    assert simulate(app_of(handle), {"id": 7}).output == 7
    with pytest.raises(Exception, match="at /id"):
        simulate(app_of(handle), {"id": "seven"})
    with pytest.raises(ValueError, match="remove 'event_schema'"):
        app_of(handle, event_schema={"type": "object"})


def test_a_variables_name_masks_error_text_but_never_data(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_known", known := [])
    monkeypatch.setattr(secrets.remember, "__defaults__", (known,))
    monkeypatch.setenv("PARTITION_KEY", "customer_id")
    monkeypatch.setenv("SHOP_KEY", "given-token-123")
    (tmp_path / "app.yaml").write_text(
        "allowed_hosts: [shop]\n"
        "agents: {a: {topics: [t], instructions: Help., model: 'openai:m'}}\n"
        "tools: {t: {effect: read, contract: unchecked, http: 'GET http://shop/${SHOP_KEY}',"
        " query: {sort_key: '${PARTITION_KEY}'}}}"
    )
    app, model = load_app(tmp_path / "app.yaml"), ScriptedModel("customer_id")
    assert simulate(app, {"customer_id": "given-token-123"}, model=model).output == "customer_id"
    assert '{"customer_id":"[secret]"}' in model.seen[0]

    class Row(BaseModel):
        customer_id: tuple[str]

    async def handle(task):
        row = await task.step("row", Row, customer_id=["given-token-123"])
        assert row == {"customer_id": ["[secret]"]}
        await task.step("fail", FakeTool(KeyError("customer_id")))

    assert "KeyError: '[secret]'" in simulate(app_of(handle), {}).reason


def test_a_misspelt_key_gets_a_suggestion_in_python_too():
    for define in (
        lambda: Agent(topics=["t"], handler=twice, max_inflight=1),
        lambda: App(agents={"a": {"topics": ["t"], "max_inflight": 1}}),
    ):
        with pytest.raises(ValueError, match="did you mean 'max_in_flight'"):
            define()
    with pytest.raises(ValueError, match="did you mean 'approval'"):
        tool(effect="write", aproval="never")(twice)


def test_a_step_that_is_given_a_result_in_place_of_a_function_is_told_so():
    async def handle(task):
        with pytest.raises(DefinitionError, match="Do not call the function"):
            await task.step("now", dt.date.today())
        return True

    assert simulate(app_of(handle), {}).output


@pytest.mark.parametrize("name", ["charge", None])
def test_an_instance_that_is_passed_to_a_tool_is_not_validated_again(name):
    @tool(effect="write")
    def charge(price: Price, times: int) -> int:
        return price.cents * times

    async def handle(task):
        return await task.call(name or charge, price=Price(cents=2), times=3)

    assert simulate(app_of(handle, charge), {}, approve=True, crash_after=1).output == 600


@dataclass
class Taxed:
    net: int

    def __post_init__(self):
        self.net += 10


def test_a_dataclass_is_built_once():
    def taxed() -> Taxed:
        return Taxed(100)

    made = tool(effect="read")(taxed)
    assert [each.net for each in twice(lambda task: task.call(made), made)] == [110, 110]


def test_a_typed_result_never_comes_back_as_another_class():
    class Twin(Ticket):
        pass

    def find() -> Ticket | Twin:
        return Twin(id=1)

    made = tool(effect="read")(find)
    for operation in (lambda task: task.step(find), lambda task: task.call(made)):
        with pytest.raises(AssertionError, match="give each a Literal field"):
            twice(operation, made)


def test_a_made_up_default_of_an_event_or_an_answer_is_the_same_on_every_run():
    class Case(BaseModel):
        id: UUID = Field(default_factory=uuid4)

    seen = []

    async def handle(task: Task[Case]):
        seen.append([task.event.id, (await task.ask("Which?", schema=list[Case]))[0].id])
        await task.sleep(1)

    simulate(app_of(handle, model="openai:m"), {}, model=ScriptedModel([{}]))
    assert seen[0] == seen[1]


def test_an_app_that_is_made_in_python_masks_the_environments_secrets_in_errors(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "Xk29fjq81Lmz")
    with pytest.raises(AssertionError, match=r"KeyError: '\[secret\]'"):
        twice(lambda task: task.step("s", FakeTool(KeyError("Xk29fjq81Lmz"))))


def test_a_secret_is_not_sent_as_asterisks_and_a_private_field_not_at_all():
    @dataclass
    class Login:
        user: str
        _token: str = "private"

    @tool(effect="read")
    def send(what: object) -> str:
        return str(what)

    assert twice(lambda task: task.call("send", what=Login("a")), send)[0] == "{'user': 'a'}"
    with pytest.raises(AssertionError, match="asterisks"):
        twice(lambda task: task.call("send", what=SecretStr("hunter2")), send)
