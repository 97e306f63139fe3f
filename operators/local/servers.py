"""One Kafka broker and one Redis server, each with a folder of its own."""

import asyncio
import base64
import contextlib
import shutil
import socket
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from stepline.producers.kafka import topics
from stepline.schemas.errors import SteplineError

from . import programs
from .processes import Child, free_ports

_CLUSTER_ID = base64.urlsafe_b64encode(b"stepline-dev-001").decode().rstrip("=")
_KAFKA_PROPERTIES = """\
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller_port}
listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}
advertised.listeners=PLAINTEXT://127.0.0.1:{port}
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAINTEXT
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
log.dirs=data
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
log.cleaner.dedupe.buffer.size=2097152
auto.create.topics.enable=false
num.network.threads=2
num.io.threads=4
metadata.max.idle.interval.ms=0
"""
_LOG4J_PROPERTIES = """\
appender.out.type=Console
appender.out.name=out
appender.out.layout.type=PatternLayout
appender.out.layout.pattern=%d %p %m%n
rootLogger.level=WARN
rootLogger.appenderRef.out.ref=out
"""


def _claim_port(port: int | None) -> int:
    if not port:
        return free_ports(1)[0]
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise SteplineError(f"Cannot use port {port}: {error.strerror}. Choose another.") from None
    return port


class RedisServer:
    def __init__(
        self,
        folder: Path,
        port: int | None = None,
        options: Sequence[str] = (),
        program: Path | None = None,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.port = _claim_port(port)
        self.url = f"redis://127.0.0.1:{self.port}"
        self._log = folder / "redis.log"
        self._command = [str(program or programs.redis_server())]
        self._command += ["--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--appendonly", "yes", "--appendfsync", "always", "--save", "", *options]
        self.child: Child

    def start(self) -> None:
        self.child = Child("Redis", self._command, self._log)
        self.child.wait_until(self._answers)

    def _answers(self) -> bool:
        try:
            with redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 0)) as client:
                return bool(client.ping())
        except redis.RedisError:
            return False


class KafkaServer:
    def __init__(self, folder: Path, port: int | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.port = _claim_port(port)
        self.address = f"127.0.0.1:{self.port}"
        self._folder = folder
        self._java = [str(programs.java()), "-cp", f"{programs.kafka_jars()}/*", "-Xmx512m"]
        # These shorten the start, and leave more of a small machine to the workers.
        self._java += ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
        # Checking the bytecode of Kafka's own jars would take a third of the start.
        self._java += ["-XX:+IgnoreUnrecognizedVMOptions", "-XX:+UnlockDiagnosticVMOptions"]
        self._java += ["-XX:-BytecodeVerificationRemote"]
        self._java += ["-Dlog4j2.configurationFile=log4j2.properties"]
        # Properties that replace ours, and more arguments for the storage tool.
        self.overrides: dict[str, object] = {}
        self.formatting: list[str] = []
        self.child: Child

    def start(self) -> None:
        folder = self._folder
        controller_port = next(port for port in free_ports(2) if port != self.port)
        properties = _KAFKA_PROPERTIES.format(port=self.port, controller_port=controller_port)
        properties += "".join(f"{name}={value}\n" for name, value in self.overrides.items())
        (folder / "server.properties").write_text(properties)
        (folder / "log4j2.properties").write_text(_LOG4J_PROPERTIES)
        if not (folder / "data" / "meta.properties").exists():
            self._create_storage()
        command = [*self._java, "kafka.Kafka", "server.properties"]
        self.child = Child("Kafka", command, folder / "kafka.log")
        self.child.wait_until(lambda: asyncio.run(self._answers()))

    def _create_storage(self) -> None:
        """Formatting takes a JVM of its own, so its result is kept, unless that holds logins."""
        if self.formatting:
            return self._format()
        data, node = self._folder / "data", self.overrides.get("node.id", 1)
        blank = Path(f"{programs.kafka_jars()}-blank-{_CLUSTER_ID}-{node}")
        with programs.filling(blank) as empty:
            if empty:
                self._format()
                shutil.copytree(data, blank / "data")
            else:
                shutil.copytree(blank / "data", data, dirs_exist_ok=True)

    def _format(self) -> None:
        arguments = ["format", "-t", _CLUSTER_ID, "-c", "server.properties", *self.formatting]
        command = [*self._java, "kafka.tools.StorageTool", *arguments]
        formatter = Child("Kafka's storage tool", command, self._folder / "kafka.log")
        formatter.wait_until(lambda: formatter.process.poll() == 0)
        formatter.stop(0)

    async def _answers(self) -> bool:
        try:
            socket.create_connection(("127.0.0.1", self.port)).close()
            async with topics.admin_client(self.address) as admin:
                # The first such question makes the broker set up its consumer groups.
                await admin.list_consumer_group_offsets("stepline-ready")
                return True
        except (SteplineError, OSError):
            return False


@dataclass(frozen=True)
class Servers:
    kafka: KafkaServer
    redis: RedisServer
    folder: Path

    @property
    def environment(self) -> dict[str, str]:
        return {"STEPLINE_KAFKA": self.kafka.address, "STEPLINE_REDIS": self.redis.url}


@contextlib.contextmanager
def local_servers(
    data: Path | None = None, kafka_port: int | None = None, redis_port: int | None = None
) -> Iterator[Servers]:
    """Without `data`, nothing that they store is kept."""
    with contextlib.ExitStack() as stack:
        folder = data or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stepline-")))
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(programs.exclusive(folder))
        grace_seconds = 15 if data else 0
        cache = RedisServer(folder / "redis", redis_port)
        cache.start()
        stack.callback(lambda: cache.child.stop(grace_seconds))
        broker = KafkaServer(folder / "kafka", kafka_port)
        broker.start()
        stack.callback(lambda: broker.child.stop(grace_seconds))
        yield Servers(broker, cache, folder)
