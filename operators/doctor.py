"""Checks a deployment without changing it. Each finding names its fix."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Literal, NamedTuple

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError

from stepline.agents.program import Program
from stepline.consumers import preflight
from stepline.consumers.output.user_topics import encoder_for
from stepline.producers.kafka import Reader, key_log, reading, topics, unsupported
from stepline.schemas import settings
from stepline.schemas.definitions import App
from stepline.schemas.definitions.signatures import CallContext
from stepline.schemas.errors import BadEvent, GrantGone, SteplineError, Uncertain
from stepline.schemas.support import clock, hosts, secrets
from stepline.schemas.wire import envelopes
from stepline.schemas.wire.subjects import NOBODY
from stepline.state.redis.store import RedisStore
from stepline.tools.catalogue import Catalogue
from stepline.tools.formats.decoding import DecodingIntake
from stepline.tools.formats.registry import Registry

from . import model_checks

_SECONDS = 20
_TOO_SHORT = (
    "{} is kept for less than deduplicate_seconds, so a recovery could repeat writes. "
    "Set its retention.ms to {:.0f} or more."
)
_TOO_LONG = (
    "{} is kept for longer than deduplicate_seconds, so setting offsets far back pauses the agent. "
    "Raise that, or use `stepline replay`."
)
_LOST = (
    "This Redis is empty, or older than what workers stored. Check STEPLINE_REDIS. If it is right, "
    "a worker rebuilds it, as `stepline replay {} --mode recover` does."
)
_FAULTS = (SteplineError, KafkaError, Uncertain, GrantGone, OSError)


Level = Literal["ok", "warning", "error"]


class Finding(NamedTuple):
    level: Level
    subject: str
    text: str


async def examine(app: App, report: Callable[[Finding], None]) -> None:
    async with contextlib.AsyncExitStack() as stack:
        doctor = _Doctor(app, report, stack)
        store = await doctor.attempt("Redis", doctor.redis())
        reader = await doctor.attempt("Kafka", doctor.kafka())
        for name in app.agents if reader else ():
            await doctor.attempt(f"agent {name}", doctor.agent(name, reader, store))
        if store and reader:
            await doctor.attempt("encryption", doctor.encryption(store, reader))
        await doctor.attempt("registry", doctor.registry())
        for name in app.agents if reader else ():
            await doctor.attempt(f"events of {name}", doctor.formats(name, reader, store))
        if catalogue := await doctor.attempt("tools", doctor.catalogue()):
            for name in app.agents:
                await doctor.models(name, catalogue)
            for name in app.tools:
                await doctor.attempt(
                    f"tool {name}", doctor.tool(name, catalogue), "Check its address and `auth`."
                )


class _Doctor:
    def __init__(
        self, app: App, report: Callable[[Finding], None], stack: contextlib.AsyncExitStack
    ) -> None:
        self._app = app
        self._report = report
        self._stack = stack

    def _say(self, level: Level, subject: str, text: str) -> None:
        self._report(Finding(level, subject, text))

    async def attempt(self, subject: str, check: Awaitable[Any], fix: str = "") -> Any:
        try:
            async with asyncio.timeout(_SECONDS):
                return await check
        except _FAULTS as error:
            is_ours = isinstance(error, SteplineError | Uncertain)
            problem = secrets.brief(str(error)) if is_ours else secrets.describe(error)
            self._say("error", subject, f"{problem.rstrip('.')}. {fix}".strip().replace("\n", " "))
            return None

    async def redis(self) -> RedisStore:
        store = await RedisStore.open(settings.redis_url(), settings.namespace())
        self._stack.push_async_callback(store.aclose)
        try:
            await store.swap("doctor", None, b"1", keep_ms=1000)
        except SteplineError as error:
            raise SteplineError(
                f"{error}. Its user needs the keys stepline:* and the rights that the manual lists."
            ) from None
        risks = await store.durability_risks()
        for risk in filter(None, [*risks, clock.skew_warning()]):
            self._say("warning", "Redis", risk)
        if store.capacity.eviction:
            self._say("error", "Redis", store.capacity.eviction)
        self._say(
            "ok", "Redis", "It runs our scripts" + ", and keeps every write" * (not risks) + "."
        )
        return store

    async def kafka(self) -> Reader:
        reader = await self._stack.enter_async_context(reading(settings.kafka_servers()))
        ingested = [stream.topic for stream in self._app.streams.values()]
        ingested += [route.topic for route in self._app.webhooks.values()]
        self._say("ok", "Kafka", "It answers, and accepts this client.")
        await self.attempt("ingest", topics.require(reader.admin, ingested))
        return reader

    async def agent(self, name: str, reader: Reader, store: RedisStore | None) -> None:
        app, admin, group = self._app, reader.admin, self._app.kafka_names(name).group
        outputs = {topic for other in app.agents for topic in preflight.own_topics(app, other)}
        await topics.require(admin, set(app.agents[name].topics) - outputs)
        committed = await topics.group_offsets(admin, group)
        findings = [finding async for finding in self._topics(name, reader)]
        if store and not await store.loss_detector(app.agent_id(name), "doctor").is_intact(
            at.metadata or "" for at in committed.values()
        ):
            findings.append(("error", _LOST.format(settings.app_reference())))
        for level, text in findings:
            self._say(level, f"agent {name}", text)
        await preflight.refuse_unplanned_backlog(admin, settings.kafka_servers(), app, name, group)
        if all(level != "error" for level, _ in findings):
            self._say("ok", f"agent {name}", "Its topics, group and rights are in order.")

    async def _topics(self, name: str, reader: Reader) -> AsyncIterator[tuple[Level, str]]:
        agent, own = self._app.agents[name], preflight.own_topics(self._app, name)
        existing, names = await topics.partition_counts(reader.admin), self._app.kafka_names(name)
        if missing := {topic: config for topic, config in own.items() if topic not in existing}:
            await topics.create_missing(reader.admin, missing, 1, only_check=True)
        read = [topic for topic in self._app.sources(name) if topic in existing]
        written = own.keys() & existing.keys()
        for problem in await unsupported.missing_rights(reader.admin, names.group, read, written):
            yield "error", problem
        window_ms = agent.deduplicate_seconds * 1000
        for topic in filter(
            existing.get, (*agent.topics, names.outcomes, names.journals, names.parked)
        ):
            kept_ms = await _retention_ms(reader, topic)
            if kept_ms is None:
                yield "warning", f"{topic} hides its retention. Allow DescribeConfigs on it."
            elif topic in own and kept_ms < window_ms:
                yield "error", _TOO_SHORT.format(topic, window_ms)
            elif topic not in own and kept_ms > window_ms:
                yield "warning", _TOO_LONG.format(topic)

    async def encryption(self, store: RedisStore, reader: Reader) -> None:
        vault, topic = store.vault, settings.keys_topic(store.vault.namespace)
        await vault.refresh()
        if not (vault.is_on or vault.master):
            return
        await (vault.seal_for(NOBODY) if vault.is_on else vault.master.wrap(bytes(32), "doctor"))
        if topic not in await topics.partition_counts(reader.admin):
            await topics.create_missing(reader.admin, {topic: key_log.CONFIG}, 1, only_check=True)
        elif await _topic_setting(reader, topic, "cleanup.policy") not in ("compact", None):
            raise SteplineError(f"{topic} would lose data keys. Set its cleanup.policy to compact.")
        self._say("ok", "encryption", "The master key works.")

    async def registry(self) -> None:
        if registry := Registry.if_set():
            await registry.check()
            self._say("ok", "registry", "It answers, and accepts this client.")
        for to in (to for name in self._app.agents for to in self._app.destinations(name)):
            if not await (encoder := encoder_for(to)).prepare(register=False):
                text = f"A worker will try to add this schema to the subject {encoder.subject}."
                self._say("warning", f"topic {to.topic}", text)

    async def formats(self, name: str, reader: Reader, store: RedisStore | None) -> None:
        """Decodes the newest record of each partition."""
        agent = self._app.agents[name]
        intake = DecodingIntake(self._app.agent_id(name), agent, store.vault if store else None)
        existing = await topics.partition_counts(reader.admin)
        bounds = await reader.bounds(filter(existing.get, agent.topics))
        newest = {tp: offsets[-1:] for tp, offsets in bounds.items()}
        async for batch in reader.scan(newest, skip_damaged=True):
            for record in batch:
                try:
                    envelopes.refuse_other_framing(await intake.decoded(record))
                except BadEvent as error:
                    text = f"The newest record of {record.topic} is a dead letter. {error}"
                    self._say("warning", f"agent {name}", text)
                    return

    async def models(self, name: str, catalogue: Catalogue) -> None:
        try:
            program = Program(catalogue, name)
        except SteplineError as error:
            self._say("error", f"agent {name}", str(error))
            return
        for model in program.models:
            async for level, text in model_checks.check(program, model):
                self._say(level, f"model {model.definition.name}", text)

    async def catalogue(self) -> Catalogue:
        catalogue = await self._stack.enter_async_context(contextlib.aclosing(Catalogue(self._app)))
        await catalogue.start(self._app.agents)
        return catalogue

    async def tool(self, name: str, catalogue: Catalogue) -> None:
        tool, checked = catalogue.tools[name], ["It loads"]
        if url := tool.definition.url:
            _, host, port = hosts.origin(url)
            async with asyncio.timeout(tool.execution.header_timeout_seconds):
                (await asyncio.open_connection(host, port))[1].close()
            checked.append("its server takes connections")
        if tool.credentials and tool.definition.auth and tool.definition.auth.client_credentials:
            await tool.credentials.get(
                CallContext("", name, 0, "", {}, scope=tuple(tool.definition.scope))
            )
            checked.append("it gets a token")
        self._say("ok", f"tool {name}", f"{', and '.join(checked)}. It was not called.")


async def _topic_setting(reader: Reader, topic: str, name: str) -> str | None:
    asked = ConfigResource(ConfigResourceType.TOPIC, topic, {name: None})
    ((error, *_, entries),) = (await reader.admin.describe_configs([asked]))[0].resources
    return None if error or not entries else str(entries[0][1])


async def _retention_ms(reader: Reader, topic: str) -> float | None:
    if (value := await _topic_setting(reader, topic, "retention.ms")) is None:
        return None
    return float("inf") if int(value) < 0 else int(value)
