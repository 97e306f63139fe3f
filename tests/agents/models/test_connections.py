"""Addresses, logins, and providers of the user's own."""

import asyncio
import itertools
import json

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from stepline import Agent, App, Model, Refused, SteplineError, Unavailable, tool
from stepline.agents.models import logins
from stepline.agents.models.endpoints import Endpoint
from stepline.providers import ToolCall, Turn
from stepline.testing import simulate_async
from tests.agents.models.stand_ins import serve
from tests.support.apps import converse
from tests.support.world import in_turn, says, status

KEYS = {
    "OPENAI_API_KEY": "openai-key",
    "ANTHROPIC_API_KEY": "anthropic-key",
    "AZURE_OPENAI_API_KEY": "azure-key",
    "GEMINI_API_KEY": "gemini-key",
    "AWS_BEARER_TOKEN_BEDROCK": "bedrock-key",
}
AZURE = "https://shop.openai.azure.com"
VERTEX = "aiplatform.googleapis.com/v1/projects/shop/locations"


class Recorder:
    """Takes the transport's place, so that nothing is sent."""

    async def send(self, request, timeout):
        self.request = request
        raise Unavailable("recorded")


@pytest.mark.parametrize(
    ("model", "url", "login"),
    [
        ("openai:m", "https://api.openai.com/v1/responses", "authorization: Bearer openai-key"),
        ("anthropic:m", "https://api.anthropic.com/v1/messages", "x-api-key: anthropic-key"),
        ("azure:d", f"{AZURE}/openai/v1/responses", "api-key: azure-key"),
        (
            {"name": "azure:d", "base_url": f"{AZURE}/openai/deployments/d?api-version=2024-10-21"},
            f"{AZURE}/openai/deployments/d/chat/completions?api-version=2024-10-21",
            "api-key: azure-key",
        ),
        (
            {"name": "openai:d", "base_url": f"{AZURE}/v1/?a=b%20c", "headers": {"API-Key": "k"}},
            f"{AZURE}/v1/chat/completions?a=b%20c",
            "api-key: k",
        ),
        (
            "gemini:m",
            "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent",
            "x-goog-api-key: gemini-key",
        ),
        (
            {
                "name": "vertex:claude@1",
                "project": "shop",
                "region": "asia-east1",
                "token": lambda: "t",
            },
            f"https://asia-east1-{VERTEX}/asia-east1/publishers/anthropic/models/claude@1:rawPredict",
            "authorization: Bearer t",
        ),
        (
            {"name": "bedrock:arn:a/b", "region": "eu-west-1"},
            "https://bedrock-runtime.eu-west-1.amazonaws.com/model/arn%3Aa%2Fb/converse",
            "authorization: Bearer bedrock-key",
        ),
        *(
            ({"name": f"{vendor}:m", "base_url": "https://llm.example.com/x"}, None, None)
            for vendor in ("openai", "anthropic", "azure", "gemini")
        ),
    ],
)
async def test_where_a_request_goes_and_which_key_it_has(monkeypatch, model, url, login):
    for name, value in (KEYS | {"AZURE_OPENAI_ENDPOINT": AZURE}).items():
        monkeypatch.setenv(name, value)
    transport = Recorder()
    with pytest.raises(Unavailable):
        await Endpoint(Model.model_validate(model), transport).post(b"{}")
    headers = [f"{name}: {value}" for name, value in transport.request.headers.items()]
    assert url in (None, str(transport.request.url))
    assert [h for h in headers if "key" in h or "authorization" in h] == [login] * bool(login)


@pytest.mark.parametrize(
    ("model", "fix"),
    [
        ("azure:d", "AZURE_OPENAI_ENDPOINT"),
        ("gemini:m", "GEMINI_API_KEY"),
        ("vertex:m", "GOOGLE_CLOUD_PROJECT"),
        ("bedrock:m", "AWS_REGION"),
    ],
)
def test_a_missing_setting_is_named(monkeypatch, model, fix):
    for name in (fix, "GOOGLE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SteplineError, match=fix):
        Endpoint(Model(name=model), None)


async def test_each_request_has_a_fresh_token_that_no_error_repeats(world):
    tokens = (f"fresh-token-{n}" for n in itertools.count())

    def echo(request):
        return status(400, {"error": {"message": f"Not for {request.headers['Authorization']}"}})

    world.routes["model"] = in_turn(status(500), echo)
    result = await converse(world, model={"token": tokens.__next__, "headers": {"X-Team": "a"}})
    assert [(r.headers["Authorization"], r.headers["X-Team"]) for r in world.received] == [
        ("Bearer fresh-token-0", "a"),
        ("Bearer fresh-token-1", "a"),
    ]
    assert "Not for Bearer [secret]" in result.reason


async def test_a_token_that_cannot_be_had_is_an_outage(world):
    world.routes["model"] = says("Hi")
    result = await converse(world, model={"token": lambda: {}["expired"]})
    assert (result.status, world.received) == ("waiting", [])
    assert "its `token` function failed" in result.reason


async def test_bedrock_is_signed_as_amazon_verifies_it(world, monkeypatch):
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "aws-secret-1234")
    monkeypatch.setitem(logins._CLOUD_HOSTS, "bedrock", ("127.0.0.1",))
    _, model = serve(world, "bedrock", "Hello.")
    model = model | {"name": "bedrock:amazon.nova-2-lite-v1:0", "api_key": None}
    assert (await converse(world, model=model)).output == "Hello."
    (got,) = world.received
    stamp = got.headers["X-Amz-Date"]
    again = AWSRequest("POST", world.url + got.path, {"X-Amz-Date": stamp}, got.body)
    again.context["timestamp"] = stamp
    auth = SigV4Auth(Credentials("AKIDEXAMPLE", "aws-secret-1234"), "bedrock", "eu-west-1")
    expected = auth.signature(auth.string_to_sign(again, auth.canonical_request(again)), again)
    assert got.headers["Authorization"].endswith(f"host;x-amz-date, Signature={expected}")


async def test_vertex_logs_in_with_googles_default_credentials(world, monkeypatch, tmp_path):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "project_id": "shop", "private_key": key.decode()}
    account |= {"client_email": "agent@example.com", "token_uri": f"{world.url}/oauth"}
    (file := tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    world.routes["oauth"] = {"access_token": "google-token-1234", "expires_in": 3600}
    monkeypatch.setitem(logins._CLOUD_HOSTS, "vertex", ("127.0.0.1",))
    _, model = serve(world, "claude on vertex", "Hello.")
    assert (await converse(world, model=model | {"token": None})).output == "Hello."
    assert world.at("model")[0].headers["Authorization"] == "Bearer google-token-1234"


async def test_a_cloud_login_from_the_environment_stays_away_from_another_server(
    world, monkeypatch
):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "aws-secret-1234")
    _, model = serve(world, "bedrock", "Hello.")
    await converse(world, model=model | {"api_key": None})
    assert "Authorization" not in world.received[0].headers


async def test_a_short_token_does_not_garble_the_answer(world):
    world.script(says("the latest test"))
    assert (await converse(world, model={"token": lambda: "test"})).output == "the latest test"


class Own:
    def __init__(self, *replies):
        self.replies, self.prompts = list(replies), []

    async def complete(self, prompt):
        self.prompts.append(prompt)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if isinstance(reply, Exception):
            raise reply
        return await reply() if callable(reply) else reply


async def with_provider(provider, **options):
    @tool(effect="read")
    def stock(sku: str) -> int:
        return 12

    model = Model(name="acme:large", provider=provider, timeout_seconds=0.2)
    agent = Agent(topics=["t"], instructions="Help.", model=model, tools=["stock"])
    return await simulate_async(App(agents={"a": agent}, tools=[stock]), {}, **options)


async def test_a_provider_of_ones_own_gets_its_state_back_after_a_crash():
    calling = Turn(calls=[ToolCall("1", "stock", '{"sku": "A"}')], native={"memo": [1]})
    provider = Own(asyncio.Event().wait, ValueError("Hiccup"), calling, Turn("Twelve."))
    assert (await with_provider(provider, crash_after=[1, 2])).output == "Twelve."
    _, turn, (result,) = provider.prompts[-1].messages
    assert (turn.native, result.call.name, result.text) == (
        {"memo": [1]},
        "stock",
        '{"status":"ok","data":12}',
    )


@pytest.mark.parametrize(
    ("reply", "status", "reason"),
    [
        (Unavailable("Closed."), "waiting", "Closed."),
        (Refused("Never."), "failed", "Never."),
        ("Hello.", "failed", "must return a Turn"),
        (Turn("Hi", native=object()), "failed", "must be JSON"),
        (Turn(calls=[ToolCall("1", "stock", {})]), "failed", "JSON text"),
    ],
)
async def test_what_a_providers_faults_mean(reply, status, reason):
    result = await with_provider(Own(reply))
    assert (result.status, reason in result.reason) == (status, True)
