"""Sends the commands of concurrent tasks together, so that one fsync serves many of them."""

import asyncio
import contextlib
import hashlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import hiredis
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoScriptError, ReadOnlyError, ResponseError

from stepline.schemas.errors import Unavailable
from stepline.schemas.support import describe, log

from .connection import FAULTS, Client

# A few small batches in flight let the worker compute while Redis writes.
_MAX_BATCH = 64
_MAX_BATCHES_IN_FLIGHT = 3
_REPLY_SECONDS = 5
_RETRY_SECONDS = 0.25
_REPLICA_WAIT_MS = 1000

Argument = bytes | str | int
# Arguments that are worked out anew each time their command is sent.
Late = Callable[[], Sequence[Argument]]


class Script:
    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest().encode()

    @staticmethod
    @cache
    def of(*names: str, flags: str = "") -> "Script":
        """The named files of `state/lua/`, one after the other."""
        sources = [(files("stepline.state") / "lua" / f"{name}.lua").read_text() for name in names]
        return Script("\n".join([f"#!lua flags={flags}", *sources] if flags else sources))


_COMMAND = Script("return redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))")


def pairs(flat: Sequence[bytes]) -> dict[str, bytes]:
    """A hash, or members with their scores, as a script returns them."""
    return {name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)}


@dataclass(slots=True)
class _Call:
    script: Script
    keys: Sequence[str]
    arguments: Sequence[Argument]
    late: Late
    reply: asyncio.Future[Any]
    known_to_redis: bool = True

    @property
    def command(self) -> Any:
        script = self.script
        head = ("EVALSHA", script.sha) if self.known_to_redis else ("EVAL", script.source)
        return (*head, len(self.keys), *self.keys, *self.arguments, *self.late())


class Batcher:
    """Runs scripts. If `patient`, a call outlasts any outage; if not, it raises Unavailable."""

    def __init__(self, client: Client, *, patient: bool) -> None:
        self._client = client
        self._patient = patient
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Call] = deque()
        self._senders: set[asyncio.Task[None]] = set()
        self._sender_starting = False
        self._turn = asyncio.Lock()
        self._outage: str | None = None

    def run(
        self, script: Script, keys: Sequence[str], arguments: Sequence[Argument], late: Late = tuple
    ) -> asyncio.Future[Any]:
        reply = self._loop.create_future()
        self._waiting.append(_Call(script, keys, arguments, late, reply))
        self._start_sender()
        return reply

    def command(self, name: str, key: str, *arguments: Argument) -> asyncio.Future[Any]:
        """One plain command on one key."""
        return self.run(_COMMAND, (key,), (name, *arguments))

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
            replies = await self._exchange(batch)
        except Exception as error:
            replies = [error] * len(batch)
        # Batches often return together. Taking turns lets one batch's tasks send their next step
        # while the other's still compute, so that Redis and the worker are busy at the same time.
        async with self._turn:
            fault = self._hand_out(batch, replies)
            await asyncio.sleep(0)
        await self._note(fault)

    def _hand_out(self, batch: list[_Call], replies: list[Any]) -> Exception | None:
        fault = None
        for call, reply in zip(batch, replies, strict=True):
            if not isinstance(reply, Exception):
                if not call.reply.done():
                    call.reply.set_result(reply)
            elif isinstance(reply, NoScriptError):
                call.known_to_redis = False
                self._waiting.append(call)
            elif _is_outage(reply) and self._patient:
                fault = reply
                self._waiting.append(call)
            elif not call.reply.done():
                _settle(call.reply, reply)
        return fault

    async def _note(self, fault: Exception | None) -> None:
        if fault is not None:
            if self._outage != type(fault).__name__:
                self._outage = type(fault).__name__
                log.warning("paused", service="redis", reason=describe(fault))
            await asyncio.sleep(_RETRY_SECONDS)
        elif self._outage and not self._waiting and len(self._senders) == 1:
            self._outage = None
            log.info("resumed", service="redis")

    async def _exchange(self, batch: list[_Call]) -> list[Any]:
        """One reply or error for each call."""
        if isinstance(self._client, RedisCluster):
            pipeline = self._client.pipeline(transaction=False)
            for call in batch:
                pipeline.execute_command(*call.command)
            return await pipeline.execute(raise_on_error=False)
        # Going round redis-py's pipeline saves a tenth of a worker's time.
        pool: Any = self._client.connection_pool
        connection = await pool.get_connection()
        try:
            packed = [hiredis.pack_command(call.command) for call in batch]
            await connection.send_packed_command(b"".join(packed))
            async with asyncio.timeout(_REPLY_SECONDS):
                return await _read_replies(connection, len(batch))
        except BaseException:
            await connection.disconnect(nowait=True)  # Unread replies must not reach a later batch.
            raise
        finally:
            await pool.release(connection)

    async def aclose(self) -> None:
        self._waiting.clear()
        for sender in self._senders:
            sender.cancel()
        await asyncio.gather(*self._senders, return_exceptions=True)
        await self._client.aclose()


async def _read_replies(connection: AbstractConnection, count: int) -> list[Any]:
    # Straight from the parser: the connection adds only timeouts, and those are ours here.
    parser: Any = connection._parser
    replies = [await parser.read_response() for _ in range(count)]
    for reply in replies:
        if isinstance(reply, ReadOnlyError):
            raise reply  # It has become a replica, so the connection is of no more use.
    return replies


def _is_outage(reply: Any) -> bool:
    """Anything but a script that tripped over its own data, which no wait would cure."""
    if type(reply) is ResponseError:
        return not any(mark in str(reply) for mark in ("WRONGTYPE", "user_script:")) or any(
            mark in str(reply) for mark in ("MISCONF", "NOREPLICAS", "non local key", "cluster")
        )
    return isinstance(reply, FAULTS)


def _settle(future: asyncio.Future[Any], error: Exception) -> None:
    unavailable = Unavailable(f"Redis is unavailable: {describe(error)}")
    future.set_exception(unavailable if _is_outage(error) else error)
