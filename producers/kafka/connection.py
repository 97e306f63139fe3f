"""How every Kafka client of this process connects, as the environment says."""

import asyncio
import re
from typing import Any

from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError

from stepline.schemas.errors import SteplineError
from stepline.schemas.support import extras, secrets
from stepline.tools.downstream.logins import Login

from . import tuning

_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM")
_LOGIN = Login("STEPLINE_KAFKA", "Kafka")
_MSK_REGION = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com")


def _one_of(name: str, choices: tuple[str, ...]) -> str:
    if (value := _LOGIN.setting(name).upper() or choices[0]) not in choices:
        raise SteplineError(f"STEPLINE_KAFKA_{name} must be one of: {', '.join(choices)}.")
    return value


def client_options(servers: str, kind: tuning.Kind = "admin", **own: Any) -> dict[str, Any]:
    """`own` are the caller's settings, of which the environment can replace the harmless ones."""
    protocol = _one_of("PROTOCOL", _PROTOCOLS)
    options = {"bootstrap_servers": servers} | tuning.for_client(kind, servers, own)
    options["security_protocol"] = protocol
    if protocol.endswith("SSL"):
        options["ssl_context"] = _LOGIN.tls()
    if protocol.startswith("SASL"):
        options["sasl_mechanism"] = mechanism = _one_of("MECHANISM", _MECHANISMS)
        if mechanism == "AWS_MSK_IAM":
            options["sasl_mechanism"] = "OAUTHBEARER"
            options["sasl_oauth_token_provider"] = _MskTokens(servers)
        elif mechanism == "OAUTHBEARER":
            options["sasl_oauth_token_provider"] = _Tokens()
        else:
            options["sasl_plain_username"] = _LOGIN.required("USER")
            options["sasl_plain_password"] = _LOGIN.required("PASSWORD")
            secrets.remember(options["sasl_plain_password"])
    return options


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """Asked for each new connection."""

    def __init__(self) -> None:
        self._extensions = tuning.pairs_in("STEPLINE_KAFKA_EXTENSIONS")
        if not _LOGIN.oauth_client():
            _LOGIN.required("TOKEN")

    def extensions(self) -> dict[str, str]:
        return self._extensions

    async def token(self) -> str:
        return await _LOGIN.token()


class _MskTokens(AbstractTokenProvider):  # type: ignore[misc]
    """Signed with whatever credentials the AWS SDK finds."""

    def __init__(self, servers: str) -> None:
        extras.require("aws_msk_iam_sasl_signer", "msk", "AWS_MSK_IAM")
        in_name = _MSK_REGION.search(servers)
        self._region = _LOGIN.setting("REGION") or (
            in_name[1] if in_name else _LOGIN.required("REGION")
        )

    async def token(self) -> str:
        from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token

        try:
            token, _ = await asyncio.to_thread(generate_auth_token, self._region)
        except Exception as error:
            reason = f"AWS has no credentials to sign the login with: {secrets.describe(error)}"
            raise KafkaConnectionError(reason) from None
        return str(token)
