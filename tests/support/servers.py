"""The Kafka and Redis that all tests share, and settings for a Kafka that is killed."""

import contextlib
import os
from pathlib import Path

from stepline.operators.local.processes import free_ports
from stepline.operators.local.servers import KafkaServer, local_servers

# A broker that was killed cannot register again until its old session ends, by default in 9 s.
QUICK_RETURN = {"broker.session.timeout.ms": 3000, "broker.heartbeat.interval.ms": 300}


@contextlib.contextmanager
def common_servers():
    if _may_have_docker():
        from tests.support import containers  # Slow to import.

        if containers.engine_answers():
            with containers.servers() as environment:
                yield environment
            return
    with local_servers() as servers:
        yield servers.environment


def three_brokers(folder):
    """By node ID, and not yet started."""
    servers = {number: KafkaServer(folder / f"broker{number}") for number in (1, 2, 3)}
    controllers = dict(zip(servers, free_ports(3), strict=True))
    voters = ",".join(f"{number}@127.0.0.1:{port}" for number, port in controllers.items())
    for number, server in servers.items():
        server.overrides = {
            "node.id": number,
            "controller.quorum.voters": voters,
            "listeners": f"PLAINTEXT://{server.address},CONTROLLER://127.0.0.1:{controllers[number]}",
            "default.replication.factor": 3,
            "offsets.topic.replication.factor": 3,
            "min.insync.replicas": 2,
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 500,
        }
    return servers


def _may_have_docker():
    configured = os.environ.get("DOCKER_HOST") or Path("/var/run/docker.sock").exists()
    return configured and os.environ.get("STEPLINE_TEST_SERVERS") != "local"
