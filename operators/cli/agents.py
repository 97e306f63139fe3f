"""Commands about whole agents: how they are doing, pausing them, and what they cost."""

from typing import Any

import click

from . import output
from .decisions import by_option

_ROWS_SHOWN = 15


agents = output.listing_group("agents", "Look at agents, and pause or resume them.")


@agents.command("list")
@output.json_option
def list_agents(as_json: bool) -> None:
    """List each agent's lag, tasks and workers, and what holds it up."""
    found = output.unless_json(
        output.with_client(lambda client: client.agents()), as_json, "No agent has run here yet."
    )
    columns = ["agent", "lag", "last_minute", "running", "waiting", "asking", "failed", "workers"]
    output.print_columns([agent | {"workers": len(agent["workers"])} for agent in found], columns)
    for agent in found:
        for reason in agent["held_up"]:
            click.echo(output.shown(f"{agent['agent']}: {reason}"))
        for worker in (worker for worker in agent["workers"] if worker["clock_skew_seconds"]):
            skew = f"{worker['clock_skew_seconds']:+.0f} s off Redis's. Run NTP on both."
            click.echo(output.shown(f"{agent['agent']}: the clock of {worker['name']} is {skew}"))


@agents.command()
@click.argument("agent")
@click.option("--reason", default="", help="Why, as `stepline agents` and the console will show.")
@by_option
def pause(agent: str, reason: str, by: str) -> None:
    """Pause AGENT on all workers.

    The workers stop within about a second, once their calls in flight have been journaled.
    """
    output.with_client(lambda client: client.pause(agent, by=by, reason=reason))
    click.echo(f"Workers stop within about a second. Undo with: stepline agents resume {agent}")


@agents.command()
@click.argument("agent")
@by_option
def resume(agent: str, by: str) -> None:
    """Let the paused AGENT go on."""
    output.with_client(lambda client: client.resume(agent, by=by))
    click.echo("Workers go on within about a second.")


@agents.command()
@click.argument("agent")
@click.argument("position", metavar="TOPIC:PARTITION:OFFSET")
@by_option
def skip(agent: str, position: str, by: str) -> None:
    """Give up a damaged batch that holds up a partition.

    `stepline agents` gives the TOPIC:PARTITION:OFFSET at which AGENT stands. Sound records are
    never skipped, and a dead letter names the range that was given up.
    """
    skipped = output.with_client(lambda client: client.skip(agent, position, by=by))
    click.echo(
        "Offsets {from} to {to} of {topic}:{partition} are skipped within a few seconds, and leave "
        "a dead letter.".format_map(skipped)
    )


@click.command()
@click.option("--days", type=int, default=7, show_default=True, help="How many UTC days, up to 45.")
@click.option("--agent", help="Only this agent.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@output.json_option
def costs(as_csv: bool, as_json: bool, **options: Any) -> None:
    """Report tokens and money, against as many days before.

    The report is by agent, task type, tenant, model and tool. A task counts on the UTC day on which
    it ends. Only `--json` and `--csv` give every row.
    """
    from stepline.operators.costs import as_csv as to_csv

    report = output.with_client(lambda client: client.costs(**options))
    if as_csv or as_json:
        return click.echo(to_csv(report) if as_csv else output.to_json(report), nl=as_json)
    total = _row(report["total"])
    click.echo(
        f"{report['from']} to {report['to']}: {total['tasks']} tasks, "
        f"{total['tokens']} tokens, cost {total['cost']}."
    )
    click.echo(f"The days before: {total['tokens_before']} tokens, cost {total['cost_before']}.")
    for dimension, rows in report["by"].items():
        if any(row["name"] for row in rows):
            columns = [
                "model_calls" if dimension == "model" else "tasks",
                "input_tokens",
                "cached_tokens",
            ]
            columns += ["output_tokens", "tokens_before", "cost", "cost_before"]
            if dimension == "tool":
                columns = ["tool_calls", "calls_before", "result_bytes", "largest_result_bytes"]
            click.echo()
            output.print_columns(
                [_row(r) | {dimension: r["name"]} for r in rows[:_ROWS_SHOWN]],
                [dimension, *columns],
            )
            if len(rows) > _ROWS_SHOWN:
                click.echo(f"... and {len(rows) - _ROWS_SHOWN} more; --csv has all.")
    notes = {
        "Wordiest task types": [
            f"{r['task_type']} ({r['tokens_per_task']} tokens a task)" for r in report["wordiest"]
        ],
        "Largest results": [f"{r['tool']} ({r['bytes']} bytes)" for r in report["largest_results"]],
        "Without a price (set the model's `prices`)": [
            r["name"] for r in report["by"]["model"] if r["cost"] is None
        ],
        "Model calls lost in a crash or a timeout, which may have been charged": [
            str(n) for n in [total["lost_calls"]] if n
        ],
    }
    click.echo(
        "".join(
            f"\n{title}: {output.shown(', '.join(items))}."
            for title, items in notes.items()
            if items
        )
    )


def _row(row: dict[str, Any]) -> dict[str, Any]:
    before = row["before"]
    return row | {
        "tokens": row["input_tokens"] + row["output_tokens"],
        "tokens_before": before["input_tokens"] + before["output_tokens"],
        "calls_before": before["tool_calls"],
        "cost": output.money(row["cost"]),
        "cost_before": output.money(before["cost"]),
    }
