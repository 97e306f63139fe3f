import asyncio
import sys
from types import SimpleNamespace

from stepline.operators.local.servers import RedisServer
from stepline.state.redis.store import RedisStore
from stepline.testing import simulate
from tests.manual.pages import python_of
from tests.support.apps import app
from tests.support.handlers import echo
from tests.support.stage import ROOT


def test_fallback_models_and_giving_up(yaml_of):
    agent = yaml_of("outages").agents["support"]
    assert [model.name for model in agent.model] == ["openai:usual", "openai:cheaper"]
    assert simulate(python_of("outages")["app"], {"yesterdays_rate": 1.1}).output == 1.1


async def test_a_kms_sealed_outcomes_and_an_erasure(stage, monkeypatch):
    def encrypt(Plaintext, KeyId, EncryptionContext):
        held[blob := str(len(held)).encode(), KeyId, str(EncryptionContext)] = Plaintext
        return {"CiphertextBlob": blob}

    def decrypt(CiphertextBlob, KeyId, EncryptionContext):
        return {"Plaintext": held[CiphertextBlob, KeyId, str(EncryptionContext)]}

    held, client = {}, SimpleNamespace(encrypt=encrypt, decrypt=decrypt)
    master = python_of("encrypt-stored-data", 1)["AwsKey"](client, "alias/stepline")
    monkeypatch.setitem(sys.modules, "kms", SimpleNamespace(master=master))
    monkeypatch.setenv("STEPLINE_ENCRYPTION_KEY", "kms:master")
    await stage.run(app(handler=echo))
    for user in ("c-17", "c-18"):
        await stage.publish(user, headers=[("stepline-user", user.encode())])
    await stage.outcomes(2)
    assert await python_of("erase-a-customer")["forget"]("c-17") == []
    outputs = python_of("encrypt-stored-data")["outputs"](
        [r.value for r in await stage.records("outcomes")]
    )
    assert [output async for output in outputs] == ["c-18"]


async def test_the_redis_settings_raise_no_warning(tmp_path):
    careless = ["--appendonly", "no", "--maxmemory-policy", "allkeys-lru", "--appendfsync", "no"]
    server = RedisServer(
        tmp_path, options=[*careless, "--include", str(ROOT / "deploy/redis.conf")]
    )
    await asyncio.to_thread(server.start)
    try:
        store = await RedisStore.open(server.url, "")
        assert await store.durability_risks() == []
        await store.aclose()
    finally:
        server.child.stop(0)


def test_the_consoles_users(yaml_of):
    assert yaml_of("use-the-console", ON_CALL_TOKEN="t" * 16).console.proxy.header
