import contextlib

import pytest

from stepline.schemas.errors import NoReply, TooLateToSend, Unavailable
from stepline.tools.downstream.transport import Transport, build_request
from tests.support.world import DROP


@pytest.fixture
async def write(world):
    async def send(method="PUT", last_check=lambda: None, **options):
        request = build_request(method, f"{world.url}/write", {}, b"{}", 5)
        return await transport.send_once(request, last_check, 5, 1000, **options)

    async with contextlib.aclosing(Transport()) as transport:
        yield send


@pytest.mark.parametrize("method", ["PUT", "DELETE", "POST"])
@pytest.mark.parametrize("may_resend", [False, True])
async def test_a_write_whose_connection_breaks_is_not_repeated(world, write, method, may_resend):
    world.routes["write"] = {}
    await write(method, may_resend=may_resend)
    world.routes["write"] = DROP
    with pytest.raises(NoReply):
        await write(method, may_resend=may_resend)
    assert len(world.received) == 2


@pytest.mark.parametrize("may_resend", [False, True])
async def test_only_a_write_that_may_be_resent_keeps_its_connection(world, write, may_resend):
    def too_late():
        raise TooLateToSend

    world.routes["write"] = {}
    await write(may_resend=may_resend)
    with pytest.raises(TooLateToSend):
        await write(last_check=too_late, may_resend=may_resend)
    (request,) = world.received
    assert (request.headers.get("connection") == "close") != may_resend


@pytest.mark.parametrize(
    ("url", "value"), [("http://a.test", "a secret\n"), ("http://user:secret@a.test", "token")]
)
def test_a_request_that_cannot_be_sent_is_refused_before_it_connects(url, value):
    with pytest.raises(Unavailable) as raised:
        build_request("POST", url, {"Authorization": value}, None, 5)
    assert "secret" not in str(raised.value)
