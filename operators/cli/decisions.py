"""Commands with which a person decides for a task."""

import getpass
import shlex
from typing import Any

import click

from . import output

task_argument = click.argument("task_id")
by_option = click.option(
    "--by",
    default=getpass.getuser,
    show_default="your login name",
    help="The name to record as having done this.",
)
group_option = click.option(
    "--group", help="The group that you speak for, if the request names one."
)
request_option = click.option("--request", help="The request's ID, if the task has made several.")


def print_request(request: dict[str, Any]) -> None:
    target = [request["task_id"], "--request", request["id"]]
    target += ["--group", request["group"]] if request["group"] else []
    if request["kind"] != "unknown_write":
        command = f"stepline approvals approve|reject {shlex.join(target)}"
    else:
        command = f"stepline tasks resolve {shlex.join(target)} --happened RESULT|--did-not-happen"
    earlier = request["queued_count"] - len(request["queued_events"])
    rows: list[list[Any]] = [
        [request["kind"].replace("_", " "), request["tool"] or ""],
        ["  arguments", request["arguments"]],
        ["  data", request["data"]],
        ["  why", request["reason"]],
        ["  event", output.shown(request["event"], 2000)],
        ["  queued behind", f"{earlier} events, then:" if earlier else None],
        *(["  queued behind", output.shown(event, 2000)] for event in request["queued_events"]),
        ["  idempotency key", request["idempotency_key"]],
        ["  asked", request["asked_at"]],
        ["  expires", request["expires_at"]],
        ["  settles", request["settles_at"]],
        ["  decide with", command],
    ]
    click.echo()
    output.print_table([[label, output.shown(value)] for label, value in rows if value is not None])


def _confirm(decision: dict[str, Any], verdict: str, as_json: bool) -> None:
    call = f"{decision['tool']}({output.to_json(decision['arguments'])})"
    call = call if decision["tool"] else "going over the budget"
    click.echo(output.to_json(decision) if as_json else output.shown(f"{verdict}: {call}"))


@click.group()
def approvals() -> None:
    """Decide on writes, replies and budgets that wait for a person."""


@approvals.command("list")
@click.option("--agent", help="Only this agent's requests.")
@output.json_option
def list_requests(agent: str | None, as_json: bool) -> None:
    """List every request that waits for a person, oldest first.

    Each comes with its exact arguments, its event, newer events of the same key, and the command
    that decides it.
    """
    found = output.unless_json(
        output.with_client(lambda client: client.requests(agent=agent)),
        as_json,
        "Nothing waits for a person.",
    )
    for request in found:
        print_request(request)


@approvals.command()
@task_argument
@click.option(
    "--arguments",
    "edits",
    metavar="JSON",
    help="Change these arguments of the write. They are checked again, and the model is told.",
)
@click.option("--data", metavar="JSON", help="The true fields of a reply that is to be confirmed.")
@by_option
@group_option
@request_option
@output.json_option
def approve(task_id: str, edits: str | None, data: str | None, as_json: bool, **who: Any) -> None:
    """Approve a write, confirm a reply, or let a task exceed its budget.

    TASK_ID can also be the ID of the task's event.
    """
    who["data"] = output.parse_json(data, "--data") if data else None
    arguments = output.parse_json(edits, "--arguments") if edits else {}
    if not isinstance(arguments, dict):
        raise click.UsageError("""--arguments takes an object, such as '{"amount": 20}'.""")
    decision = output.with_task(
        task_id, lambda client, task_id: client.approve(task_id, arguments=arguments, **who)
    )
    _confirm(decision, "Approved", as_json)


@approvals.command()
@task_argument
@click.option("--reason", default="", help="What the model is told.")
@by_option
@group_option
@request_option
@output.json_option
def reject(task_id: str, as_json: bool, **options: Any) -> None:
    """Refuse a write, a reply, or more spending.

    TASK_ID can also be the ID of the task's event.
    """
    _confirm(
        output.with_task(task_id, lambda client, task_id: client.reject(task_id, **options)),
        "Rejected",
        as_json,
    )


@click.command()
@task_argument
@click.option(
    "--happened",
    metavar="RESULT",
    help="The write happened. Give its result as JSON, with the fields of the tool's contract.",
)
@click.option("--did-not-happen", is_flag=True, help="The write did not happen, so send it again.")
@by_option
@group_option
@request_option
@output.json_option
def resolve(
    task_id: str, happened: str | None, did_not_happen: bool, as_json: bool, **who: Any
) -> None:
    """Say whether a write with an unknown result happened.

    Look in the tool's own system first. TASK_ID can also be the ID of the task's event.
    """
    if (happened is not None) == did_not_happen:
        raise click.UsageError("Give either --happened RESULT or --did-not-happen.")
    result = None if happened is None else output.parse_json(happened, "--happened")
    who |= {"happened": not did_not_happen, "result": result}
    decision = output.with_task(task_id, lambda client, task_id: client.resolve(task_id, **who))
    _confirm(decision, "Will be sent again" if did_not_happen else "Recorded as done", as_json)


@click.command()
@task_argument
@click.option("--reason", default="", help="Why, as the task's outcome will say.")
@by_option
def cancel(task_id: str, reason: str, by: str) -> None:
    """End a task as cancelled.

    Its calls in flight are journaled first, and no new one begins. A worker must be running to
    publish the outcome. TASK_ID can also be the ID of the task's event.
    """
    output.with_task(task_id, lambda client, task_id: client.cancel(task_id, by=by, reason=reason))
    click.echo("A worker will end the task as cancelled, unless its last step is under way.")


@click.command()
@task_argument
@by_option
def retry(task_id: str, by: str) -> None:
    """Let a task go on from the step that ended it.

    The task must have failed, been cancelled or had insufficient information. It joins the end of
    its key's queue, and its finished steps do not run again. TASK_ID can also be the ID of the
    task's event.
    """
    generation = output.with_task(task_id, lambda client, task_id: client.retry(task_id, by=by))
    click.echo(f"Generation {generation} has joined the end of its key's queue.")


@click.command()
@task_argument
@click.argument("name")
@click.option("--data", metavar="JSON", help="What the task gets. By default, true.")
@by_option
def signal(task_id: str, name: str, data: str | None, by: str) -> None:
    """Send a task a signal.

    The task takes it with `task.wait_for_signal(NAME)`, now or later. TASK_ID can also be the ID of
    the task's event.
    """
    value = None if data is None else output.parse_json(data, "--data")
    output.with_task(task_id, lambda client, task_id: client.signal(task_id, name, value, by=by))
    click.echo("Sent.")


TASK_COMMANDS = (resolve, cancel, retry, signal)
