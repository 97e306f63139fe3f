"""TLS and tokens for Kafka and the schema registry, from variables that share a prefix."""

import ssl
from functools import cache

from stepline.schemas import settings
from stepline.schemas.definitions import ToolExecution
from stepline.schemas.definitions.access import Auth, OAuthClient
from stepline.schemas.definitions.signatures import CallContext
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import secrets


class Login:
    def __init__(self, prefix: str, server: str) -> None:
        self._prefix = prefix
        self._server = server

    def setting(self, name: str) -> str:
        return settings.variable(f"{self._prefix}_{name}") or ""

    def required(self, name: str) -> str:
        if not (value := self.setting(name)):
            needed = f"{self._prefix}_{name}"
            raise SteplineError(f"This way to log in to {self._server} needs {needed}. Set it.")
        return value

    def tls(self) -> ssl.SSLContext:
        try:
            return _tls(*map(self.setting, ("CA", "CERTIFICATE", "PRIVATE_KEY")))
        except OSError as error:
            raise SteplineError(
                f"Cannot load {self._server}'s TLS files: {secrets.describe(error)}. "
                f"{self._prefix}_CA, _CERTIFICATE and _PRIVATE_KEY take the paths of unencrypted "
                "PEM files."
            ) from None

    def oauth_client(self) -> OAuthClient | None:
        if not (url := self.setting("TOKEN_URL")):
            return None
        login = {"client_id": self.required("USER"), "client_secret": self.required("PASSWORD")}
        return OAuthClient.model_validate({"token_url": url} | login)

    async def token(self) -> str:
        """Read or fetched each time, so that a rotated file or an expired token is picked up."""
        if (client := self.oauth_client()) is None:
            return self.required("TOKEN")
        from .credentials import Credentials
        from .transport import Transport

        transport = Transport()
        try:
            source = Credentials(Auth(client_credentials=client), ToolExecution(), transport)
            scope = tuple(self.setting("SCOPE").split())
            return (await source.get(CallContext("", self._server, 0, "", {}, scope=scope))).token
        finally:
            await transport.aclose()


@cache
def _tls(authority: str, certificate: str, private_key: str) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=authority or None)
    if certificate:
        context.load_cert_chain(certificate, private_key or None, password="")
    return context
