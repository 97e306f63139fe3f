"""Commands that look at tasks."""

import click

from stepline.operators.cli.decisions import print_request
from stepline.operators.cli.output import (
    describe_entry,
    json_option,
    print_columns,
    print_table,
    shown,
    to_json,
    with_client,
    with_task,
)

_STATUSES = [
    *("queued", "ready", "running", "stalled", "waiting"),
    *("completed", "insufficient_information", "failed", "cancelled"),
]
_COLUMNS = ["task_id", "event_id", "status", "step", "owner", "why"]


@click.group()
def tasks() -> None:
    """Look at tasks, and cancel, retry or resolve them."""


@tasks.command("list")
@click.option("--agent", help="Only this agent's tasks.")
@click.option("--status", type=click.Choice(_STATUSES), help="Only tasks with this status.")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True)
@json_option
@click.option("--search", metavar="TEXT", help="Only tasks with this event ID, key or trace ID.")
def list_tasks(
    agent: str | None, status: str | None, limit: int, search: str | None, as_json: bool
) -> None:
    """List unfinished tasks, then finished ones, each newest first."""
    if search and (agent or status):
        raise click.UsageError("--search goes without --agent and --status.")
    found = with_client(
        lambda client: (
            client.search(search, limit=limit)
            if search
            else client.tasks(agent=agent, status=status, limit=limit)
        )
    )
    if as_json:
        return click.echo(to_json(found))
    if not found:
        return click.echo("No tasks.")
    print_columns(found, _COLUMNS)
    if len(found) == limit:
        click.echo(f"Showing {limit}; --limit shows more.", err=True)
    return None


@tasks.command()
@click.argument("reference", metavar="ID")
@json_option
def show(reference: str, as_json: bool) -> None:
    """Show a task and its journal, by task ID or event ID."""
    task = with_task(reference, lambda client, task_id: client.task(task_id))
    if as_json:
        return click.echo(to_json(task))
    journal, outcome, requests = task.pop("journal"), task.pop("outcome"), task.pop("requests")
    task["output"] = outcome and outcome["output"]
    print_table([[name, shown(value, 2000)] for name, value in task.items()])
    click.echo(
        "" if journal else "\nIt has no journal: it was skipped, or Kafka's retention took it."
    )
    print_table(
        [
            [
                e["at"],
                shown(e["path"].removeprefix("/")),
                describe_entry(e["kind"], e["value"], 120),
            ]
            for e in journal
        ]
    )
    for request in requests:
        print_request(request)
    return None


@tasks.command()
@click.argument("reference", metavar="ID")
@json_option
def audit(reference: str, as_json: bool) -> None:
    """List a task's calls, refusals, requests and decisions."""
    trail = with_task(reference, lambda client, task_id: client.audit(task_id))
    if as_json:
        return click.echo(to_json(trail))
    print_columns(
        trail, ["at", "action", "tool", "round", "result", "user", "tenant", "scope", "by"]
    )
    return None if trail else click.echo("No call of this task has ended yet.")
