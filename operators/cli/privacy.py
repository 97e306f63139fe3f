"""Commands that erase and export a subject's data, and rotate the master key."""

import sys
from typing import Any

import click

from .decisions import by_option
from .output import (
    json_option,
    print_columns,
    print_table,
    shown,
    to_json,
    with_client,
    with_servers,
)

user_option = click.option("--user", help="The customer, by the user that their tasks act for.")
key_option = click.option(
    "--key",
    help="The customer, by event key. This covers the key's memory, and its tasks that have no "
    "user.",
)
_COUNTED = (
    *("unfinished_tasks", "finished_tasks", "memories"),
    *("business_keys", "cached_reads", "data_keys"),
)


def _require_one(subject: dict[str, str | None]) -> None:
    if bool(subject["user"]) == bool(subject["key"]):
        raise click.UsageError("Give either --user or --key.")


def _print(title: str, report: dict[str, Any]) -> None:
    click.echo(title)
    print_table([[f"  {name.replace('_', ' ')}", str(report[name])] for name in _COUNTED])
    if not any(report[name] for name in _COUNTED):
        click.echo("Redis holds nothing under this name. Check how it is spelt.")
    if report["writes_in_doubt"]:
        click.echo("These writes may have happened. Look them up in the tools' own systems:")
        print_columns(report["writes_in_doubt"], ["tool", "idempotency_key", "task_id"])
    click.echo("What remains:")
    for line in report["remains"]:
        click.echo(f"  - {shown(line)}")


@click.command()
@user_option
@key_option
@click.option("--plan", "only_plan", is_flag=True, help="Only show what would be removed.")
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@by_option
@json_option
def erase(only_plan: bool, yes: bool, by: str, as_json: bool, **subject: Any) -> None:
    """Erase one customer's data for good.

    Give either `--user` or `--key`. The command shows what it will remove and what will remain, and
    asks before it goes on. If it is cut off, run it again.
    """
    _require_one(subject)
    if as_json and not (yes or only_plan):
        raise click.UsageError("With --json, give --yes or --plan.")
    if only_plan or not yes:
        plan = with_client(lambda client: client.plan_erasure(**subject))
        if as_json:
            click.echo(to_json(plan))
        else:
            _print("To be removed:", plan)
        if only_plan:
            sys.exit()
        click.confirm("This cannot be undone. Go ahead?", err=True, abort=True)
    try:
        receipt = with_client(lambda client: client.erase(by=by, **subject))
    except KeyboardInterrupt:
        raise click.ClickException("The erasure may be half done. Run this again.") from None
    if as_json:
        click.echo(to_json(receipt))
    else:
        _print(f"Receipt {receipt['id']}. {shown(by)} erased at {receipt['erased_at']}:", receipt)


@click.command()
@user_option
@key_option
def export(**subject: Any) -> None:
    """Print all that Stepline holds on one customer, as JSON.

    Give either `--user` or `--key`. The command reads the agents' topics from the start.
    """
    _require_one(subject)
    click.echo(to_json(with_client(lambda client: client.export(**subject))))


@click.group()
def keys() -> None:
    """Manage the keys that encrypt stored data."""


@keys.command()
def rotate() -> None:
    """Wrap all data keys with a new master key.

    The new key is the first in `STEPLINE_ENCRYPTION_KEY`, and the old one must follow it. The
    command refuses while a worker still has another key first. It is safe to run again.
    """
    from stepline.operators.privacy import rotating

    count = with_servers(rotating.rotate)
    click.echo(f"Data keys wrapped anew: {count}. Now give every process the first key alone.")


COMMANDS = (erase, export, keys)
