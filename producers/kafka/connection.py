"""How every Kafka client of this process connects, as the environment says."""

import asyncio
import re
import ssl
from functools import cache
from typing import Any

from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError

from stepline.schemas import settings
from stepline.schemas.definitions import ToolExecution
from stepline.schemas.definitions.access import Auth, OAuthClient
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import extras, secrets

from . import tuning

_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM")
_MSK_REGION = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com")


def _setting(name: str) -> str:
    return settings.variable(f"STEPLINE_KAFKA_{name}") or ""


def _required(name: str) -> str:
    if not (value := _setting(name)):
        raise SteplineError(f"This way to log in to Kafka needs STEPLINE_KAFKA_{name}. Set it.")
    return value


def _one_of(name: str, choices: tuple[str, ...]) -> str:
    if (value := _setting(name).upper() or choices[0]) not in choices:
        raise SteplineError(f"STEPLINE_KAFKA_{name} must be one of: {', '.join(choices)}.")
    return value


def client_options(servers: str, kind: tuning.Kind = "admin", **own: Any) -> dict[str, Any]:
    """`own` are the caller's settings, of which the environment can replace the harmless ones."""
    protocol = _one_of("PROTOCOL", _PROTOCOLS)
    options = {"bootstrap_servers": servers} | tuning.for_client(kind, servers, own)
    options["security_protocol"] = protocol
    if protocol.endswith("SSL"):
        options["ssl_context"] = _tls(*map(_setting, ("CA", "CERTIFICATE", "PRIVATE_KEY")))
    if protocol.startswith("SASL"):
        options["sasl_mechanism"] = mechanism = _one_of("MECHANISM", _MECHANISMS)
        if mechanism == "AWS_MSK_IAM":
            options["sasl_mechanism"] = "OAUTHBEARER"
            options["sasl_oauth_token_provider"] = _MskTokens(servers)
        elif mechanism == "OAUTHBEARER":
            options["sasl_oauth_token_provider"] = _Tokens()
        else:
            options["sasl_plain_username"] = _required("USER")
            options["sasl_plain_password"] = _required("PASSWORD")
            secrets.remember(options["sasl_plain_password"])
    return options


@cache
def _tls(authority: str, certificate: str, private_key: str) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=authority or None)
        if certificate:
            context.load_cert_chain(certificate, private_key or None, password="")
    except OSError as error:
        raise SteplineError(
            f"Cannot load Kafka's TLS files: {secrets.describe(error)}. STEPLINE_KAFKA_CA, "
            "_CERTIFICATE and _PRIVATE_KEY take the paths of unencrypted PEM files."
        ) from None
    return context


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """Asked for each new connection, so a rotated file or an expired token is picked up."""

    def __init__(self) -> None:
        self._client = None
        self._extensions = tuning.pairs_in("STEPLINE_KAFKA_EXTENSIONS")
        if url := _setting("TOKEN_URL"):
            login = {"client_id": _required("USER"), "client_secret": _required("PASSWORD")}
            self._client = OAuthClient.model_validate({"token_url": url} | login)
        else:
            _required("TOKEN")

    def extensions(self) -> dict[str, str]:
        return self._extensions

    async def token(self) -> str:
        if self._client is None:
            return _required("TOKEN")
        from stepline.schemas.definitions.signatures import CallContext
        from stepline.tools.downstream.credentials import Credentials
        from stepline.tools.downstream.transport import Transport

        transport = Transport()
        try:
            source = Credentials(Auth(client_credentials=self._client), ToolExecution(), transport)
            scope = tuple(_setting("SCOPE").split())
            return (await source.get(CallContext("", "Kafka", 0, "", {}, scope=scope))).token
        finally:
            await transport.aclose()


class _MskTokens(AbstractTokenProvider):  # type: ignore[misc]
    """Signed with whatever credentials the AWS SDK finds."""

    def __init__(self, servers: str) -> None:
        extras.require("aws_msk_iam_sasl_signer", "msk", "AWS_MSK_IAM")
        in_name = _MSK_REGION.search(servers)
        self._region = _setting("REGION") or (in_name[1] if in_name else _required("REGION"))

    async def token(self) -> str:
        from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token

        try:
            token, _ = await asyncio.to_thread(generate_auth_token, self._region)
        except Exception as error:
            reason = f"AWS has no credentials to sign the login with: {secrets.describe(error)}"
            raise KafkaConnectionError(reason) from None
        return str(token)
