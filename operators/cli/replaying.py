"""Commands that run past events again."""

import asyncio
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from . import output
from .decisions import by_option

if TYPE_CHECKING:
    from stepline.operators.replays.selection import Selection
    from stepline.operators.servers import Servers
    from stepline.schemas.definitions import App

Report = dict[str, Any]
_PLACES = "earliest, latest, an offset, a time, or an age such as 7d"
_STATUSES = ["completed", "insufficient_information", "failed", "cancelled"]
_CHANGES_SHOWN = 20
_SAY_EVERY_SECONDS = 2


class _Ticker:
    """Progress on standard error, a line every few seconds."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._said_at, self._said = time.monotonic(), ""

    def __call__(self, what: str, count: int) -> None:
        self._counts[what] += count
        self.say(f"  reading {what}: {self._counts[what]} so far")

    def say(self, line: str) -> None:
        if line != self._said and time.monotonic() - self._said_at > _SAY_EVERY_SECONDS:
            self._said_at, self._said = time.monotonic(), line
            click.echo(output.shown(line), err=True)


@click.command()
@output.app_argument
@click.option(
    "--mode",
    type=click.Choice(["recover", "rerun", "shadow"]),
    required=True,
    help="What to run, as described above.",
)
@click.option("--from", metavar="PLACE", help=f"The first event: {_PLACES}.")
@click.option(
    "--to", metavar="PLACE", help="The last event, in the same forms. By default, the latest."
)
@click.option("--agent", help="Only this agent. By default, each agent of the app.")
@click.option("--topic", help="Only this topic.")
@click.option(
    "--partition",
    "partitions",
    type=int,
    multiple=True,
    help="Only this partition. May be repeated.",
)
@click.option("--key", help="Only events with this key.")
@click.option(
    "--status", type=click.Choice(_STATUSES), help="Only tasks that ended with this status."
)
@click.option(
    "--rate",
    type=click.FloatRange(min=0.01),
    default=50,
    show_default=True,
    help="How many tasks to start each second.",
)
@click.option(
    "--send-writes",
    is_flag=True,
    help="Leave new writes to their tool's own approval. By default a rerun asks a person about "
    "each.",
)
@click.option("--rebuild", is_flag=True, help="Rebuild Redis even if no loss has been noticed.")
@click.option("--version", help="The agent's version for a shadow run, if it is not that of APP.")
@click.option(
    "--fail-on-change",
    is_flag=True,
    help="Exit with 1 if a shadow run finds a change, or compares no task.",
)
@click.option("--plan", "only_plan", is_flag=True, help="Print the plan, and do nothing.")
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@click.option("--detach", is_flag=True, help="Do not wait for the replay to end.")
@by_option
@output.json_option
def replay(
    app: "App", only_plan: bool, yes: bool, detach: bool, by: str, as_json: bool, **options: Any
) -> None:
    """Run a range of past events again on the workers.

    The command prints a plan, asks, and hands the work to the running workers. It moves no offset
    and stops no group. The replay goes on if the command is killed. The modes are:

    \b
    recover  Run the events that have no outcome. If Redis has lost
             data, rebuild it first.
    rerun    Run every task again with today's definition, as a new
             generation.
    shadow   Run finished tasks on their recorded replies, call only
             the model, and report the differences.
    """
    from stepline.operators.replays.selection import Selection
    from stepline.operators.trials.simulation import agent_name

    must_match = options.pop("fail_on_change")
    chosen = Selection.model_validate(options)
    if (must_match or chosen.version) and chosen.mode != "shadow":
        raise click.UsageError("--fail-on-change and --version go with --mode shadow.")
    if must_match and (detach or only_plan):
        raise click.UsageError("--fail-on-change needs the result, so no --detach or --plan.")
    names = [agent_name(app, chosen.agent)] if chosen.agent else list(app.agents)

    def agrees(plan: Report) -> bool:
        _print_plan(plan, as_json)
        has_work = plan["to_run"] or plan["rebuilds_redis"]
        return not only_plan and (
            yes or not has_work or click.confirm("Go ahead?", err=True, abort=True)
        )

    async def work(servers: "Servers") -> list[Report]:
        started = [await _start(servers, app, name, chosen, agrees, by) for name in names]
        for report in started if not detach else ():
            if report["replay"]:
                report["replay"] = await _follow(servers, report["replay"]["id"], as_json)
        return started

    reports = output.with_servers(work)
    if as_json:
        click.echo(output.to_json(reports))
    replays = [report["replay"] for report in reports if report["replay"]]
    counts = sum((Counter(found["counts"]) for found in replays), Counter[str]())
    if must_match and not (counts["changed"] or counts["unchanged"]):
        raise click.ClickException("No task was compared, so nothing is known to be unchanged.")
    is_cancelled = any(found["state"] == "cancelled" for found in replays)
    sys.exit(is_cancelled or bool(must_match and counts["changed"]))


async def _start(
    servers: "Servers", app: "App", name: str, chosen: "Selection", agrees: Any, by: str
) -> Report:
    from stepline.operators.replays import launching, planning

    async with planning.planned(servers, app, name, chosen, _Ticker()) as plan:
        report: Report = {"plan": plan.report(), "rebuilt": None, "replay": None}
        if not agrees(report["plan"]):
            return report
        report["rebuilt"], replay_id = await plan.carry_out(by)
    if (rebuilt := report["rebuilt"]) is not None:
        how = f"({_counted(rebuilt)})" if rebuilt else "by a worker"
        click.echo(
            f"Redis is rebuilt {how}, and the workers go on. A write that was "
            "under way may now need a person: see `stepline approvals list`.",
            err=True,
        )
    if replay_id:
        click.echo(
            f"Replay {replay_id} runs on the workers, and goes on if this command ends.", err=True
        )
    return report | {"replay": replay_id and await launching.one(servers, replay_id)}


def _counted(counts: Report) -> str:
    return (
        ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items() if count)
        or "nothing"
    )


def _print_plan(plan: Report, to_stderr: bool) -> None:
    lines = [f"Plan for {plan['agent']}, mode {plan['mode']}:"]
    lines += [f"  Version {plan['version']} is compared."] * bool(plan["version"])
    if plan["rebuilds_redis"]:
        lines.append("  Redis has lost data, and is first rebuilt from the agent's topics.")
        lines += [
            f"  {count:>8}  {name.replace('_', ' ')}" for name, count in plan["to_restore"].items()
        ]
        if plan["ranges"]:
            lines.append("  Its unfinished tasks go on, and are also listed below as 'no outcome'.")
    lines += ["  {topic}:{partition}, offsets {from} to {to}".format_map(r) for r in plan["ranges"]]
    lines += [
        f"  {e['count']:>8}  {e['kind'].replace('_', ' '):<16} {e['fate']}" for e in plan["events"]
    ]
    lines += [f"  Warning: {warning}" for warning in plan["warnings"]]
    if plan["to_run"]:
        tokens, cost = plan["estimated_tokens"], output.money(plan["estimated_cost"])
        tokens = "an unknown number of" if tokens is None else f"about {tokens}"
        lines.append(f"  {plan['to_run']} tasks, {tokens} tokens, cost {cost}.")
        lines.append(f"  {plan['writes']}")
    elif plan["mode"] == "recover" and not (plan["ranges"] or plan["rebuilds_redis"]):
        lines.append("  Redis needs no rebuild. To run past events too, see --from.")
    elif plan["ranges"] or not plan["rebuilds_redis"]:
        lines.append(
            "  No event needs to run." if plan["ranges"] else "  No event is selected; see --from."
        )
    click.echo("\n".join(lines), err=to_stderr)


async def _follow(servers: "Servers", replay_id: str, as_json: bool) -> Report:
    from stepline.operators import overview
    from stepline.operators.replays import launching

    ticker, done, moved_at = _Ticker(), 0, time.monotonic()
    while (found := await launching.one(servers, replay_id))["state"] == "running":
        why = ""
        if found["done"] > done:
            done, moved_at = found["done"], time.monotonic()
        elif time.monotonic() - moved_at > _SAY_EVERY_SECONDS:
            agents = await overview.of_agents(servers)
            why = " ".join(r for a in agents if a["agent"] == found["agent"] for r in a["held_up"])
            why = " ".join(found["held_up"]) or why
        ticker.say(f"  {done} of {found['total']} done. {why}".rstrip())
        await asyncio.sleep(0.25)
    return await _show(servers, replay_id, as_json)


async def _show(servers: "Servers", replay_id: str, as_json: bool) -> Report:
    from stepline.operators.replays import launching

    found = await launching.one(servers, replay_id)
    changed = found["counts"].get("changed", 0)
    found["changes"] = await launching.changes(
        servers, replay_id, 0, changed if as_json else _CHANGES_SHOWN
    )
    if as_json:
        return found
    for change in found["changes"]:
        click.echo(f"\n{output.shown(change['event_id'])}  {change['task_id']}")
        sides = [
            [f"  {n}", side, output.shown(change[side][n], 300)]
            for n in change["differs"]
            for side in ("before", "after")
        ]
        output.print_table(
            [
                *sides,
                *(["  not recorded", "", output.shown(call, 300)] for call in change["unrecorded"]),
            ]
        )
    if changed > _CHANGES_SHOWN:
        click.echo(f"\n... and {changed - _CHANGES_SHOWN} more; --json has all.")
    click.echo(
        f"\n{found['state'].capitalize()}, {found['done']} of {found['total']}: "
        f"{_counted(found['counts'])}."
    )
    for side, used in (found["usage"] or {}).items():
        tokens = used.get("input_tokens", 0) + used.get("output_tokens", 0)
        click.echo(f"{side.capitalize()}: {tokens} tokens, cost {output.money(used['cost'])}.")
    return found


replays = output.listing_group("replays", "List, follow and cancel replays.")


@replays.command("list")
@output.json_option
def list_replays(as_json: bool) -> None:
    """List the latest replays."""
    from stepline.operators.replays import launching

    found = output.unless_json(output.with_servers(launching.latest), as_json, "No replays.")
    output.print_columns(found, ["id", "mode", "state", "done", "total", "by", "started_at"])


@replays.command()
@click.argument("replay_id")
@click.option("--follow", is_flag=True, help="Wait for the replay to end.")
@output.json_option
def show(replay_id: str, follow: bool, as_json: bool) -> None:
    """Show the counts of REPLAY_ID, and what a shadow run found."""
    found = output.with_servers(
        lambda servers: (_follow if follow else _show)(servers, replay_id, as_json)
    )
    return click.echo(output.to_json(found)) if as_json else None


@replays.command()
@click.argument("replay_id")
@by_option
def cancel(replay_id: str, by: str) -> None:
    """Start no more tasks of REPLAY_ID. Those that have begun go on."""
    from stepline.operators.replays import launching

    output.with_servers(lambda servers: launching.cancel(servers, replay_id, by))
    click.echo("Cancelled. Tasks of its present batch go on.")
