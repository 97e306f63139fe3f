"""A gateway before a real broker, which enforces the rules of managed services."""

import asyncio
import base64
import hashlib
import hmac
import struct
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

HANDSHAKE, CREATE_TOPICS, AUTHENTICATE, API_VERSIONS = 17, 19, 36, 18
EVENT_HUBS_REQUEST_BYTES = 1_046_528


class Gateway:
    """`accepts` judges the bytes of a SASL login. A broken rule closes the connection."""

    def __init__(self, port, broker_port, accepts):
        self._port, self._broker_port, self._accepts = port, broker_port, accepts
        self._connections = set()
        self.broken, self.largest_request = [], 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for connection in self._connections:
            connection.cancel()

    async def _serve(self, reader, writer):
        self._connections.add(asyncio.current_task())
        replies, broker = await asyncio.open_connection("127.0.0.1", self._broker_port)

        async def relay():
            while data := await replies.read(65536):
                writer.write(data)

        relaying = asyncio.create_task(relay())
        try:
            self.broken.append(await self._until_a_rule_breaks(reader, writer, broker))
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        finally:
            relaying.cancel()
            writer.close()
            broker.close()

    async def _until_a_rule_breaks(self, reader, writer, broker):
        is_known = False
        while True:
            head = await reader.readexactly(4)
            frame = await reader.readexactly(int.from_bytes(head))
            key, version, number, name_size = struct.unpack_from(">hhih", frame)
            body = frame[10 + name_size :]
            self.largest_request = max(self.largest_request, len(frame))
            if key == HANDSHAKE:
                answer = struct.pack(">ihi", number, 0, 1) + body
            elif key == AUTHENTICATE:
                if not (is_known := self._accepts(body[4:].decode())):
                    return "the login"
                answer = struct.pack(">ihhi", number, 0, -1, 0) + bytes(8) * (version > 0)
            elif key != API_VERSIONS and not is_known:
                return "no login"
            elif len(frame) > EVENT_HUBS_REQUEST_BYTES:
                return "Event Hubs' size of a request"
            elif key == CREATE_TOPICS and version < 4:
                return "Confluent Cloud's version for a topic with the default replication"
            else:
                broker.write(head + frame)
                continue
            writer.write(len(answer).to_bytes(4) + answer)


def oauth_fields(login):
    return dict(item.split("=", 1) for item in login.split("\x01")[1:-2])


def is_signed_for_msk(login, secret_key, region):
    """MSK takes a URL that is presigned by AWS Signature Version 4, in URL-safe base64."""
    token = oauth_fields(login)["auth"].removeprefix("Bearer ")
    url = urlsplit(base64.urlsafe_b64decode(token + "==").decode())
    query = dict(parse_qsl(url.query))
    signature, _ = query.pop("X-Amz-Signature"), query.pop("User-Agent")
    scope = f"{query['X-Amz-Date'][:8]}/{region}/kafka-cluster/aws4_request"
    request = ["GET", "/", urlencode(sorted(query.items()), quote_via=quote)]
    request += [f"host:kafka.{region}.amazonaws.com\n", "host", hashlib.sha256().hexdigest()]
    digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
    key = f"AWS4{secret_key}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{query['X-Amz-Date']}\n{scope}\n{digest}"):
        key = hmac.digest(key, part.encode(), "sha256")
    return query["Action"] == "kafka-cluster:Connect" and key.hex() == signature
