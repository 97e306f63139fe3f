"""Real servers that demand TLS and logins."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
import trustme
from aiokafka.protocol.admin import CreateAclsRequest
from cryptography.hazmat.primitives import serialization

from stepline.operators.local.processes import free_ports
from stepline.operators.local.servers import KafkaServer, RedisServer
from stepline.producers.kafka import topics
from tests.state.conftest import form_cluster

PASSWORD = "a-password-of-the-worker"
# As docs/how-to/operations/set-up-redis.md gives them.
REDIS_RIGHTS = "~stepline:* +@read +@write +@scripting +@connection -@dangerous "
REDIS_RIGHTS += "+time +info +config|get +cluster|slots"
TOPIC, GROUP, PREFIXED, ALLOW = 2, 3, 4, 3
READ, WRITE, CREATE, DESCRIBE_CONFIGS = 3, 4, 5, 10
LOGIN = "org.apache.kafka.common.security"


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    # Java reads only PKCS #8.
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "own.pem").write_bytes(pem + issued.cert_chain_pems[0].bytes())
    return SimpleNamespace(ca=str(folder / "ca.pem"), own=str(folder / "own.pem"))


async def allow(address, user, kind, prefix, *operations):
    async with topics.admin_client(address) as admin:
        for operation in operations:
            request = CreateAclsRequest(
                kind, prefix, PREFIXED, f"User:{user}", "*", operation, ALLOW
            )
            assert (await admin._send_request(request)).creation_responses[0][0] == 0


@pytest.fixture(scope="session")
def secured_kafka(tmp_path_factory, certificates):
    """`worker` may use what begins with t, as every stage's names do. `reader` cannot write."""
    server = KafkaServer(tmp_path_factory.mktemp("kafka"))
    controller, mutual, sasl = free_ports(3)
    listeners = f"PLAINTEXT://{server.address},SSL://127.0.0.1:{mutual},SASL_SSL://127.0.0.1:{sasl}"
    scram = f"{LOGIN}.scram.ScramLoginModule required;"
    users = f'user_worker="{PASSWORD}" user_reader="{PASSWORD}"'
    server.overrides = {
        "controller.quorum.voters": f"1@127.0.0.1:{controller}",
        "listeners": f"{listeners},CONTROLLER://127.0.0.1:{controller}",
        "advertised.listeners": listeners,
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,"
        "SSL:SSL,SASL_SSL:SASL_SSL",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": certificates.own,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificates.ca,
        "ssl.principal.mapping.rules": "RULE:^.*$/worker/",
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
    } | {
        f"listener.name.sasl_ssl.{mechanism}.sasl.jaas.config": module
        for mechanism, module in {
            "plain": f"{LOGIN}.plain.PlainLoginModule required {users};",
            "scram-sha-256": scram,
            "scram-sha-512": scram,
            "oauthbearer": f"{LOGIN}.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker";',
        }.items()
    }
    for bits in (256, 512):
        server.formatting += ["--add-scram", f"SCRAM-SHA-{bits}=[name=worker,password={PASSWORD}]"]
    server.start()
    try:
        asyncio.run(
            allow(server.address, "worker", TOPIC, "t", READ, WRITE, CREATE, DESCRIBE_CONFIGS)
        )
        asyncio.run(allow(server.address, "worker", GROUP, "t", READ))
        asyncio.run(allow(server.address, "reader", TOPIC, "t", READ))
        asyncio.run(allow(server.address, "reader", GROUP, "t", READ))
        trust = {"STEPLINE_KAFKA_CA": certificates.ca}
        yield SimpleNamespace(
            mutual=trust
            | {
                "STEPLINE_KAFKA": f"127.0.0.1:{mutual}",
                "STEPLINE_KAFKA_PROTOCOL": "SSL",
                "STEPLINE_KAFKA_CERTIFICATE": certificates.own,
            },
            sasl=trust
            | {
                "STEPLINE_KAFKA": f"127.0.0.1:{sasl}",
                "STEPLINE_KAFKA_PROTOCOL": "SASL_SSL",
                "STEPLINE_KAFKA_USER": "worker",
                "STEPLINE_KAFKA_PASSWORD": PASSWORD,
            },
        )
    finally:
        server.child.stop(0)


@pytest.fixture
def secured_redis(tmp_path, certificates):
    """Starts a server, and returns it with the URL of its TLS port and restricted user."""
    with contextlib.ExitStack() as stack:

        def start(*options, program=None):
            (port,) = free_ports(1)
            tls = [
                "--tls-port",
                str(port),
                "--tls-auth-clients",
                "no",
                "--tls-ca-cert-file",
                certificates.ca,
            ]
            tls += ["--tls-cert-file", certificates.own, "--tls-key-file", certificates.own]
            user = ["--user", "worker", "on", f">{PASSWORD}", *REDIS_RIGHTS.split()]
            server = RedisServer(tmp_path / str(port), None, [*tls, *user, *options], program)
            server.start()
            stack.callback(server.child.stop, 0)
            return (
                server,
                f"rediss://worker:{PASSWORD}@127.0.0.1:{port}?ssl_ca_certs={certificates.ca}",
            )

        yield start


@pytest.fixture
async def secured_cluster(secured_redis):
    buses = free_ports(3)
    options = ("--cluster-enabled", "yes", "--tls-cluster", "yes", "--cluster-port")
    nodes = [secured_redis(*options, str(bus)) for bus in buses]
    await form_cluster([server for server, _ in nodes], buses)
    return nodes[0][1]
