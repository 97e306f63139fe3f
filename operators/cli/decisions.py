"""Commands with which a person decides for a task."""

import getpass
import shlex
from typing import Any

import click

from . import output

task_argument = click.argument("task_id")
by_option = click.option(
    "--by", default=getpass.getuser, show_default="your login name", help="Who decides."
)
group_option = click.option("--group", help="The group that you speak for, if one is named.")
request_option = click.option("--request", help="Which request, if the task has made several.")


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
    """List every question for a person, oldest first."""
    found = output.unless_json(
        output.with_client(lambda client: client.requests(agent=agent)),
        as_json,
        "Nothing waits for a person.",
    )
    for request in found:
        print_request(request)


@approvals.command()
@task_argument
@click.option("--arguments", "edits", metavar="JSON", help="Arguments to change first.")
@click.option("--data", metavar="JSON", help="For a reply to confirm: its true fields.")
@by_option
@group_option
@request_option
@output.json_option
def approve(task_id: str, edits: str | None, data: str | None, as_json: bool, **who: Any) -> None:
    """Let a write go, confirm a reply, or let a task exceed its budget."""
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
    """Refuse a write, a reply, or more spending."""
    _confirm(
        output.with_task(task_id, lambda client, task_id: client.reject(task_id, **options)),
        "Rejected",
        as_json,
    )


@click.command()
@task_argument
@click.option("--happened", metavar="RESULT", help="It happened, with this result in JSON.")
@click.option("--did-not-happen", is_flag=True, help="It did not happen; send it again.")
@by_option
@group_option
@request_option
@output.json_option
def resolve(
    task_id: str, happened: str | None, did_not_happen: bool, as_json: bool, **who: Any
) -> None:
    """Say whether a write with an unknown result happened."""
    if (happened is not None) == did_not_happen:
        raise click.UsageError("Give either --happened RESULT or --did-not-happen.")
    result = None if happened is None else output.parse_json(happened, "--happened")
    who |= {"happened": not did_not_happen, "result": result}
    decision = output.with_task(task_id, lambda client, task_id: client.resolve(task_id, **who))
    _confirm(decision, "Will be sent again" if did_not_happen else "Recorded as done", as_json)


@click.command()
@task_argument
@click.option("--reason", default="", help="Recorded in the outcome.")
@by_option
def cancel(task_id: str, reason: str, by: str) -> None:
    """End a task, once its calls in flight have been journaled."""
    output.with_task(task_id, lambda client, task_id: client.cancel(task_id, by=by, reason=reason))
    click.echo("A worker will end the task as cancelled, unless its last step is under way.")


@click.command()
@task_argument
@by_option
def retry(task_id: str, by: str) -> None:
    """Go on from the step that ended a task. Finished steps do not run again."""
    generation = output.with_task(task_id, lambda client, task_id: client.retry(task_id, by=by))
    click.echo(f"Generation {generation} has joined the end of its key's queue.")


@click.command()
@task_argument
@click.argument("name")
@click.option("--data", metavar="JSON", help="What the task gets. By default, true.")
@by_option
def signal(task_id: str, name: str, data: str | None, by: str) -> None:
    """Send a task a named signal, before or after it begins to wait for it."""
    value = None if data is None else output.parse_json(data, "--data")
    output.with_task(task_id, lambda client, task_id: client.signal(task_id, name, value, by=by))
    click.echo("Sent.")


TASK_COMMANDS = (resolve, cancel, retry, signal)
