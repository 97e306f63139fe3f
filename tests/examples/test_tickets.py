import base64
from urllib.parse import parse_qsl

from aiohttp import web

from tests.support.apps import example
from tests.support.mail import mail_server
from tests.support.world import calls, says

SECRETS = {
    "MODEL_KEY": "model-key-5a1c",
    "CRM_SECRET": "crm-secret-77e2",
    "PAYMENTS_KEY": "payments-key-09bd",
    "DESK_PASSWORD": "desk-password-c3f4",
}
CRM_TOKEN = "crm-token-d00d"
DESK_LOGIN = base64.b64encode(f"support-agent:{SECRETS['DESK_PASSWORD']}".encode()).decode()
TICKET = {
    "message_id": "<m1@example.org>",
    "ticket": "T-7",
    "customer": "c-1",
    "subject": "Charged twice",
    "text": "You charged my card 4242 4242 4242 4242 twice.",
}


async def everything_stored(stage):
    stored = []
    async for key in stage.redis.scan_iter(f"*{stage.namespace}*"):
        read = {
            b"list": lambda key: stage.redis.lrange(key, 0, -1),
            b"hash": stage.redis.hgetall,
            b"string": stage.redis.get,
        }.get(await stage.redis.type(key))
        stored.append(read and await read(key))
    for kind in ("outcomes", "audit", "approvals", "parked", "dead-letters"):
        stored += await stage.records(kind)
    return str(stored)


async def test_a_ticket_from_the_crm_to_the_mail_and_no_credential_leaks(stage, world):
    def echo(request):  # As a careless server might.
        return f"for {request.headers['Authorization']}"

    articles = [{"id": n, "body": f"Article {n}, see {SECRETS['CRM_SECRET']}"} for n in range(5)]
    world.routes |= {
        "oauth": {"access_token": CRM_TOKEN, "expires_in": 300},
        "crm": lambda r: {"email": "c1@example.org", "last_order": {"id": echo(r), "total": 30}},
        "knowledge": {"results": articles, "count": 5},
        "payments": lambda request: {"id": echo(request)},
        "desk": web.Response(status=204),
    }
    world.script(
        calls(("refund", {"amount": 40}), ("customer", {}), ("search", {"words": "twice & more"})),
        calls(("update_ticket", {"note": "Refunded.", "status": "solved"})),
        calls(("mail", {"text": "We have refunded it."})),
        says("done"),
    )
    with mail_server() as mailbox:
        await stage.publish(TICKET)
        worker = await stage.spawn(
            example("tickets"),
            **SECRETS,
            **dict.fromkeys(["API_HOST", "MAIL_HOST"], "127.0.0.1"),
            API_URL=world.url,
            MODEL_URL=f"{world.url}/model",
            MAIL_URL=mailbox.url,
            MAIL_TLS="false",
            STEPLINE_LOG_LEVEL="debug",
        )
        (request,) = await stage.requests()
        await stage.client.approve(request["task_id"], by="lead", arguments={"amount": 30})
        assert (await stage.outcome())["status"] == "completed"

    (crm,), (search,), (refund,), (desk,) = map(world.at, ("crm", "knowledge", "payments", "desk"))
    assert (crm.path, crm.headers["Authorization"]) == ("/crm/customers/c-1", f"Bearer {CRM_TOKEN}")
    assert dict(search.query) == {"q": "twice & more", "locale": "en"}
    assert dict(parse_qsl(refund.body.decode())) == {
        "charge": "for Bearer [secret]",
        "amount": "30",
        "metadata[by]": "support-agent",
    }
    comment = {"body": "Refunded.", "public": False}
    assert desk.json == {"ticket": {"status": "solved", "comment": comment}}
    assert desk.headers["Authorization"] == f"Basic {DESK_LOGIN}"
    (mail,) = mailbox.messages
    assert (mail["To"], mail["Subject"]) == ("c1@example.org", "Re: Charged twice")
    assert mail["In-Reply-To"] == mail["References"] == TICKET["message_id"]

    found = world.at("model")[-1].results[2]
    assert (found["count"], found["more_exist"], found["total"]) == (3, True, 5)
    prompts = str([request.body for request in world.at("model")])
    assert "c1@example.org" not in prompts
    assert "4242" not in prompts
    kept = await everything_stored(stage) + worker.log.read_text() + prompts
    assert "Article 1" in kept
    assert [secret for secret in (*SECRETS.values(), CRM_TOKEN, DESK_LOGIN) if secret in kept] == []
