"""Has one worker rebuild Redis after a loss, once it is sure that this Redis is the right one."""

import asyncio
import time

from aiokafka.errors import KafkaError

from stepline.consumers.agent_worker import AgentWorker
from stepline.consumers.process import Process
from stepline.producers.kafka import topics
from stepline.schemas import settings
from stepline.schemas.definitions import App
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import describe, log, stack

from . import rebuilding

_INTERVAL_SECONDS = 0.5
_RETRY_SECONDS = 5
# Beyond its session timeout, a member that is still in its group is alive.
_SURELY_ALIVE_SECONDS = 5
# Workers that use another Redis may be gone only because they are restarting.
_WARY_SECONDS = 300
_ELSEWHERE = (
    "Other workers of this app use another Redis, so this one is not rebuilt, and this worker has "
    "left its group. Check STEPLINE_REDIS."
)


class Recovery:
    def __init__(self, app: App, process: Process, agents: list[AgentWorker]) -> None:
        self._app = app
        self._process = process
        self._agents = agents
        command = f"`stepline replay {settings.app_reference()} --mode recover`"
        self._by_hand = f"Run {command}; work then goes on by itself."
        self._usual = f"A worker will rebuild it, as {command} does, and work then goes on."
        if app.worker.rebuild_redis == "manual":
            self._usual = self._by_hand
        self._strangers_since: dict[str, float] = {}
        self._elsewhere_at = float("-inf")
        self._was_alone = False
        self._say(self._usual)

    def _say(self, remedy: str) -> None:
        for agent in self._agents:
            agent.supervisor.remedy = remedy
            agent.member.stay_out(remedy == _ELSEWHERE)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            lost = next((agent for agent in self._agents if agent.supervisor.is_lost), None)
            if lost is None:
                self._strangers_since, self._was_alone = {}, False
                self._say(self._usual)
                continue
            try:
                await self._recover(lost.program.name)
            except Exception as error:
                is_expected = isinstance(error, SteplineError | KafkaError | TimeoutError)
                log.error("cannot rebuild", reason=describe(error) if is_expected else stack(error))
                self._say(f"A rebuild failed, and will be tried again: {describe(error)}")
                await asyncio.sleep(_RETRY_SECONDS)

    async def _recover(self, name: str) -> None:
        store, is_alone = self._process.store, await self._are_all_here()
        # Twice, since a worker that is rejoining is in no group for a moment.
        is_sure, self._was_alone = is_alone and self._was_alone, is_alone
        if time.monotonic() - self._elsewhere_at < _WARY_SECONDS:
            return self._say(_ELSEWHERE)
        await store.capacity.measure()
        if store.capacity.may_have_evicted:
            return self._say(f"It may have evicted keys ({store.capacity.policy}). {self._by_hand}")
        self._say(self._usual)
        if is_sure and self._app.worker.rebuild_redis == "automatic":
            began, process = time.monotonic(), self._process
            counts = await rebuilding.rebuild(store, process.reader, self._app, name, process.name)
            if counts:
                log.warning("rebuilt redis", seconds=round(time.monotonic() - began), **counts)
            process.pulse.stir_all()
            self._was_alone = False
        return None

    async def _are_all_here(self) -> bool:
        """Whether every member of the app's groups reports to this Redis."""
        app, store, now = self._app, self._process.store, time.monotonic()
        strangers: set[str] = set()
        for name in app.agents:
            members = await topics.group_members(
                self._process.reader.admin, app.kafka_names(name).group
            )
            if members is None:
                return False
            here = (await store.control(app.agent_id(name)).workers()).values()
            unknown = members - {status.get("member") for status in here}
            # Workers of an older release do not say which member they are.
            if len(unknown) > sum("member" not in status for status in here):
                strangers |= unknown
        self._strangers_since = {s: self._strangers_since.get(s, now) for s in strangers}
        patience = app.worker.session_timeout_seconds + _SURELY_ALIVE_SECONDS
        if any(now - since > patience for since in self._strangers_since.values()):
            self._elsewhere_at = now
        return not strangers
