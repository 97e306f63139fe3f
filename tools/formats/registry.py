"""A client of a Confluent-compatible schema registry. Whatever fails in it is an outage."""

import asyncio
import contextlib
import subprocess
from typing import Any
from urllib.parse import quote

import httpx

from stepline.schemas import formats, settings
from stepline.schemas.errors import DefinitionError, RegistryUnavailable, SteplineError
from stepline.schemas.formats import Codec, Source
from stepline.schemas.support import exact_json, secrets
from stepline.schemas.wire.framing import SchemaId
from stepline.tools.downstream.logins import Login
from stepline.tools.downstream.transport import proxy_for

VARIABLE = "STEPLINE_SCHEMA_REGISTRY"
_SECONDS = 10
_MOST_REFERENCES = 200
_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
# No such subject, version or schema. Any other 404 may come from a wrong URL.
_ABSENT = (40401, 40402, 40403)
_FIXES = {
    401: f"Check {VARIABLE}_USER and _PASSWORD, or _TOKEN",
    403: "Give its user the right to this subject",
    404: f"Check the path in {VARIABLE}",
    409: "The schema is not compatible with the subject's earlier versions",
    422: "It does not accept the schema",
}


class Registry:
    def __init__(self, urls: str) -> None:
        self._login = Login(VARIABLE, "the schema registry")
        self._urls = [_checked(url.strip()) for url in urls.split(",")]
        self._tls = self._login.tls()

    @classmethod
    def if_set(cls) -> "Registry | None":
        urls = (settings.variable(VARIABLE) or "").strip()
        return cls(urls) if urls else None

    async def check(self) -> None:
        await self._ask("schemas/ids/0")

    async def by_id(self, schema_id: SchemaId) -> Codec | None:
        """Raises ValueError if the schema cannot be used."""
        kind = "ids" if isinstance(schema_id, int) else "guids"
        # Asked for a larger ID, a registry says only that it has no such path.
        is_possible = not isinstance(schema_id, int) or schema_id < 2**31
        found = await self._ask(f"schemas/{kind}/{schema_id}") if is_possible else None
        return None if found is None else await self._compiled(found)

    async def latest(self, subject: str) -> tuple[int, Codec] | None:
        found = await self._ask(f"{_path(subject)}/versions/latest")
        if found is None:
            return None
        codec = await self._compiled(found)
        if type(found.get("id")) is not int or not 0 <= found["id"] < 2**32:
            raise RegistryUnavailable(f"the schema registry gives no ID for {subject}")
        return found["id"], codec

    async def has(self, subject: str) -> bool:
        return bool(await self._ask(f"{_path(subject)}/versions?deleted=true"))

    async def find(self, subject: str, source: Source, *, register: bool) -> dict[str, Any] | None:
        """Its `id` and `version`. Looking first needs no right to write."""
        references = []
        for name, referred in source.references.items():
            if (found := await self.find(name, referred, register=register)) is None:
                return None
            references.append({"name": name, "subject": name, "version": found["version"]})
        body = {"schema": source.text, "schemaType": source.kind, "references": references}
        if (found := await self._ask(_path(subject), body)) is None and register:
            try:
                await self._ask(f"{_path(subject)}/versions", body)
            except RegistryUnavailable:  # Of two clients that add one text at once, one may fail.
                await self._ask(f"{_path(subject)}/versions", body)
            if (found := await self._ask(_path(subject), body)) is None:
                raise RegistryUnavailable(f"the schema registry does not list {subject} yet")
        return dict(found) if found else None

    async def _compiled(self, found: dict[str, Any]) -> Codec:
        source = await self._source(found, {})
        try:
            return await asyncio.to_thread(formats.compiled, source)
        except (DefinitionError, OSError, subprocess.TimeoutExpired) as error:
            # The fault is this machine's, so the records wait for its repair.
            raise RegistryUnavailable(f"a schema cannot be compiled here: {error}") from None

    async def _source(self, found: dict[str, Any], seen: dict[str, Source | None]) -> Source:
        if not (isinstance(found, dict) and isinstance(found.get("schema"), str)):
            raise RegistryUnavailable(f"the schema registry gives no schema. {_FIXES[404]}")
        references, listed = {}, found.get("references") or []
        if not (isinstance(listed, list) and all(map(_is_reference, listed))):
            raise ValueError("its references need a name, a subject and a version each")
        for reference in listed:
            path = f"{_path(reference['subject'])}/versions/{reference['version']}?deleted=true"
            if path not in seen and len(seen) < _MOST_REFERENCES:
                seen[path] = None
                if referred := await self._ask(path):
                    seen[path] = await self._source(referred, seen)
            if (source := seen.get(path)) is None:
                raise ValueError(f"its reference '{reference['name']}' cannot be followed")
            references[reference["name"]] = source
        return Source(found.get("schemaType") or "AVRO", found["schema"], references)

    async def _ask(self, path: str, body: Any = None) -> Any:
        """None if the registry says that there is no such thing."""
        for url in self._urls[:-1]:
            with contextlib.suppress(RegistryUnavailable):
                return await self._ask_at(url, path, body)
        return await self._ask_at(self._urls[-1], path, body)

    async def _ask_at(self, url: httpx.URL, path: str, body: Any) -> Any:
        server, proxy = (
            f"the schema registry at {url.netloc.decode()}",
            proxy_for(url.scheme, url.host),
        )
        try:
            async with (
                asyncio.timeout(_SECONDS),
                httpx.AsyncHTTPTransport(verify=self._tls, proxy=proxy) as transport,
            ):
                request = httpx.Request(
                    "GET" if body is None else "POST",
                    f"{str(url.copy_with(userinfo=b'')).rstrip('/')}/{path}",
                    headers={"accept": _MEDIA_TYPE, "content-type": _MEDIA_TYPE},
                    content=None if body is None else exact_json.dumps(body),
                )
                reply = await transport.handle_async_request(await self._signed(request, url))
                await reply.aread()
        except (httpx.HTTPError, OSError, SteplineError) as error:
            raise RegistryUnavailable(f"cannot reach {server}: {secrets.describe(error)}") from None
        content = None
        with contextlib.suppress(ValueError):
            content = exact_json.loads(reply.content)
        if reply.is_success and isinstance(content, dict | list):
            return content
        if isinstance(content, dict) and content.get("error_code") in _ABSENT:
            return None
        fix = _FIXES.get(reply.status_code, _FIXES[404] if reply.status_code < 400 else "")
        raise RegistryUnavailable(
            f"{server} answers {path} with HTTP {reply.status_code}. {fix}".strip()
        )

    async def _signed(self, request: httpx.Request, url: httpx.URL) -> httpx.Request:
        login = self._login
        if login.setting("TOKEN") or login.setting("TOKEN_URL"):
            request.headers["authorization"] = f"Bearer {await login.token()}"
        elif user := login.setting("USER") or url.username:
            secrets.remember(password := url.password or login.required("PASSWORD"))
            request = next(httpx.BasicAuth(user, password).auth_flow(request))
        return request


def _is_reference(given: Any) -> bool:
    match given:
        case {"name": str(), "subject": str(), "version": int() | str()}:
            return True
    return False


def _checked(text: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        if (url := httpx.URL(text)).scheme in ("http", "https") and url.host:
            return url
    raise SteplineError(f"{VARIABLE} must be a URL, like https://registry:8081.")


def _path(subject: str) -> str:
    return f"subjects/{quote(subject, safe='')}"
