"""The Kafka and Redis that all tests share, and settings for a Kafka that is killed."""

import contextlib
import os
from pathlib import Path

from stepline.operators.local.servers import local_servers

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


def _may_have_docker():
    configured = os.environ.get("DOCKER_HOST") or Path("/var/run/docker.sock").exists()
    return configured and os.environ.get("STEPLINE_TEST_SERVERS") != "local"
