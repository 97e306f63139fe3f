"""An ERP that pages its orders, and a model that judges the records that it really receives."""

import json

from tests.support.world import calls, says

RECORDS = {
    "items": "/items",
    "id": "/id",
    "total": "/total",
    "next": {"cursor": "/next", "parameter": "cursor"},
}


def make_orders(count, **extra):
    return [{"id": f"o-{n}", "total": 100, "paid": 99 + n % 3} | extra for n in range(count)]


def paged(orders, size=20):
    def page(request):
        start = int(request.query.get("cursor", 0))
        following = start + size if start + size < len(orders) else None
        return {"items": orders[start : start + size], "total": len(orders), "next": following}

    return page


def verdict_of(order):
    return {-1: "underpaid", 0: "fine", 1: "overpaid"}[order["paid"] - order["total"]]


def part_in(request):
    """The list that a batch's request holds, if it is one."""
    return json.loads(request.json["messages"][1]["content"]).get("records")


def auditor(request):
    if "tools" in request.json:
        return calls(("orders", {})) if request.round == 1 else says("Audited.")
    if "response_format" not in request.json:
        return says("Nothing stands out.")
    verdicts = [{"id": r["id"], "verdict": verdict_of(r)} for r in part_in(request)["data"]]
    return says(json.dumps({"verdicts": verdicts, "notes": "Several are not paid exactly."}))
