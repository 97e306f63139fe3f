"""Reads every record of a paged source, one step per page, or says that it could not."""

from collections.abc import Awaitable, Callable
from typing import Any

from stepline.schemas import exact_json
from stepline.schemas.tool_definition import Records
from stepline.state.run import Run
from stepline.tools.contracts import MISSING, ContractCheck, find, require
from stepline.tools.faults import BrokenContract

MAX_PAGES = 1000


def read_page(records: Records, contract: ContractCheck, reply: Any) -> dict[str, Any]:
    items = require(reply, records.items)
    if not isinstance(items, list):
        raise BrokenContract(f"{records.items} is not a list")
    cursor = find(reply, records.next.cursor) if records.next else None
    return {
        "records": [contract.apply(item) for item in items],
        "ids": [require(item, records.id) for item in items],
        "total": require(reply, records.total) if records.total else None,
        "next": None if cursor is MISSING or cursor == "" else cursor,
    }


async def read_all(
    run: Run,
    path: str,
    records: Records,
    fetch: Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]],
) -> list[Any]:
    # A retried task starts over, since the pages that it has are the ones that did not add up.
    prefix = f"{path}/page{run.journal.generation}."
    found: list[Any] = []
    ids: set[bytes] = set()
    cursors: list[Any] = []
    for number in range(1, MAX_PAGES + 1):
        page_path = f"{prefix}{number}"
        entry = run.journal.get(page_path)
        if entry is None:
            await run.checkpoint()
            cursor = {records.next.parameter: cursors[-1]} if records.next and cursors else {}
            entry = await run.record(page_path, "page", await fetch(page_path, cursor))
        page = entry.value
        found += page["records"]
        ids.update(map(exact_json.dumps, page["ids"]))
        if len(ids) < len(found):
            raise BrokenContract(f"page {number} repeats a record's ID")
        if page["next"] is None:
            if records.total and page["total"] != len(found):
                raise BrokenContract(f"{len(found)} records came, which is not the stated total")
            return found
        if page["next"] in cursors:
            raise BrokenContract(f"page {number} repeats an earlier cursor")
        cursors.append(page["next"])
    raise BrokenContract(f"the source has more than {MAX_PAGES} pages")
