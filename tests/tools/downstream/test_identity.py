"""Credentials are fetched at call time, for the task's user."""

from urllib.parse import parse_qsl

import jwt

from stepline import CallContext, Refused, tool
from tests.support.apps import app, converse, read_tool, write_tool
from tests.support.handlers import obey
from tests.support.world import calls, says, status

SIGNING_KEY = "signing-key-" * 4
IDENTITY = {"user": "event.user", "tenant": "event.tenant", "scope": ["read", "write"]}


def exchange(world, revoked=()):
    """A token server as in RFC 8693, and the `auth` that uses it."""
    url = f"{world.url}/token"

    def issue(request):
        form = dict(parse_qsl(request.body.decode()))
        assert form["grant_type"] == "urn:ietf:params:oauth:grant-type:token-exchange"
        checks = {
            "audience": url,
            "options": {"verify_iat": False},
        }  # A worker may be a week ahead.
        user = jwt.decode(form["subject_token"], SIGNING_KEY, ["HS256"], **checks)["sub"]
        if user in revoked:
            return status(400, {"error": "invalid_grant"})
        token = f"{user}/{form['scope']}/{len(world.at('token'))}"
        return {"access_token": token, "expires_in": 3600}

    world.routes["token"] = issue
    client = {"token_url": url, "client_id": "agent", "client_secret": "client-secret-1"}
    signing = {"assertion_key": SIGNING_KEY, "assertion_algorithm": "HS256"}
    return {"token_exchange": client | signing}


def event(user, *do):
    return {"id": user, "user": user, "tenant": "shop", "do": do}


def tokens_at(world, route):
    return [request.headers["Authorization"].removeprefix("Bearer ") for request in world.at(route)]


async def test_each_user_and_tool_has_its_own_token_and_none_is_journaled(stage, world):
    world.routes |= {"crm": {}, "refund": {"id": "r"}}
    tools = {
        "crm": read_tool(world, "crm", auth=exchange(world), scope=["read"]),
        "refund": write_tool(world, "refund", auth=exchange(world), scope=["write"]),
    }
    steps = [["crm", {}], ["crm", {}], ["refund", {}]]
    await stage.publish(event("user-1", *steps), event("user-2", *steps), key="in order")
    await stage.run(app(tools, handler=obey, event_id="/id", identity=IDENTITY))
    assert (await stage.outcomes(2))["user-1"]["tenant"] == "shop"
    assert tokens_at(world, "crm") == ["user-1/read/1"] * 2 + ["user-2/read/3"] * 2
    assert tokens_at(world, "refund") == ["user-1/write/2", "user-2/write/4"]
    assert "user-1/" not in str(await stage.task("user-1"))


async def test_a_week_later_a_task_gets_a_fresh_token_or_waits_for_its_grant(stage, world):
    world.routes["crm"], revoked = {}, set()
    definition = app(
        {"crm": read_tool(world, "crm", auth=exchange(world, revoked))},
        {"recheck_grant_seconds": 0.2},
        handler="tests.support.handlers:obey",
        event_id="/id",
        identity=IDENTITY,
    )
    await stage.publish(*(event(user, ["crm", {}], 3, ["crm", {}]) for user in ("stays", "left")))
    worker = await stage.spawn(definition)
    await worker.logs("waiting", 2)
    await worker.terminate()
    revoked.add("left")
    await stage.spawn(definition, holding=True, DAYS_AHEAD="7")
    assert list(await stage.outcomes(1)) == ["stays"]
    await stage.task("left", lambda task: "user left has no grant" in (task["why"] or ""))
    revoked.clear()
    await stage.outcomes(2)
    assert len(set(tokens_at(world, "crm"))) == 4


async def test_a_python_provider_serves_python_tools_too(world):
    def provider(context):
        if context.user != "user-1":
            raise Refused("The account is closed.")
        return f"token-of-{context.user}"

    @tool(effect="read", auth={"provider": provider})
    def whoami(context: CallContext) -> str:
        return f"{context.user} has {context.token}"

    world.script(calls(("whoami", {})), says("done"))
    await converse(world, {"whoami": whoami}, how={"user": "user-1"})
    assert world.at("model")[-1].results[0]["data"] == "user-1 has [secret]"
    refused = await converse(world, {"whoami": whoami}, how={"user": "user-2"})
    assert (refused.status, "The account is closed." in refused.reason) == ("waiting", True)


async def test_a_shared_credential_that_is_refused_pauses_instead_of_failing(stage, world):
    world.routes["crm"] = status(401)
    tools = {"crm": read_tool(world, "crm", auth={"bearer": "shared-token"})}
    await stage.publish(*(event(f"user-{n}", ["crm", {}]) for n in range(20)))
    await stage.run(app(tools, handler=obey, event_id="/id"))
    await stage.task("user-19", lambda task: "refuses the credentials" in (task["why"] or ""))
    world.routes["crm"] = {}
    assert {outcome["status"] for outcome in (await stage.outcomes(20)).values()} == {"completed"}


async def test_an_event_without_its_user_is_a_dead_letter(stage):
    await stage.publish({"tenant": "shop"})
    await stage.run(app(handler=obey, identity=IDENTITY))
    assert (await stage.messages("dead-letters", 1))[0]["cause"] == "bad_identity"


async def test_a_token_that_a_link_echoes_is_masked_and_still_followed(stage, world):
    def page(request):
        link = {} if request.query else {"link": '<?token=token-of-a-user>; rel="next"'}
        return status(200, {"items": [{"id": len(request.query), "token-of-a-user": 1}]}, **link)

    world.routes["crm"] = page
    records = {"items": "/items", "id": "/id", "next": {"style": "link"}}
    crm = read_tool(world, "crm", records=records, auth={"provider": lambda _: "token-of-a-user"})
    await stage.publish(event("user", ["crm", {}]))
    await stage.run(app({"crm": crm}, handler=obey, event_id="/id"))
    assert "token-of" not in str(await stage.task("user", status="completed"))
    assert world.at("crm")[1].query["token"] == "token-of-a-user"
