"""Fetches a file by its URL, from allowed hosts only and with no credential."""

import mimetypes
from dataclasses import dataclass, field

import httpx

from stepline.schemas import errors
from stepline.schemas.definitions import ToolExecution
from stepline.schemas.support import hosts
from stepline.schemas.wire import File, files
from stepline.state.runs import Run
from stepline.tools.downstream.breaker import CircuitBreaker
from stepline.tools.downstream.statuses import check_status
from stepline.tools.downstream.transport import Reply, Transport, build_request
from stepline.tools.kinds.http_tool import file_in, following_redirects

UNAVAILABLE = "file_unavailable"
_SECONDS = 60


@dataclass(slots=True)
class Downloads:
    transport: Transport
    allowed: hosts.AllowedHosts
    execution: ToolExecution
    _servers: dict[str, CircuitBreaker] = field(default_factory=dict)

    async def get(self, run: Run, path: str, link: str) -> File:
        """Waits out an outage of the file's server. Raises StepFailed."""
        try:
            url = httpx.URL(hosts.check_url(link))
        except ValueError:
            reason = "A file's address is neither a data: URI nor a URL with http or https."
            raise errors.StepFailed(reason, cause=UNAVAILABLE) from None
        # A link's query is often what grants access to it, so messages leave it out.
        server = url.netloc.decode()
        if url not in self.allowed or url.userinfo:
            reason = f"A file is at {server}, which allowed_hosts does not cover, or needs a login."
            raise errors.StepFailed(reason, cause="host_not_allowed")
        if server not in self._servers:
            self._servers[server] = CircuitBreaker(f"files at {server}", self.execution)
        try:
            return await self._servers[server].call(run, path, lambda: self._attempt(url))
        except (errors.RefusedByServer, errors.Uncertain) as error:
            reason = f"The file {server}{url.path[:200]} cannot be fetched: {error}"
            raise errors.StepFailed(reason, cause=UNAVAILABLE) from None

    async def _attempt(self, link: httpx.URL) -> File:
        async def send(url: httpx.URL) -> Reply:
            connect = self.execution.header_timeout_seconds
            request = build_request("GET", url, {"accept": "*/*"}, None, connect)
            return await self.transport.send(request, _SECONDS, files.MAX_FILE_BYTES)

        try:
            reply, url = await following_redirects(send, link, self.allowed)
            if reply.status in (401, 402):  # No credential was sent, so no wait would help.
                raise errors.RefusedByServer(reply.status)
            check_status(reply.status, reply.headers)
        except errors.ReplyTooLarge:
            raise files.too_large(link.path.rpartition("/")[2]) from None
        except errors.BrokenContract as error:
            raise errors.Uncertain(str(error)) from None
        file = file_in(reply, url)
        promised = mimetypes.guess_type(link.path)[0]
        is_page = file.media_type == "text/html" and promised != "text/html"
        is_text = promised in files.SIGNATURES and file.media_type not in files.SIGNATURES
        if is_page or is_text or not file.data:
            instead = "a web page" if is_page else "other content" if file.data else "nothing"
            raise errors.Uncertain(
                f"{instead} came in its place, as from a login", retry=False, own=True
            )
        return file
