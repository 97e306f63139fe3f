import json
import signal

import psutil

from stepline.operators.local.processes import free_ports
from tests.support.apps import app
from tests.support.handlers import echo
from tests.support.waiting import until

APP = app(handler=f"{echo.__module__}:echo")


def workers_of(parent):
    return psutil.Process(parent.process.pid).children()


def have_ended(workers):
    return all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers)


async def test_workers_share_one_port_are_started_again_and_drain_together(stage):
    await stage.create_topic(2)
    parent, url = await stage.serve("run", APP, "--processes", 2)

    async def is_ready():
        return (await stage.http.get(f"{url}/readyz")).is_success

    await until(is_ready)
    await stage.publish(*range(20), key=str)
    await stage.outcomes(20)
    metrics = (await stage.http.get(f"{url}/metrics")).text
    assert metrics.count("# TYPE process_cpu_seconds_total counter") == 1
    assert all(f'process_cpu_seconds_total{{process="{n}"}}' in metrics for n in (1, 2))

    workers_of(parent)[0].kill()
    await parent.logs("worker ended")
    assert not await is_ready()
    assert (await stage.http.get(f"{url}/livez")).is_success
    await parent.logs("started", 3)
    workers = workers_of(parent)
    workers[0].terminate()  # As systemd does, beside the parent.
    assert await parent.terminate() == 0
    assert (len(parent.lines("stopped")), have_ended(workers)) == (2, True)


async def test_workers_do_not_outlive_their_parent(stage):
    await stage.create_topic()
    parent = stage.command("run", stage.app_file(APP), "--processes", 2)
    await parent.logs("started", 2)
    workers = workers_of(parent)
    parent.signal(signal.SIGKILL)
    await until(lambda: have_ended(workers))


async def test_a_mistake_in_the_app_ends_them_all(stage):
    (stage.folder / "bad.json").write_text(json.dumps({"agents": {}}))
    code, _, errors = await stage.cli("run", "bad.json", "--processes", 2, "--port", *free_ports(1))
    assert (code, "bad.json" in errors) == (1, True)
