"""Sends the commands of concurrent tasks together, so that one fsync serves many of them."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import hiredis
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoScriptError, ReadOnlyError, ResponseError

from stepline.schemas import settings
from stepline.schemas.errors import Unavailable
from stepline.schemas.support import describe, log

from .connection import FAULTS, Client
from .replicas import ROLL_CALL, WAIT_MS, Replicas
from .scripts import Script as Script
from .sentinels import Switching

# A few small batches in flight let the worker compute while Redis writes.
_MAX_BATCH = 64
_MAX_BATCHES_IN_FLIGHT = 3
_REPLY_SECONDS = 5
_RETRY_SECONDS = 0.25
_SWITCH_SECONDS = 10

Argument = bytes | str | int
# Arguments that are worked out anew each time their command is sent.
Late = Callable[[], Sequence[Argument]]


class _TooFewReplicas(Exception):
    pass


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
    replicas: int
    known_to_redis: bool = True

    @property
    def command(self) -> Any:
        script = self.script
        head = ("EVALSHA", script.sha) if self.known_to_redis else ("EVAL", script.source)
        return (*head, len(self.keys), *self.keys, *self.arguments, *self.late())


def _commands(batch: list[_Call], *, merges: bool) -> tuple[list[Any], list[list[int]]]:
    """What to send, and for each command the places in the batch of the calls that it serves."""
    groups: dict[Script, list[int]] = {}
    alone = []
    for place, call in enumerate(batch):
        if merges and call.script.takes_many:
            groups.setdefault(call.script, []).append(place)
        else:
            alone.append([place])
    commands = []
    for script, places in groups.items():
        keys: list[str] = []
        arguments: list[Argument] = []
        is_known = True
        for place in places:
            call = batch[place]
            late = call.late()
            keys += call.keys
            arguments += (len(call.keys), len(call.arguments) + len(late), *call.arguments, *late)
            is_known &= call.known_to_redis
        head = ("EVALSHA", script.together.sha) if is_known else ("EVAL", script.together.source)
        commands.append((*head, len(keys), *keys, *arguments))
    return commands + [batch[place].command for (place,) in alone], [*groups.values(), *alone]


def _by_call(
    batch: list[_Call], served: list[list[int]], replies: list[Any], merges: bool
) -> list[Any]:
    found: list[Any] = [None] * len(batch)
    for places, reply in zip(served, replies, strict=True):
        if merges and batch[places[0]].script.takes_many and not isinstance(reply, Exception):
            for place, own in zip(places, reply, strict=True):
                found[place] = own
        else:
            for place in places:
                found[place] = reply
    return found


class Batcher:
    """Runs scripts. If `patient`, a call outlasts any outage; if not, it raises Unavailable."""

    def __init__(self, client: Client, *, patient: bool) -> None:
        self._client = client
        self.patient = patient
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Call] = deque()
        self._senders: set[asyncio.Task[None]] = set()
        self._sender_starting = False
        self._turn = asyncio.Lock()
        self._outage: str | None = None
        self._replicas = Replicas(getattr(client, "connection_pool", None))
        self._waits_for_all = settings.waits_for_replicas()
        # Whether Redis evicts keys that have a TTL.
        self.evicts = False
        # Whether one script may serve the calls of several buckets. Not if those are on shards.
        self.merges = False
        # Rises whenever Redis may have been replaced.
        self.disruptions = 0
        # Why a write last had to wait for a replica, and when.
        self.short_of_replicas = ("", 0.0)

    def run(
        self,
        script: Script,
        keys: Sequence[str],
        arguments: Sequence[Argument],
        late: Late = tuple,
        replicas: int = 0,
    ) -> asyncio.Future[Any]:
        reply = self._loop.create_future()
        script = script.if_evicting if self.evicts else script
        self._waiting.append(_Call(script, keys, arguments, late, reply, replicas))
        self._start_sender()
        return reply

    def command(self, name: str, key: str, *arguments: Argument) -> asyncio.Future[Any]:
        """One plain command on one key."""
        return self.run(Script.of("command"), (key,), (name, *arguments))

    def write(
        self, script: Script, keys: Sequence[str], arguments: Sequence[Argument], fewest: int | None
    ) -> Awaitable[Any]:
        """As `run`, but given the `fewest` replicas, it also waits until they have the write."""
        if fewest is None:
            return self.run(script, keys, arguments)
        return self._run_replicated(script, keys, arguments, fewest)

    async def _run_replicated(
        self, script: Script, keys: Sequence[str], arguments: Sequence[Argument], fewest: int
    ) -> Any:
        """Run a script that writes even when repeated, until a replica has it, if there is one."""
        is_logged = False
        while True:
            try:
                if isinstance(self._client, RedisCluster):
                    return await self._replicated_in_cluster(
                        self._client, script, keys, arguments, fewest
                    )
                replicas = max(fewest, self._replicas.fewest_for_a_write)
                reply = await self.run(script, keys, arguments, replicas=replicas)
                if replicas >= self._replicas.fewest_for_a_write:  # Its batch may have found one.
                    return reply
                continue
            except _TooFewReplicas as error:
                if not is_logged:
                    log.warning("paused", service="redis", reason=str(error))
                is_logged, self.short_of_replicas = True, (str(error), time.monotonic())
            await asyncio.sleep(_RETRY_SECONDS)

    async def _replicated_in_cluster(
        self,
        cluster: RedisCluster,
        script: Script,
        keys: Sequence[str],
        arguments: Sequence[Argument],
        fewest: int,
    ) -> Any:
        # This also follows the slot to its present node.
        reply = await self.run(script, keys, arguments)
        if not (fewest or cluster.get_node_from_key(keys[0], replica=True)):
            return reply
        node: Any = cluster.get_node_from_key(keys[0])
        pool = BlockingConnectionPool(
            connection_class=node.connection_class, **node.connection_kwargs
        )
        source = (script.if_evicting if self.evicts else script).source
        try:
            async with Redis.from_pool(pool) as primary:
                wanted = fewest or min((await primary.info("replication"))["connected_slaves"], 1)
                # WAIT covers only what was written on its own connection.
                pipeline = primary.pipeline(transaction=False)
                pipeline.eval(source, len(keys), *keys, *arguments)
                pipeline.execute_command("WAIT", wanted, WAIT_MS)
                reply, confirmed = await pipeline.execute()
        except FAULTS as error:
            raise _TooFewReplicas(describe(error)) from None
        if confirmed < wanted:
            raise _too_few(confirmed, wanted)
        return reply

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
            self.disruptions += 1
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
            elif _is_outage(reply) and self.patient:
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
        gives_up_at = time.monotonic() + _SWITCH_SECONDS
        while True:
            try:
                return await self._exchange_with_primary(batch)
            except Switching:
                self.disruptions += 1
                if time.monotonic() > gives_up_at:
                    raise
                await asyncio.sleep(_RETRY_SECONDS / 5)

    async def _exchange_with_primary(self, batch: list[_Call]) -> list[Any]:
        # Going round redis-py's pipeline saves a tenth of a worker's time.
        pool: Any = cast(Redis, self._client).connection_pool
        connection = await pool.get_connection()
        try:
            needed, confirmed = max(call.replicas for call in batch), 0
            async with asyncio.timeout(_REPLY_SECONDS):
                wanted = await self._replicas.in_step(connection)
                wanted = max(wanted if self._waits_for_all else 0, needed)
                commands, served = _commands(batch, merges=(merges := self.merges))
                commands += [("WAIT", wanted, WAIT_MS)] if wanted else []
                commands += [ROLL_CALL] if (roll := self._replicas.known_roll(connection)) else []
                await connection.send_packed_command(b"".join(map(hiredis.pack_command, commands)))
                replies = await _read_replies(connection, len(commands))
                roll_now = replies.pop() if roll else b""
                if wanted:
                    confirmed = await self._replicas.confirmed(connection, wanted, replies.pop())
                if roll:
                    await self._replicas.check_roll(connection, roll, roll_now)
            replies = _by_call(batch, served, replies, merges)
            if confirmed < needed:
                return [
                    _too_few(confirmed, call.replicas)
                    if call.replicas > confirmed and not isinstance(reply, Exception)
                    else reply
                    for call, reply in zip(batch, replies, strict=True)
                ]
            return replies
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


def _too_few(confirmed: int, wanted: int) -> _TooFewReplicas:
    return _TooFewReplicas(
        f"Writes wait, because {confirmed} of {wanted} replicas confirmed. Bring a replica back."
    )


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
