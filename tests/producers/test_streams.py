import signal

from aiohttp import web

from tests.support.apps import app
from tests.support.feeds import Feed
from tests.support.waiting import until
from tests.support.world import in_turn, status

ECHO = app(handler="tests.support.handlers:echo")


def events(text):
    return web.Response(text=text, content_type="text/event-stream")


async def test_one_replica_holds_a_stream_and_the_next_reports_what_the_source_forgot(stage):
    async with Feed([{}] * 30).served() as feed:
        feed.held_at = 11
        definition = ECHO | {"streams": {"s": {"url": feed.sse_url, "sequence": "event.seq"}}}
        holder, _ = await stage.serve("ingest", definition)

        async def cursor_is_saved():
            return b'"cursor":"10"' in (await stage.client._store.get("stream:s") or b"")

        await until(cursor_is_saved)
        await stage.serve("ingest", definition)
        holder.signal(signal.SIGKILL)
        holder.process.wait()
        feed.held_at, feed.forgotten_before = 99, 20
        (gap,) = await stage.messages(f"{stage.topic}.gaps", 1)
        assert (gap["first_missing"], gap["last_missing"], feed.cursors) == (11, 20, [None, "10"])
        ticks = await stage.messages(stage.topic, 20)
    assert [tick["seq"] for tick in ticks] == [*range(1, 11), *range(21, 31)]


async def test_a_refused_cursor_is_a_gap_and_text_that_is_not_json_is_kept(stage, world):
    first = events(
        '\ufeffid: 1\ndata: [{"n":\ndata: 1.10}, {"n": 2}]\n\ndata: pong\n\n'
        'data: <html>\n\ndata: {"cut'
    )
    world.routes["feed"] = in_turn(first, status(410), lambda _: world.held(events("")))
    stream = {
        "url": f"{world.url}/feed",
        "split": "",
        "ignore": ["pong"],
        "query": {"from": "{cursor}"},
    }
    await stage.serve("ingest", ECHO | {"streams": {"s": stream}})
    await until(lambda: len(world.received) == 3)
    (gap,) = await stage.messages(f"{stage.topic}.gaps", 1)
    assert ("HTTP 410" in gap["reason"], gap["after_cursor"]) == (True, "1")
    assert [dict(request.query) for request in world.received] == [{}, {"from": "1"}, {}]
    assert [r.value for r in await stage.records(stage.topic)] == [
        b'{"n":1.10}',
        b'{"n":2}',
        b"<html>",
    ]


async def test_equal_trades_are_two_events_and_a_filtered_number_is_no_gap(stage, world):
    ticks = "".join(f'id: {n}\ndata: {{"seq": {n}}}\n\n' for n in (1, 2, 3, 1, 4))
    for name, text in (("trades", 'id: 1\ndata: [{"n": 1}, {"n": 1}]\n\n'), ("ticks", ticks)):
        world.routes[name] = in_turn(events(text), events(text), lambda _: world.held(events("")))
    streams = {
        "trades": {"url": f"{world.url}/trades", "split": ""},
        "ticks": {"url": f"{world.url}/ticks", "sequence": "event.seq", "filter": "event.seq != 2"},
    }
    await stage.serve("ingest", ECHO | {"streams": streams})
    await stage.messages(stage.topic, 12)
    ids = {dict(record.headers)["stepline-event-id"] for record in await stage.records(stage.topic)}
    assert (len(ids), await stage.records(f"{stage.topic}.gaps")) == (2 + 3, [])
