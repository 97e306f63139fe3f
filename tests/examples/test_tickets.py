import base64
from urllib.parse import parse_qsl

from aiohttp import web

from tests.support.apps import example
from tests.support.mail import mail_server
from tests.support.waiting import until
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


async def start(stage, world, mailbox, **settings):
    settings |= SECRETS | dict.fromkeys(["API_HOST", "MAIL_HOST"], "127.0.0.1")
    urls = {"API_URL": world.url, "MODEL_URL": f"{world.url}/model", "MAIL_URL": mailbox.url}
    return await stage.spawn(example("tickets"), **settings, **urls, MAIL_TLS="false")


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
        worker = await start(stage, world, mailbox, STEPLINE_LOG_LEVEL="debug")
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


async def check_a_conversation(stage, world, texts):
    """Two messages come at once, and each of the others answers a question."""
    messages = [
        TICKET | {"message_id": f"<m{n}@example.org>", "text": t} for n, t in enumerate(texts)
    ]
    world.routes |= {
        "oauth": {"access_token": CRM_TOKEN, "expires_in": 300},
        "crm": {"email": "c1@example.org", "last_order": {"id": "A-1", "total": 30}},
        "payments": {"id": "block-1"},
        "desk": {"tickets": [{"id": "T-7", "subject": "Charged twice"}], "count": 1},
    }
    questions = [
        turn
        for number in range(len(texts) - 2)
        for turn in (
            calls(("mail", {"text": f"Question {number}"})),
            calls(("wait_for_answer", {})),
        )
    ]
    scripts = {
        "customer": [
            *(calls(("customer", {})), *questions),
            calls(("ask_fraud_team", {"request": "Is it stolen?"})),
            lambda request: calls(("mail", {"text": request.results[-1]["data"]})),
            says("done"),
        ],
        "block_card": [calls(("block_card", {})), says("The card is blocked.")],
        "open_tickets": [
            calls(("open_tickets", {})),
            calls(("mail_digest", {"subject": "Digest", "text": "T-7 is open."})),
            says("T-7"),
        ],
    }

    def model(request):
        turn = scripts[request.json["tools"][0]["function"]["name"]][request.round - 1]
        return turn(request) if callable(turn) else turn

    def mailed(address):
        return [mail.get_content().strip() for mail in mailbox.messages if mail["To"] == address]

    world.routes["model"] = model
    with mail_server() as mailbox:
        await stage.publish(*messages[:2], key="T-7")
        await start(stage, world, mailbox, QUIET_SECONDS="1", DIGEST_SCHEDULE="*/5 * * * * *")
        for count, message in enumerate(messages[2:], 1):
            await until(lambda count=count: len(mailed("c1@example.org")) == count)
            await stage.publish(message, key="T-7")
        (request,) = await stage.requests()
        assert (request["agent"], request["event"]["messages"]) == ("fraud", texts)
        await stage.client.approve(request["task_id"], by="lead")
        assert len((await stage.outcome())["joined_event_ids"]) == len(texts) - 1
        assert (await until(lambda: mailed("lead@example.com")))[0] == "T-7 is open."
        assert mailed("c1@example.org")[-1] == "The card is blocked."
    assert [request.json for request in world.at("payments")] == [{"customer": "c-1"}]
    assert [
        m["text"] for m in next(r.event for r in world.at("model") if "scheduled_at" not in r.event)
    ] == texts[:2]


async def test_a_conversation_is_escalated_and_the_lead_gets_a_digest(stage, world):
    texts = ["Hello?", "There is a payment that I did not make.", "The blue card.", "Yesterday."]
    await check_a_conversation(stage, world, texts)
