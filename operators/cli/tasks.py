"""Commands that look at tasks."""

import click

from .decisions import print_request
from .output import (
    json_option,
    print_columns,
    print_table,
    shown,
    unless_json,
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
    """Look at tasks, and signal, cancel, retry or resolve them."""


@tasks.command("list")
@click.option("--agent", help="Only this agent's tasks.")
@click.option("--status", type=click.Choice(_STATUSES), help="Only tasks with this status.")
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    default=50,
    show_default=True,
    help="How many tasks to list.",
)
@json_option
@click.option("--search", metavar="TEXT", help="Only tasks with this event ID, key or trace ID.")
def list_tasks(
    agent: str | None, status: str | None, limit: int, search: str | None, as_json: bool
) -> None:
    """List unfinished tasks, then finished ones, each newest first.

    Finished tasks are listed for `keep_journal_seconds`, and `--search` finds them for
    `deduplicate_seconds`. An event that no worker has started has no task yet.
    """
    if search and (agent or status):
        raise click.UsageError("--search goes without --agent and --status.")
    if search:
        found = with_client(lambda client: client.search(search, limit=limit))
    else:
        found = with_client(lambda client: client.tasks(agent=agent, status=status, limit=limit))
    print_columns(unless_json(found, as_json, "No tasks."), _COLUMNS)
    if len(found) == limit:
        click.echo(f"Showing {limit}; --limit shows more.", err=True)


@tasks.command()
@click.argument("reference", metavar="ID")
@json_option
def show(reference: str, as_json: bool) -> None:
    """Show a task, its journal, and why it is not moving.

    ID is a task ID or an event ID.
    """
    task = unless_json(with_task(reference, lambda client, task_id: client.task(task_id)), as_json)
    from stepline.state.journal import codec

    from . import timeline

    journal, outcome, requests = task.pop("journal"), task.pop("outcome"), task.pop("requests")
    is_erased = task.pop("is_erased")
    task["output"] = outcome and outcome["output"]
    print_table([[name, shown(value, 2000)] for name, value in task.items()])
    why = "it was erased" if is_erased else "it was skipped, or Kafka's retention took it"
    if joined := task["joined_task_id"]:
        why = f"its event joined another task. See `stepline tasks show {joined}`"
    click.echo("" if journal else f"\nIt has no journal: {why}.")
    journal = [entry for entry in journal if not timeline.is_bookkeeping(entry["path"])]
    entries = [codec.from_value(e["kind"], e["value"]) for e in journal]
    rows = zip(journal, (timeline.describe(entry, 120) for entry in entries), strict=True)
    print_table([[e["at"], shown(e["path"].removeprefix("/")), text] for e, text in rows])
    for request in requests:
        print_request(request)


@tasks.command()
@click.argument("reference", metavar="ID")
@json_option
def audit(reference: str, as_json: bool) -> None:
    """List a task's calls, refusals, requests and decisions.

    ID is a task ID or an event ID.
    """
    trail = unless_json(
        with_task(reference, lambda client, task_id: client.audit(task_id)),
        as_json,
        "No call of this task has ended yet.",
    )
    print_columns(
        trail, ["at", "action", "tool", "round", "result", "user", "tenant", "scope", "by"]
    )
