import asyncio
import contextlib
import os

import pytest

from stepline import SteplineError
from stepline.operators.local.processes import free_ports
from stepline.operators.local.servers import KafkaServer
from stepline.producers.kafka import Outgoing, Sender, client_options
from stepline.schemas.errors import TooLarge
from tests.deployment.managed_kafka import Gateway, is_signed_for_msk, oauth_fields
from tests.support.apps import app

CONNECTION = "Endpoint=sb://desk.servicebus.windows.net/;SharedAccessKeyName=a;SharedAccessKey=b="
SERVICES = {
    "confluent": (
        {
            "STEPLINE_KAFKA_MECHANISM": "OAUTHBEARER",
            "STEPLINE_KAFKA_TOKEN": "a-token",
            "STEPLINE_KAFKA_EXTENSIONS": "logicalCluster=lkc-1, identityPoolId=pool-2",
        },
        lambda login: (
            oauth_fields(login)
            == {"auth": "Bearer a-token", "logicalCluster": "lkc-1", "identityPoolId": "pool-2"}
        ),
    ),
    "msk": (
        {
            "STEPLINE_KAFKA_MECHANISM": "AWS_MSK_IAM",
            "STEPLINE_KAFKA_REGION": "eu-north-1",
            "AWS_ACCESS_KEY_ID": "AKIDEXAMPLE",
            "AWS_SECRET_ACCESS_KEY": "a-secret-key",
            "AWS_EC2_METADATA_DISABLED": "true",
        },
        lambda login: is_signed_for_msk(login, "a-secret-key", "eu-north-1"),
    ),
    "event hubs": (
        {
            "STEPLINE_KAFKA_USER": "$ConnectionString",
            "STEPLINE_KAFKA_PASSWORD": CONNECTION,
            "STEPLINE_KAFKA_OPTIONS": "max.request.size=1046528",
        },
        lambda login: login.split("\0")[1:] == ["$ConnectionString", CONNECTION],
    ),
}


@pytest.fixture(scope="session")
def hidden_broker(tmp_path_factory):
    """The port of a gateway, and that of the listener behind it."""
    server = KafkaServer(tmp_path_factory.mktemp("kafka"))
    controller, inner, outer = free_ports(3)
    own = f"PLAINTEXT://{server.address},GATEWAY://127.0.0.1:"
    server.overrides = {
        "controller.quorum.voters": f"1@127.0.0.1:{controller}",
        "listeners": f"{own}{inner},CONTROLLER://127.0.0.1:{controller}",
        "advertised.listeners": f"{own}{outer}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,"
        "GATEWAY:PLAINTEXT",
    }
    server.start()
    yield outer, inner
    server.child.stop(0)


@pytest.fixture
async def gateway(request, hidden_broker):
    async with Gateway(*hidden_broker, SERVICES[request.param][1]) as running:
        running.environment = SERVICES[request.param][0] | {
            "STEPLINE_KAFKA": f"127.0.0.1:{hidden_broker[0]}",
            "STEPLINE_KAFKA_PROTOCOL": "SASL_PLAINTEXT",
        }
        yield running


@pytest.mark.parametrize("gateway", SERVICES, indirect=True)
async def test_a_worker_keeps_the_rules_of_a_managed_service(addresses, gateway, new_stage):
    stage = await new_stage(addresses | gateway.environment)
    await stage.publish({"id": "one"})
    await stage.run(app(handler="tests.support.handlers:echo", event_id="/id"))
    assert (await stage.outcome())["output"] == {"id": "one"}
    assert gateway.broken == []


@pytest.mark.parametrize("gateway", ["event hubs"], indirect=True)
async def test_no_request_is_larger_than_event_hubs_takes(addresses, gateway, new_stage):
    stage = await new_stage(addresses | gateway.environment)
    await stage.create_topic(partitions=8)
    records = [Outgoing(stage.topic, b"%d" % n, os.urandom(300_000)) for n in range(40)]
    async with contextlib.aclosing(Sender(stage.kafka)) as sender:
        await asyncio.gather(*(sender.send(record, 10) for record in records))
        with pytest.raises(TooLarge):
            await sender.send(Outgoing(stage.topic, None, bytes(1_047_000)))
    assert (gateway.broken, gateway.largest_request > 600_000) == ([], True)


def test_event_hubs_is_known_by_its_name_and_settings_pass_through(monkeypatch):
    options = client_options("desk.servicebus.windows.net:9093", "producer")
    assert (options["max_request_size"], options["request_timeout_ms"]) == (1_046_528, 60_000)
    assert max(options["connections_max_idle_ms"], options["metadata_max_age_ms"]) < 240_000
    monkeypatch.setenv("STEPLINE_KAFKA_OPTIONS", "client.id=desk, linger_ms=5\nclient.rack=b")
    assert (
        client_options("k:1", "producer").items() >= {"client_id": "desk", "linger_ms": 5}.items()
    )
    assert client_options("k:1", "consumer").keys() & {"linger_ms", "client_rack"} == {
        "client_rack"
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("acks=0", "cannot set 'acks'"),
        ("enable.auto.commit=true", "cannot set"),
        ("linger_ms=soon", "whole number"),
        ("compression.type=zip", "gzip"),
        ("linger_ms", "NAME=VALUE"),
    ],
)
def test_a_setting_that_is_wrong_or_would_break_a_guarantee_is_refused(monkeypatch, text, words):
    monkeypatch.setenv("STEPLINE_KAFKA_OPTIONS", text)
    with pytest.raises(SteplineError, match=words):
        client_options("k:1")
