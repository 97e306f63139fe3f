"""Reads every record of a paged source, one step per page, or says which were lost and where."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urljoin

import httpx
from jsonpointer import JsonPointer

from stepline.schemas.definitions import Records
from stepline.schemas.definitions.records import NextPage
from stepline.schemas.errors import BrokenContract, ExpressionError, RecordsLost, Violation
from stepline.schemas.support import expressions, secrets
from stepline.state.journal.entries import Page, Result, Source
from stepline.tools.calls import Call, ReadyTool
from stepline.tools.contracts.pointers import MISSING, find_confirmed
from stepline.tools.kinds.invoker import RawReply

from . import record_lists

Request = Callable[[str, Callable[[RawReply], Page], dict[str, Any]], Awaitable[Page]]


async def read_all(call: Call, tool: ReadyTool, records: Records, request: Request) -> Result:
    run, tally = call.run, _Tally(call, records)
    place: dict[str, Any] | None = _first_place(records.next)
    while place is not None:
        # A retried task starts over, since the pages that it has are the ones that did not add up.
        path = f"{call.path}/page{run.journal.generation}.{tally.pages + 1}"
        entry = run.journal.find(path, Page)
        if entry is None:
            await run.activity.checkpoint()
            page = await request(path, lambda reply: _read_page(call, tool, records, reply), place)
            page.path = path
            entry = await run.record(page)
        try:
            place = tally.add(entry)
        except RecordsLost as error:
            await tool.drift.note_violation(run, call.event, error)
            raise
    return tally.result()


def _first_place(turn: NextPage | None) -> dict[str, Any]:
    if turn is None or turn.style not in ("page", "offset"):
        return {}
    return {"page": {turn.parameter: turn.first if turn.style == "page" else 0}}


def _read_page(call: Call, tool: ReadyTool, records: Records, reply: RawReply) -> Page:
    variables = call.variables()
    edition, body = tool.contract.open(reply, variables, is_page=True)
    items, ids = record_lists.read(records, body)
    page = Page(records=[], ids=ids, total=record_lists.total(records, body))
    if records.total_header:
        stated = reply.headers.get(records.total_header.lower(), "")
        if not (stated.isascii() and stated.isdecimal() and len(stated) < 19):
            raise BrokenContract(Violation(f"header {records.total_header}", "a count", "none"))
        page.total = int(stated)
    for position, (record_id, item) in enumerate(zip(ids, items, strict=True)):
        try:
            at = f"{records.items}/*"
            page.records.append(edition.apply(item, variables, at, f"{records.items}/{position}"))
            for name in records.key_fields:
                find_confirmed(page.records[-1], JsonPointer.from_parts([name]).path, at)
        except BrokenContract as error:
            details = {"hop": "contract", "at_source": len(ids), "ids": [record_id]}
            raise RecordsLost(*error.violations, **details) from None
    if call.agent.capture:
        page.reply = call.screen.keeping_ids(body, set(ids))
    page.next = _next_in(records.next, reply, body)
    return page


def _next_in(turn: NextPage | None, reply: RawReply, body: Any) -> Any:
    if turn is None or turn.style in ("page", "offset"):
        return None
    if pointer := turn.cursor or turn.url:
        found = find_confirmed(body, pointer)
    else:
        links = httpx.Response(200, headers={"link": reply.headers.get("link", "")}).links
        found = secrets.mask(links.get("next", {}).get("url", ""))
    if found is MISSING or found is None or found is False or found == "":
        return None
    # A relative link stays so, since the URL that it came from may hold a credential.
    return found if turn.style == "cursor" else str(found)


class _Tally:
    """Counts the pages as they come, and says where the next one is."""

    def __init__(self, call: Call, records: Records) -> None:
        self._call = call
        self._records = records
        self.pages = 0
        self._found: dict[str, Any] = {}
        self._total: int | None = None
        self._cursors: list[Any] = []
        self._link = ""
        self._more = False

    def add(self, page: Page) -> dict[str, Any] | None:
        self.pages += 1
        records, ids = self._records, page.ids
        repeated = record_lists.repeated(ids, self._found)
        if ids and len(repeated) == len(ids):
            raise self._lost("a new page", "a repeated page", repeated)
        if repeated:
            raise self._lost("each ID once", "a duplicate ID", repeated)
        if self.pages > 1 and page.total != self._total:
            raise self._lost("one total on all pages", "a total that changes")
        self._total = page.total
        self._found.update(zip(ids, page.records, strict=True))

        place = self._next_place(page)
        if records.limit and len(self._found) >= records.limit:
            count = max(len(self._found), self._total or 0)
            self._more = count > records.limit or page.next is not None
            # Without a total, only the next page can tell whether a full one was the last.
            if self._more or place is None:
                return None
        if place is None:
            self._check_complete()
        elif self.pages >= records.max_pages:
            raise self._lost(f"at most {records.max_pages} pages (max_pages)", "more")
        return place

    def _next_place(self, page: Page) -> dict[str, Any] | None:
        turn = self._records.next
        if turn and turn.style in ("page", "offset"):
            if not page.ids or (self._total is not None and len(self._found) >= self._total):
                return None
            number = turn.first + self.pages if turn.style == "page" else len(self._found)
            return {"page": {turn.parameter: number}}
        if turn is None or page.next is None:
            return None
        if page.next in self._cursors:
            raise self._lost("a new cursor", "a repeated cursor")
        self._cursors.append(page.next)
        if turn.style == "cursor":
            return {"page": {turn.parameter: page.next}}
        try:
            self._link = urljoin(self._link, page.next)
        except ValueError:
            raise self._lost("a link to the next page", "no URL") from None
        return {"url": self._link}

    def _check_complete(self) -> None:
        count, rule = len(self._found), self._records.expected
        if self._total not in (None, count):
            raise self._lost("as many records as the stated total", "another number")
        if rule is None:
            return
        try:
            expected = expressions.evaluate(rule, self._call.variables())
        except ExpressionError:
            raise self._lost("a count or IDs from the rule `expected`", "an error") from None
        wanted = list(map(str, expected)) if isinstance(expected, list) else []
        missing = [record_id for record_id in wanted if record_id not in self._found]
        if missing or (not isinstance(expected, list) and expected != count):
            actual = "a list that is complete for this account, which may be shown other rows"
            number = len(wanted) if missing else expected
            raise self._lost("the records of the rule `expected`", actual, missing, number)

    def _lost(
        self, expected: str, actual: str, ids: list[str] | None = None, count: Any = None
    ) -> RecordsLost:
        return RecordsLost(
            Violation(self._records.items, expected, actual),
            hop="source",
            at_source=len(self._found),
            expected=self._total if count is None else count,
            ids=ids or [],
            pages=self.pages,
            identity=self._call.event.identity.to_json(),
            parameters=self._call.arguments,
        )

    def result(self) -> Result:
        source = Source(
            ids=list(self._found)[: self._records.limit],
            total=self._total,
            more=self._more,
            pages=self.pages,
            identity=self._call.event.identity.to_json(),
            parameters=self._call.arguments,
            is_counted=self._total is not None or self._records.expected is not None,
        )
        return Result(data=[self._found[record_id] for record_id in source["ids"]], source=source)
