"""Sends the commands of concurrent tasks together, so that one fsync serves many of them."""

import asyncio
import contextlib
import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.exceptions import NoScriptError, ResponseError

from stepline.schemas.errors import Unavailable
from stepline.schemas.logs import log
from stepline.schemas.secrets import describe
from stepline.state.connection import FAULTS, Client

# A few small batches in flight let the worker compute while Redis writes.
_MAX_BATCH = 64
_MAX_BATCHES_IN_FLIGHT = 4
_RETRY_SECONDS = 0.25
_REPLICA_WAIT_MS = 1000

Argument = bytes | str | int


class Script:
    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest().encode()


@dataclass(slots=True)
class _Call:
    script: Script
    keys: Sequence[str]
    arguments: Sequence[Argument]
    reply: asyncio.Future[Any]
    known_to_redis: bool = True

    @property
    def command(self) -> tuple[Argument, ...]:
        if self.known_to_redis:
            return ("EVALSHA", self.script.sha, len(self.keys), *self.keys, *self.arguments)
        return ("EVAL", self.script.source, len(self.keys), *self.keys, *self.arguments)


class Batcher:
    """Runs scripts. If `patient`, a call outlasts any outage; if not, it raises Unavailable."""

    def __init__(self, client: Client, *, patient: bool) -> None:
        self._client = client
        self._patient = patient
        self._waiting: deque[_Call] = deque()
        self._senders: set[asyncio.Task[None]] = set()
        self._sender_starting = False
        self._outage: str | None = None

    def run(
        self, script: Script, keys: Sequence[str], arguments: Sequence[Argument]
    ) -> asyncio.Future[Any]:
        reply = asyncio.get_running_loop().create_future()
        self._waiting.append(_Call(script, keys, arguments, reply))
        self._start_sender()
        return reply

    async def run_replicated(
        self, script: Script, keys: Sequence[str], arguments: Sequence[Argument], replicas: int
    ) -> Any:
        """Run a script that writes even when repeated, and wait until replicas have it."""
        while True:
            # This also follows the slot to its present node.
            await self.run(script, keys, arguments)
            try:
                async with self._primary_of(keys[0]) as node:
                    # WAIT covers only what was written on its own connection.
                    pipeline = node.pipeline(transaction=False)
                    pipeline.eval(script.source, len(keys), *keys, *arguments)
                    pipeline.execute_command("WAIT", replicas, _REPLICA_WAIT_MS)
                    reply, confirmed = await pipeline.execute()
                if confirmed >= replicas:
                    return reply
                problem = f"{confirmed} of {replicas} replicas confirmed; see wait_for_replicas"
            except FAULTS as error:
                problem = describe(error)
            log.warning("paused", service="redis", reason=problem)
            await asyncio.sleep(_RETRY_SECONDS)

    def _primary_of(self, key: str) -> contextlib.AbstractAsyncContextManager[Redis]:
        if not isinstance(self._client, RedisCluster):
            return contextlib.nullcontext(self._client)
        node: Any = self._client.get_node_from_key(key)
        options = node.connection_kwargs
        return Redis.from_pool(
            BlockingConnectionPool(connection_class=node.connection_class, **options)
        )

    def _start_sender(self) -> None:
        if not self._sender_starting and len(self._senders) < _MAX_BATCHES_IN_FLIGHT:
            self._sender_starting = True
            self._senders.add(asyncio.create_task(self._send_all()))

    async def _send_all(self) -> None:
        self._sender_starting = False
        try:
            while self._waiting:
                count = min(len(self._waiting), _MAX_BATCH)
                batch = [self._waiting.popleft() for _ in range(count)]
                if self._waiting:
                    self._start_sender()
                await self._send(batch)
        finally:
            # Not a done callback: a call made before that ran would find no sender free.
            self._senders.discard(asyncio.current_task())

    async def _send(self, batch: list[_Call]) -> None:
        try:
            pipeline = self._client.pipeline(transaction=False)
            for call in batch:
                pipeline.execute_command(*call.command)
            replies = await pipeline.execute(raise_on_error=False)
        except Exception as error:
            replies = [error] * len(batch)
        fault = None
        for call, reply in zip(batch, replies, strict=True):
            if isinstance(reply, NoScriptError):
                call.known_to_redis = False
                self._waiting.append(call)
            elif _is_outage(reply) and self._patient:
                fault = reply
                self._waiting.append(call)
            elif not call.reply.done():
                _settle(call.reply, reply)
        if fault is not None:
            if self._outage != type(fault).__name__:
                self._outage = type(fault).__name__
                log.warning("paused", service="redis", reason=describe(fault))
            await asyncio.sleep(_RETRY_SECONDS)
        elif self._outage and not self._waiting and len(self._senders) == 1:
            self._outage = None
            log.info("resumed", service="redis")

    async def aclose(self) -> None:
        self._waiting.clear()
        for sender in self._senders:
            sender.cancel()
        await asyncio.gather(*self._senders, return_exceptions=True)
        await self._client.aclose()


def _is_outage(reply: Any) -> bool:
    """Anything but a script that tripped over its own data, which no wait would cure."""
    if type(reply) is ResponseError:
        return not any(mark in str(reply) for mark in ("WRONGTYPE", "user_script:")) or any(
            mark in str(reply) for mark in ("MISCONF", "NOREPLICAS", "non local key", "cluster")
        )
    return isinstance(reply, FAULTS)


def _settle(future: asyncio.Future[Any], reply: Any) -> None:
    if _is_outage(reply):
        future.set_exception(Unavailable(f"Redis is unavailable: {describe(reply)}"))
    elif isinstance(reply, Exception):
        future.set_exception(reply)
    else:
        future.set_result(reply)
