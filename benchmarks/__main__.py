"""The benchmarks. Run nothing else on the machine meanwhile."""

import tempfile
import time
from pathlib import Path

import click
import orjson
import psutil
import uvloop

from benchmarks import before, chart, comparisons, limits, privacy, report
from benchmarks.peers import launch
from benchmarks.rig import Figures, running, services
from stepline.operators.local.servers import local_servers

_QUICK = 0.1
# Each with its app.
WORKLOADS = {
    "steps": (comparisons.steps, "steps"),
    "agent": (comparisons.agent, "agent"),
    "lone": (comparisons.lone, "steps"),
    "support": (comparisons.support, "support"),
    "pydantic-ai": (comparisons.pydantic_ai, "benchmarks.workload_pydantic_ai:app"),
    "concurrent": (limits.concurrent, "crowd"),
    "takeover": (limits.takeover, "steps"),
    "storage": (limits.storage, "marked"),
    "growth": (limits.growth, "steps"),
    "waits": (limits.waits, "steps"),
    "conversations": (limits.conversations, "steps"),
    "avro": (limits.avro, "steps"),
    "children": (limits.children, "steps"),
    "many-waits": (limits.many_waits, "steps"),
    "idle": (limits.idle, "fifty"),
    "hot-key": (limits.hot_key, "slow"),
    "one-key": (limits.one_key, "ticks"),
    "two-workers": (limits.two_workers, "steps"),
    "records": (limits.records, "audit"),
    "history": (limits.history, "steps"),
    "inbox": (limits.inbox, "asking"),
    "encryption": (privacy.encryption, "steps"),
    "erasure": (privacy.erasure, "steps"),
    "publish": (limits.publish, "steps"),
}
NAMES = [*WORKLOADS, "before"]


def measure(name: str, url: str, peers: tuple[str, ...], scale: float) -> Figures:
    if name == "before":  # It has two workers, each on servers of its own.
        click.echo(f"{name}: {before.measure.__doc__}", err=True)
        return before.measure(url, scale)
    workload, app = WORKLOADS[name]
    click.echo(f"{name}: {workload.__doc__}", err=True)
    with local_servers() as servers:

        async def on_a_worker() -> Figures:
            async with running(servers, url, app, scale) as rig:
                return await workload(rig)

        found = uvloop.run(on_a_worker())
    if name not in launch.BY_WORKLOAD:
        return found
    for peer in launch.BY_WORKLOAD[name]:
        if peer in peers:
            click.echo(f"  {peer} ...", err=True)
            found[peer] = launch.measure(peer, name, url, scale)
    return report.summary(found) | {"ratios": report.ratios(found)}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option(
    "--peers/--no-peers", "with_peers", default=True, help="Restate, DBOS, LangGraph and Temporal."
)
@click.option(
    "--peer",
    "chosen",
    multiple=True,
    type=click.Choice(launch.PEERS),
    help="Only this peer. Repeatable.",
)
@click.option(
    "--quick",
    is_flag=True,
    help="A tenth of the comparisons, concurrent, one-key, before and publish, "
    "to see that they run. The figures mean little.",
)
@click.option(
    "--chart", "picture", type=click.Path(path_type=Path), help="Draw the comparisons' rates here."
)
@click.option("--json", "as_json", is_flag=True, help="One line of JSON for each workload.")
def benchmarks(
    names: tuple[str, ...],
    with_peers: bool,
    chosen: tuple[str, ...],
    quick: bool,
    picture: Path | None,
    as_json: bool,
) -> None:
    """Measure the named workloads, or all, on local servers with appendfsync always."""
    found, peers = {}, chosen or (launch.PEERS if with_peers else ())
    with tempfile.TemporaryDirectory() as folder, services(Path(folder)) as url:
        for name in names or NAMES:
            psutil.cpu_times_percent()
            started = time.monotonic()
            found[name] = figures = measure(name, url, peers, _QUICK if quick else 1)
            figures |= {"quick": quick, "run_seconds": round(time.monotonic() - started)}
            # On a shared virtual machine, more than a few percent makes the times meaningless.
            figures["cpu_stolen_percent"] = getattr(psutil.cpu_times_percent(), "steal", 0)
            lines = (f"  {key:<28}{orjson.dumps(value).decode()}" for key, value in figures.items())
            click.echo(orjson.dumps({"workload": name} | figures) if as_json else "\n".join(lines))
    if picture := picture or (None if names or quick else Path("docs/benchmarks.svg")):
        picture.write_text(chart.draw({n: f for n, f in found.items() if n in chart.WORKLOADS}))


benchmarks(prog_name="benchmarks/run")
