"""The command that shows and tries an app's tools."""

import asyncio
import sys
from typing import TYPE_CHECKING, Any

import click

from .output import app_argument, json_option, print_columns, shown, to_json

if TYPE_CHECKING:
    from stepline.schemas.definitions import App


def _json_object(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    from stepline.schemas.support import exact_json

    try:
        value = None if text is None else exact_json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"this is not JSON: {error}") from None
    if text is not None and not isinstance(value, dict):
        raise click.BadParameter("""expected a JSON object, such as '{"id": 7}'""")
    return value


@click.command()
@app_argument
@click.argument("tool", required=False)
@click.option("--agent", help="Only this agent's tools.")
@click.option(
    "--try",
    "arguments",
    metavar="JSON",
    callback=_json_object,
    help="Really call TOOL, which must be a read, with these arguments.",
)
@click.option(
    "--event",
    metavar="JSON",
    callback=_json_object,
    help="With --try, the event that the tool's rules see.",
)
@click.option("--user", help="The user for whom the read is tried.")
@click.option("--tenant", help="The tenant for which the read is tried.")
@json_option
def tools(
    app: "App",
    tool: str | None,
    agent: str | None,
    arguments: dict[str, Any] | None,
    event: Any,
    user: str | None,
    tenant: str | None,
    as_json: bool,
) -> None:
    """List the app's tools as a model sees them, or try a read.

    The list gives each tool's arguments, and the tokens that it adds to every request. With TOOL,
    the command prints that tool's description and parameters exactly as a model gets them. It needs
    no Kafka or Redis.
    """
    from stepline.operators.trials import tool_trials
    from stepline.operators.trials.simulation import identity_headers

    if arguments is not None:
        if tool is None:
            raise click.UsageError("--try needs a TOOL.")
        who = identity_headers(user, tenant)
        result = asyncio.run(tool_trials.try_read(app, agent, tool, arguments, event or {}, who))
        click.echo(to_json(result))
        sys.exit(result["status"] != "ok")
    found = asyncio.run(tool_trials.describe(app, agent, tool))
    if as_json or tool:
        return click.echo(to_json(found if as_json else found[0]))
    rows = [
        row | {"tokens": _range([row]), "arguments": ", ".join(row["parameters"]["properties"])}
        for row in found
    ]
    print_columns(rows, ["name", "effect", "tokens", "arguments", "description"])
    for row in found:
        for note in row["notes"]:
            click.echo(shown(f"{row['name']}: {note}"))
    click.echo(f"\nOffering these {len(found)} tools adds {_range(found)} tokens to each request.")


def _range(rows: list[dict[str, Any]]) -> str:
    return " to ".join(f"{sum(r[k] for r in rows):,}" for k in ("fewest_tokens", "most_tokens"))
