import asyncio
import contextlib
import re
import shlex
import sys
from types import SimpleNamespace

from stepline.consumers.dispatch.stalls import Stall
from stepline.operators.local.servers import RedisServer
from stepline.state.redis.store import RedisStore
from stepline.testing import simulate
from tests.manual.pages import blocks, python_of, text_of
from tests.support.apps import app, model_app, write_tool
from tests.support.handlers import echo
from tests.support.stage import ROOT
from tests.support.waiting import until
from tests.support.world import calls, says, status


def test_fallback_models_and_giving_up(yaml_of):
    agent = yaml_of("use-a-fallback-model").agents["support"]
    assert [model.name for model in agent.model] == ["openai:usual", "openai:cheaper"]
    rates = python_of("give-up-on-an-outage")["app"]
    assert simulate(rates, {"yesterdays_rate": 1.1}).output == 1.1


async def test_a_kms_sealed_outcomes_and_an_erasure(stage, monkeypatch):
    def encrypt(Plaintext, KeyId, EncryptionContext):
        held[blob := str(len(held)).encode(), KeyId, str(EncryptionContext)] = Plaintext
        return {"CiphertextBlob": blob}

    def decrypt(CiphertextBlob, KeyId, EncryptionContext):
        return {"Plaintext": held[CiphertextBlob, KeyId, str(EncryptionContext)]}

    held, client = {}, SimpleNamespace(encrypt=encrypt, decrypt=decrypt)
    master = python_of("use-a-kms")["AwsKey"](client, "alias/stepline")
    monkeypatch.setitem(sys.modules, "kms", SimpleNamespace(master=master))
    monkeypatch.setenv("STEPLINE_ENCRYPTION_KEY", "kms:master")
    await stage.run(app(handler=echo))
    for user in ("c-17", "c-18"):
        await stage.publish(user, headers=[("stepline-user", user.encode())])
    await stage.outcomes(2)
    assert await python_of("erase-a-customer")["forget"]("c-17") == []
    outputs = python_of("read-encrypted-outcomes")["outputs"](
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
    assert yaml_of("share-the-console", ON_CALL_TOKEN="t" * 16).console.proxy.header


def test_the_redis_settings_are_those_of_the_file():
    lines = (ROOT / "deploy/redis.conf").read_text().splitlines()
    settings = [line for line in lines if line and not line.startswith("#")]
    assert blocks("set-up-redis", "text")[0].splitlines() == settings


def test_every_stall_has_its_cure():
    listed = re.findall(r"`(\w+)` \|$", text_of("find-a-stuck-task"), re.M)
    assert set(listed) == {"why", "service", *Stall}


def test_the_index_lists_every_guide():
    folder = ROOT / "docs/how-to/operations"
    listed = re.findall(r"\]\((.*)\)", text_of(folder / "index.md"))
    assert {page.name for page in folder.glob("*.md")} - set(listed) == {"index.md"}


async def prints(stage, transcript):
    """Runs a transcript's command. Times, task IDs, widths and what `...` stands for may differ."""

    def plain(text):
        return re.sub(" +", " ", re.sub(r"support-\d+-\w+|\d{4}-\S+Z", "*", text))

    command, *lines = transcript.splitlines()
    code, output, errors = await stage.cli(*shlex.split(command)[2:])
    assert code == 0, errors
    for line in lines:
        pattern = ".*".join(map(re.escape, plain(line).split("...")))
        assert re.search(f"^{pattern} ?$", plain(output), re.M), (line, output)


async def test_a_stuck_task_and_a_dead_letter_look_as_shown(stage, world):
    search, show, approve, agents = blocks("find-a-stuck-task", "console")
    world.routes["refund"] = {"id": "r"}
    world.script(calls(("refund", {"order": "A-100"})), says("Done."))
    tools = {"refund": write_tool(world, "refund", approval="always")}
    desk = model_app(world, tools, event_id="/id")
    await stage.publish({"id": "m-1"}, {"id": "m-2"}, key="T-7")
    await stage.publish(b"{bad")
    await stage.run(desk | {"agents": {"support": desk["agents"]["a"]}})
    await stage.task("m-2", status="queued")
    await stage.messages("dead-letters", 1, agent="support")
    for transcript in (search, show, *blocks("redrive-dead-letters", "console")):
        await prints(stage, transcript)
    await prints(stage, approve)
    await stage.task("m-1", status="completed")
    await stage.task("m-2", status="waiting")
    world.routes["model"] = status(503)
    await stage.publish({"id": "m-3"}, key="T-8")
    await stage.held_up("unavailable", agent="support")

    async def is_as_shown():  # The last task runs for a moment whenever it tries the model.
        with contextlib.suppress(AssertionError):
            await prints(stage, agents)
            return True

    await until(is_as_shown)
