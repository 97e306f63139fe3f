"""The console's parameters, on real servers that hold a task, a request and a dead letter."""

from urllib.parse import quote

from stepline import App
from stepline.operators.console import api
from stepline.operators.console.server import serving
from stepline.operators.local.processes import free_ports
from tests.fuzzing.dice import examples
from tests.operators.console.browsing import TOKENS, desk
from tests.support.waiting import until


async def test_a_query_is_answered_or_refused(stage, world):
    await stage.publish({"id": "a", "refund": True}, b"no json")
    worker = await stage.run(app := desk(world))
    (request,) = await until(stage.client.requests)
    (group,) = await until(stage.client.dead_letters)
    await worker.stop()
    task_id, agent = request["task_id"], next(iter(app["agents"]))
    valid = {
        **{"task_id": task_id, "tasks": f"{task_id},{task_id}", "agent": agent, "search": "a"},
        **{"letter_id": group["letters"][0]["id"], "replay_id": "0123abcd", "status": "waiting"},
        **{"after": f"0 1 {task_id}", "limit": "5", "start": "0", "days": "7", "tool": "refund"},
        **{"kind": "approval", "group": "", "cause": "not_json"},
    }
    reads = [o for o in api.OPERATIONS if o.method == "GET" and o.parameters.model_fields]
    login, statuses = {"authorization": f"Bearer {TOKENS['viewer']}"}, set()
    loaded = App.model_validate(stage.bound(app))
    async with serving(loaded, stage.client, "127.0.0.1", *free_ports(1)) as url:
        for dice in examples(100):
            with dice:
                operation = dice.choice(reads)
                given = {name: valid[name] for name in operation.parameters.model_fields}
                changed = dice.choice(list(given))
                given[changed] = dice.text(given[changed])
                in_path = [name for name in given if f"{{{name}}}" in operation.path]
                path = operation.path.format(**{n: quote(given.pop(n), safe="") for n in in_path})
                reply = await stage.http.get(f"{url}api{path}", params=given, headers=login)
                statuses.add(reply.status_code)
                assert reply.status_code in (200, 400, 404, 405), operation.path
    assert statuses >= {200, 400}
