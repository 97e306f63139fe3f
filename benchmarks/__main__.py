"""The benchmarks. Run nothing else on the machine meanwhile."""

import tempfile
from pathlib import Path

import click
import orjson
import psutil
import uvloop

from benchmarks import chart, comparisons, limits, peers, privacy
from benchmarks.rig import Figures, running, services
from stepline.operators.local.servers import local_servers

# Each with its app, and the runs of one repeat if the peers run it too.
WORKLOADS = {
    "steps": (comparisons.steps, "steps", 1000),
    "agent": (comparisons.agent, "agent", 500),
    "lone": (comparisons.lone, "steps", 100),
    "concurrent": (limits.concurrent, "slow", 0),
    "takeover": (limits.takeover, "steps", 0),
    "storage": (limits.storage, "marked", 0),
    "growth": (limits.growth, "steps", 0),
    "waits": (limits.waits, "steps", 0),
    "conversations": (limits.conversations, "steps", 0),
    "avro": (limits.avro, "steps", 0),
    "children": (limits.children, "steps", 0),
    "many-waits": (limits.many_waits, "steps", 0),
    "idle": (limits.idle, "fifty", 0),
    "hot-key": (limits.hot_key, "slow", 0),
    "one-key": (limits.one_key, "ticks", 0),
    "two-workers": (limits.two_workers, "steps", 0),
    "records": (limits.records, "audit", 0),
    "history": (limits.history, "steps", 0),
    "inbox": (limits.inbox, "asking", 0),
    "encryption": (privacy.encryption, "steps", 0),
    "erasure": (privacy.erasure, "steps", 0),
    "publish": (limits.publish, "steps", 0),
}


def measure(name: str, url: str, with_peers: bool) -> Figures:
    workload, app, runs = WORKLOADS[name]
    click.echo(f"{name}: {workload.__doc__}", err=True)
    with local_servers() as servers:

        async def on_a_worker() -> Figures:
            async with running(servers, url, app) as rig:
                return await workload(rig)

        found = uvloop.run(on_a_worker())
    for peer in peers.PEERS if runs and with_peers else ():
        click.echo(f"  {peer} ...", err=True)
        found[peer] = peers.measure(peer, name, runs=runs, repeats=3, url=url)
    return comparisons.summary(found) if runs else found


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option(
    "--peers/--no-peers", "with_peers", default=True, help="DBOS, LangGraph and Temporal."
)
@click.option(
    "--chart", "picture", type=click.Path(path_type=Path), help="Draw steps and agent here."
)
@click.option("--json", "as_json", is_flag=True, help="One line of JSON for each workload.")
def benchmarks(
    names: tuple[str, ...], with_peers: bool, picture: Path | None, as_json: bool
) -> None:
    """Measure the named workloads, or all, on local servers with appendfsync always."""
    found = {}
    with tempfile.TemporaryDirectory() as folder, services(Path(folder)) as url:
        for name in names or WORKLOADS:
            psutil.cpu_times_percent()
            found[name] = figures = measure(name, url, with_peers)
            # On a shared virtual machine, more than a few percent makes the times meaningless.
            figures["cpu_stolen_percent"] = getattr(psutil.cpu_times_percent(), "steal", 0)
            lines = (f"  {key:<28}{orjson.dumps(value).decode()}" for key, value in figures.items())
            click.echo(orjson.dumps({"workload": name} | figures) if as_json else "\n".join(lines))
    if picture := picture or (None if names else Path("docs/benchmarks.svg")):
        picture.write_text(chart.draw({n: f for n, f in found.items() if n in ("steps", "agent")}))


benchmarks(prog_name="benchmarks/run")
