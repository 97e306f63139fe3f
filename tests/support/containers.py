"""The tests' servers as containers, where there is a Docker engine."""

import contextlib

from testcontainers.community.redis import RedisContainer
from testcontainers.core.container import DockerContainer
from testcontainers.core.docker_client import DockerClient
from testcontainers.core.wait_strategies import LogMessageWaitStrategy

from stepline.operators.local.processes import free_ports

KAFKA_SETTINGS = {
    "NODE_ID": "1",
    "PROCESS_ROLES": "broker,controller",
    "LISTENERS": "OUTSIDE://:9092,INSIDE://:9094,CONTROLLER://:9093",
    "LISTENER_SECURITY_PROTOCOL_MAP": "OUTSIDE:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT",
    "INTER_BROKER_LISTENER_NAME": "INSIDE",
    "CONTROLLER_LISTENER_NAMES": "CONTROLLER",
    "CONTROLLER_QUORUM_VOTERS": "1@localhost:9093",
    "OFFSETS_TOPIC_REPLICATION_FACTOR": "1",
    "OFFSETS_TOPIC_NUM_PARTITIONS": "1",
    "TRANSACTION_STATE_LOG_REPLICATION_FACTOR": "1",
    "TRANSACTION_STATE_LOG_MIN_ISR": "1",
    "GROUP_INITIAL_REBALANCE_DELAY_MS": "0",
    "GROUP_MIN_SESSION_TIMEOUT_MS": "1000",
    "AUTO_CREATE_TOPICS_ENABLE": "false",
}


def engine_answers():
    try:
        return DockerClient().client.ping()
    except Exception:
        return False


@contextlib.contextmanager
def servers():
    (port,) = free_ports(1)
    # testcontainers' own Kafka class starts only Confluent's images.
    kafka = DockerContainer("apache/kafka:4.4.0").with_bind_ports(9092, port)
    kafka.waiting_for(LogMessageWaitStrategy("Kafka Server started"))
    redis = RedisContainer("redis:8").with_command("--appendonly yes --appendfsync always")
    host = kafka.get_docker_client().host()
    advertised = {"ADVERTISED_LISTENERS": f"OUTSIDE://{host}:{port},INSIDE://localhost:9094"}
    for name, value in (KAFKA_SETTINGS | advertised).items():
        kafka.with_env(f"KAFKA_{name}", value)
    with kafka, redis:
        yield {
            "STEPLINE_KAFKA": f"{host}:{port}",
            "STEPLINE_REDIS": f"redis://{host}:{redis.get_exposed_port(6379)}",
        }
