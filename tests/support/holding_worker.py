"""`stepline`, except that a task halts at the point that its event ID names, until SIGUSR1.

An ID looks like `before turn1` or `after delivery`, with an optional `#` and anything after it.
DAYS_AHEAD moves this process's wall clock.
"""

import asyncio
import os
import signal
import time

from stepline.consumers.output.outbox import Outbox
from stepline.operators.cli import main
from stepline.schemas.support.logs import log
from stepline.state.journal.journal import Journal

released = False


def release(*_):
    global released
    released = True


async def halt(event_id, when, point):
    wanted_when, _, wanted_point = event_id.partition("#")[0].partition(" ")
    if when == wanted_when and point.endswith(wanted_point) and not released:
        log.warning("halted", event_id=event_id)
        while not released:
            await asyncio.sleep(0.01)


def halting(method, locate):
    async def wrapper(*args, **kwargs):
        event_id, point = locate(*args)
        await halt(event_id, "before", point)
        result = await method(*args, **kwargs)
        await halt(event_id, "after", point)
        return result

    return wrapper


if __name__ == "__main__":
    Journal.append = halting(Journal.append, lambda j, entry: (j.get("/event").id, entry.path))
    Outbox.outcome = halting(Outbox.outcome, lambda _, event, *__: (event.id, "delivery"))
    signal.signal(signal.SIGUSR1, release)
    real_time, ahead = time.time, float(os.environ.get("DAYS_AHEAD", 0)) * 86_400
    time.time = lambda: real_time() + ahead
    main()
