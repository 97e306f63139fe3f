"""Commands that start something: a worker, local servers, ingest, the console, the demo."""

import asyncio
import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stepline.schemas.errors import SteplineError

from .output import app_argument, json_option, to_json

if TYPE_CHECKING:
    from stepline.schemas.definitions import App

_PORT = click.IntRange(1, 65535)
host_option = click.option(
    "--host", default="127.0.0.1", show_default=True, help="The address to listen on."
)


def _stop_on_signal() -> asyncio.Event:
    """The first SIGTERM or SIGINT sets the event. A second one ends the process at once."""
    stop = asyncio.Event()

    def on_signal() -> None:
        if stop.is_set():
            os._exit(1)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    return stop


def _interrupt_on_signal() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)


@click.command()
@click.argument("app")
@click.option(
    "--reload",
    is_flag=True,
    help="Restart the worker when a .py, .yaml or .json file changes in the app's folder.",
)
@click.option("--agent", "only", multiple=True, help="Run only this agent. May be repeated.")
@host_option
@click.option("--port", type=_PORT, help="Serve /metrics, /livez and /readyz on this port.")
@click.option(
    "--only-shadow", is_flag=True, help="Take no events, and only serve this app's shadow runs."
)
@click.option(
    "--processes",
    type=click.IntRange(1, 256),
    default=1,
    help="Run this many workers, one for each core. One that crashes is started again.",
)
def run(
    app: str,
    reload: bool,
    only: tuple[str, ...],
    host: str,
    port: int | None,
    only_shadow: bool,
    processes: int,
) -> None:
    """Run a worker for the app's agents.

    Start more workers to share the topics' partitions. On SIGTERM or Ctrl-C, a worker finishes its
    calls in flight, hands its tasks to the others and exits. A second signal ends it at once.
    """
    import gc

    import uvloop

    from stepline.consumers.worker import run_shadow_worker, run_worker
    from stepline.operators import processes as several
    from stepline.schemas.definitions import load_app

    if reload:
        return asyncio.run(_run_reloading(app))
    listen = (host, port) if port else None
    if socket := os.environ.pop(several.SOCKET_VARIABLE, None):
        listen = listen and (socket, 0)
    elif processes > 1:
        sys.exit(asyncio.run(several.run(sys.argv[1:], processes, listen)))
    loaded = load_app(app)
    for name in set(only) - loaded.agents.keys():
        raise SteplineError(f"The app has no agent '{name}'. It has: {', '.join(loaded.agents)}.")

    async def work() -> None:
        names, stop = only or list(loaded.agents), _stop_on_signal()
        if socket:
            several.stop_with_parent(stop.set)
        if only_shadow:
            await run_shadow_worker(loaded, names, stop)
        else:
            await run_worker(loaded, names, stop, listen)
        # A tool's thread that outlived drain_seconds would otherwise keep the process alive.
        sys.stdout.flush()
        os._exit(0)

    # Modules never become garbage, so collections need not walk them.
    gc.freeze()
    return uvloop.run(work())


async def _run_reloading(app: str) -> None:
    from stepline.operators.reloading import run_reloading

    arguments = [argument for argument in sys.argv[1:] if argument != "--reload"]
    folder = Path(app).resolve().parent if Path(app).is_file() else Path.cwd()
    await run_reloading(arguments, [folder], _stop_on_signal())


@click.command()
@click.option(
    "--data",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Keep topics and journals in this folder. By default nothing is kept.",
)
@click.option("--kafka-port", type=_PORT, help="Kafka's port. By default, a free one.")
@click.option("--redis-port", type=_PORT, help="Redis's port. By default, a free one.")
@click.option("--registry", is_flag=True, help="Also run a schema registry. It keeps nothing.")
@json_option
def dev(
    data: Path | None, kafka_port: int | None, redis_port: int | None, registry: bool, as_json: bool
) -> None:
    """Run real Kafka and Redis on this machine until interrupted.

    The servers listen on loopback, and the command prints their addresses. It uses `redis-server`,
    `java` and `mvn` from PATH. With the extra `local`, it fetches those that are missing.
    """
    from stepline.operators.local.registry import local_registry
    from stepline.operators.local.servers import local_servers

    if registry and data:
        raise click.UsageError("The registry would forget the schemas of the records in --data.")
    _interrupt_on_signal()
    click.echo("Starting Kafka and Redis ...", err=True)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        up = stack.enter_context(local_servers(data, kafka_port, redis_port))
        variables, children = up.environment, [up.kafka.child, up.redis.child]
        addresses = {"kafka": up.kafka.address, "redis": up.redis.url}
        if registry:
            server = stack.enter_context(local_registry(up.folder / "registry"))
            variables["STEPLINE_SCHEMA_REGISTRY"] = addresses["registry"] = server.url
            children.append(server.child)
        exports = "\n".join(f"export {name}={value}" for name, value in variables.items())
        click.echo(to_json(addresses) if as_json else exports)
        click.echo("Ready. Ctrl-C stops them.", err=True)
        while True:
            for child in children:
                child.check_alive()
            time.sleep(0.5)


@click.command()
@app_argument
@host_option
@click.option("--port", type=_PORT, default=8080, show_default=True, help="The port to listen on.")
def ingest(app: "App", host: str, port: int) -> None:
    """Receive webhooks and job callbacks, and copy streams to topics.

    Webhooks arrive at `POST /webhooks/NAME`, and callbacks at `POST /jobs/TOOL`. The topics must
    exist. Put TLS in front of this server.
    """
    import uvloop

    from stepline.producers.ingest.server import run_ingest

    async def serve() -> None:
        await run_ingest(app, host, port, _stop_on_signal())

    uvloop.run(serve())


@click.command()
@app_argument
@host_option
@click.option("--port", type=_PORT, default=8090, show_default=True, help="The port to listen on.")
def console(app: "App", host: str, port: int) -> None:
    """Serve the web console and its API.

    Unless the app lists `console.users`, the command prints a link with a token that has every
    right.
    """
    from stepline.operators.client import Client
    from stepline.operators.console.server import serving
    from stepline.schemas.support import logs
    from stepline.state.vault.master import MasterKeys

    logs.withhold_data(bool(MasterKeys()))

    async def serve() -> None:
        async with Client() as client, serving(app, client, host, port) as address:
            stop = _stop_on_signal()
            click.echo(f"The console is at {address}")
            await stop.wait()

    asyncio.run(serve())


@click.command()
@click.option(
    "--events",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Your own tickets: a .csv, .tsv, .jsonl or .json file with a `text` field.",
)
@click.option("--model", help="A real model, as VENDOR:MODEL, in place of the stand-in.")
@click.option("--base-url", help="The server of --model. Its key, if any, is in MODEL_KEY.")
@click.option("--console", is_flag=True, help="Serve the console, and stay up until interrupted.")
@json_option
def demo(as_json: bool, **options: Any) -> None:
    """Kill a worker mid-task, and check that nothing is lost or doubled.

    The demo starts its own Kafka and Redis, a small help desk and two workers. It approves a
    refund, and kills that worker while the reply is on its way. The exit status is 1 if an event
    was lost, a finished step was repeated or a write was applied twice, or if the run was over
    before any kill.
    """
    from stepline.operators.demo.story import run_demo

    _interrupt_on_signal()
    is_clean = run_demo(
        lambda line: click.echo(line, err=as_json),
        lambda verdict: click.echo(to_json(verdict) if as_json else verdict.table()),
        **options,
    )
    sys.exit(not is_clean)


COMMANDS = (run, dev, ingest, console, demo)
