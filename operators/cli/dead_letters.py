"""Commands for dead letters."""

from typing import Any

import click

from .decisions import by_option
from .output import json_option, listing_group, print_table, shown, unless_json, with_client

agent_option = click.option("--agent", help="Only this agent's dead letters.")
cause_option = click.option("--cause", help="Only dead letters with this cause.")


dead_letters = listing_group("dead-letters", "List, show and redrive bad events and failed tasks.")


@dead_letters.command("list")
@agent_option
@cause_option
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    help="How many to show for each cause.",
)
@json_option
def list_letters(as_json: bool, **options: Any) -> None:
    """List the dead letters by agent and cause.

    Those that have been redriven or dismissed are left out. The command reads the whole topic.
    """
    groups = unless_json(
        with_client(lambda client: client.dead_letters(**options)), as_json, "No dead letters."
    )
    for group in groups:
        click.echo(shown(f"{group['agent']}, {group['cause']}: {group['count']}"))
        print_table([[f"  {x['id']}", x["at"], shown(x["reason"], 160)] for x in group["letters"]])


@dead_letters.command()
@click.argument("letter_id", metavar="ID")
@json_option
def show(letter_id: str, as_json: bool) -> None:
    """Show the dead letter with this ID, and its original record."""
    letter = unless_json(with_client(lambda client: client.dead_letter(letter_id)), as_json)
    print_table([[name, shown(value, 4000)] for name, value in letter.items() if value is not None])


@dead_letters.command()
@click.argument("ids", nargs=-1)
@agent_option
@cause_option
@click.option(
    "--all", "everything", is_flag=True, help="Every dead letter that has not been redriven."
)
@by_option
@json_option
def redrive(ids: tuple[str, ...], everything: bool, as_json: bool, **options: Any) -> None:
    """Run dead letters again.

    Name them by their IDS, or choose them with the options. A failed task is retried. A bad event
    is read again by its own agent, and stays listed if it is still bad. Redriving a letter twice
    runs nothing twice.
    """
    if bool(ids) == bool(everything or options["cause"] or options["agent"]):
        raise click.UsageError("Give IDs, or else --cause, --agent or --all.")
    done = unless_json(with_client(lambda client: client.redrive(ids, **options)), as_json)
    replays = done.pop("replays")
    print_table([[name.replace("_", " "), str(count)] for name, count in done.items()])
    for replay_id in replays:
        click.echo(f"See how they end with: stepline replays show {replay_id} --follow")


@dead_letters.command()
@click.argument("ids", nargs=-1)
@agent_option
@cause_option
@by_option
@json_option
def dismiss(ids: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Take dead letters off the list without running them.

    Name them by their IDS, or choose them with the options. They stay off the list for 30 days, or
    until Redis is lost. A dismissed letter can still be redriven by its ID.
    """
    if bool(ids) == bool(options["cause"] or options["agent"]):
        raise click.UsageError("Give IDs, or else --cause or --agent.")
    done = unless_json(with_client(lambda client: client.dismiss(ids, **options)), as_json)
    click.echo(f"Dismissed {done['dismissed']}.")
