"""An app with a task in every state. The fixtures were made from it, so it must not change."""

from tests.agents.relatives.programs import team
from tests.support.apps import model_app, read_tool, write_tool
from tests.support.orders import RECORDS, make_orders, paged
from tests.support.world import calls, says

TEN_YEARS = 3650 * 86_400
SECRET = "c3RlcGxpbmUtdGVzdC1zZWNyZXQtMDAx"
# Each task mails, and then calls the tool that its ID names.
TOOLS = ("approval", "unknown", "job", "confirmation", "backoff", "running", "orders")


def definition(world):
    def second_turn(request):
        name = request.event["id"]
        return calls((name, {})) if name in TOOLS else says("done")

    world.routes |= {name: {"id": "x", "done": True} for name in (*TOOLS, "mail")}
    world.routes["orders"] = paged(make_orders(30))
    world.script(lambda r: calls(("mail", {"id": r.event["id"]})), second_turn, says("done"))
    callback = {"secret": SECRET, "id": "/id", "contract": {"fields": {"id": "/id"}}}
    doubt = {"fields": {"id": "/id"}, "rules": [{"holds": "false", "otherwise": "ask"}]}
    tools = {
        "mail": write_tool(
            world, "mail", business_key="arguments.id", business_key_seconds=TEN_YEARS
        ),
        "approval": write_tool(world, "approval", approval={"expires_seconds": TEN_YEARS}),
        "unknown": write_tool(world, "unknown"),
        "job": write_tool(
            world,
            "job",
            job={"id": "result.id", "callback": callback, "deadline_seconds": TEN_YEARS},
        ),
        "confirmation": read_tool(world, "confirmation", contract=doubt),
        "backoff": read_tool(world, "backoff", retry_backoff=[31]),
        "running": read_tool(world, "running", timeout_seconds=60),
        "orders": read_tool(world, "orders", records=RECORDS),
    }
    memory = {
        "filter": 'event.id != "skipped"',
        "each_task": {"last": "event.id"},
        "keep_seconds": TEN_YEARS,
    }
    kept = {"deduplicate_seconds": TEN_YEARS, "keep_journal_seconds": 0.001}
    return model_app(world, tools, event_id="/id", memory=memory, **kept)


def conversations():
    kept = {"deduplicate_seconds": TEN_YEARS}
    return team(specialist=kept, debounce_seconds=TEN_YEARS / 10, debounce_max_events=2, **kept)
