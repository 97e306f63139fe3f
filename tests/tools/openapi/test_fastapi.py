"""Tools from the document of a real FastAPI app, which then judges their requests."""

import asyncio
import json
import socket
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

import pytest
import uvicorn
from fastapi import Cookie, FastAPI, Form, Header, Query, UploadFile
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from stepline import App, File
from stepline.testing import simulate_async
from tests.support.apps import app
from tests.support.waiting import until

api = FastAPI(generate_unique_id_function=lambda route: route.name)


class Priority(StrEnum):
    LOW = "low"
    HIGH = "high"


class Card(BaseModel):
    kind: Literal["card"]
    last_four: str = Field(alias="lastFour")


class Bank(BaseModel):
    kind: Literal["bank"]
    iban: str


class Ticket(BaseModel):
    subject: str
    priority: Priority = Priority.LOW
    due: datetime | None = None
    paid_by: Annotated[Card | Bank, Field(discriminator="kind")] | None = Field(
        None, alias="paid-by"
    )
    related: list["Ticket"] = []
    counts: dict[str, int | float] = {}


@api.post("/tickets", status_code=201)
def create(ticket: Ticket, idempotency_key: Annotated[str, Header(min_length=32)]) -> Ticket:
    return ticket


@api.get("/tickets/{priority}")
def search(
    priority: Priority,
    tags: Annotated[list[str] | None, Query(alias="tag[]")] = None,
    x_desk: Annotated[int | None, Header()] = None,
    session: Annotated[str | None, Cookie()] = None,
) -> list[str | int | None]:
    return [priority, *(tags or ()), x_desk, session]


@api.get("/method")
def method() -> Card | Bank:
    return Bank(kind="bank", iban="NO93")


@api.post("/notes", status_code=202)
def note(text: Annotated[str, Form()], labels: Annotated[list[int], Form()]):
    return {"text": text, "labels": labels}


class Stored(BaseModel):
    title: str
    files: list[tuple[str, str, int]]


@api.post("/files")
def upload(
    title: Annotated[str, Form()], scans: list[UploadFile], cover: UploadFile | None = None
) -> Stored:
    given = [*scans, *filter(None, [cover])]
    return Stored(title=title, files=[(f.filename, f.content_type, f.size) for f in given])


@api.delete("/tickets/{number}", status_code=204)
def remove(number: int) -> None: ...


@api.get("/export", response_class=PlainTextResponse)
def export() -> str:
    return "a;b"


@pytest.fixture
async def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(api, log_config=None, lifespan="off", ws="none"))
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        await serving


async def test_every_operation(url, tmp_path):
    plain = {"subject": "b", "priority": "low", "due": None, "paid-by": None}
    plain |= {"related": [], "counts": {}}
    ticket = {"subject": "a", "priority": "high", "due": "2026-12-01T09:30:00", "related": [plain]}
    ticket |= {"paid-by": {"kind": "card", "lastFour": "4242"}, "counts": {"a": 1.5}}
    scan = File(data=b"%PDF-\xff\0", name="bill.pdf")
    query = {"priority": "high", "tag[]": ["a b", "c"], "x-desk": 4, "session": "s"}
    stored = [["bill.pdf", "application/pdf", 7], ["cover", "application/octet-stream", 3]]
    cases = [
        ("create", {"body": ticket}, ticket),
        ("create", {"body": {"subject": "b"}}, plain),
        ("search", query, {"value": ["high", "a b", "c", 4, "s"]}),
        ("search", {"priority": "low", "tag[]": None}, {"value": ["low", None, None]}),
        ("method", {}, {"kind": "bank", "iban": "NO93"}),
        (
            "note",
            {"body": {"text": "å&=", "labels": [1, 2]}},
            {"value": {"text": "å&=", "labels": [1, 2]}},
        ),
        (
            "upload",
            {"body": {"title": "t", "scans": [scan], "cover": "abc"}},
            {"title": "t", "files": stored},
        ),
        ("remove", {"number": 7}, {}),
        ("export", {}, {"value": "a;b"}),
    ]

    async def handle(task):
        return [await task.call(name, **arguments) for name, arguments, _ in cases]

    (tmp_path / "api.json").write_text(json.dumps(api.openapi()))
    source = {"file": tmp_path / "api.json", "server": url, "strict": True}
    source |= {"reads": ["GET *"], "writes": ["POST *", "DELETE *"]}
    definition = app(handler=handle) | {
        "imports": {"desk": source | {"each_write": {"approval": "never"}}}
    }
    definition["agents"]["a"]["tools"] = ["desk"]
    result = await simulate_async(App.model_validate(definition), {})
    assert (result.reason, result.output) == (None, [expected for *_, expected in cases])
