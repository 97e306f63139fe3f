"""What the commands share for reading options and printing results."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from stepline.schemas.errors import JsonError

if TYPE_CHECKING:
    from stepline.operators.client import Client
    from stepline.operators.servers import Servers

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _load_app(_context: click.Context, _parameter: click.Parameter, reference: str) -> Any:
    from stepline.schemas.definitions import load_app

    return load_app(reference)


app_argument = click.argument("app", callback=_load_app)


def listing_group(name: str, summary: str) -> click.Group:
    """A group that runs its `list` when it is given no command."""

    @click.group(name, help=summary, invoke_without_command=True)
    @json_option
    @click.pass_context
    def group(context: click.Context, as_json: bool) -> None:
        if context.invoked_subcommand is None:
            context.invoke(group.commands["list"], as_json=as_json)

    return group


def with_client(work: "Callable[[Client], Awaitable[T]]") -> T:
    from stepline.operators.client import Client

    async def connected() -> T:
        async with Client() as client:
            return await work(client)

    return asyncio.run(connected())


def with_servers(work: "Callable[[Servers], Awaitable[T]]") -> T:
    return with_client(lambda client: work(client._servers))


def money(amount: float | None) -> str:
    return "unknown" if amount is None else f"{amount:.4f}" if amount < 1 else f"{amount:.2f}"


def with_task(reference: str, work: "Callable[[Client, str], Awaitable[T]]") -> T:
    """`reference` is a task's ID or its event's."""

    async def found(client: "Client") -> T:
        first, *others = await client.find(reference)
        if others:
            choices = "\n".join([first, *others])
            raise click.ClickException(f"This event has several tasks. Name one of:\n{choices}")
        return await work(client, first)

    return with_client(found)


def parse_json(text: str, what: str) -> Any:
    from stepline.schemas.support import exact_json

    try:
        return exact_json.loads(text)
    except JsonError as error:
        raise click.UsageError(f"{what} is not JSON: {error}") from None


def to_json(value: Any) -> str:
    from stepline.schemas.support import exact_json

    return exact_json.dumps(value).decode()


def unless_json(found: T, as_json: bool, if_empty: str = "") -> T:
    """Ends the command, having printed JSON or `if_empty`. Otherwise there is text to print."""
    if as_json or (if_empty and not found):
        click.echo(to_json(found) if as_json else if_empty)
        sys.exit()
    return found


def shown(value: Any, limit: int | None = None) -> str:
    """One line in which an event's or a model's text cannot act on the terminal."""
    text = "-" if value is None else value if isinstance(value, str) else to_json(value)
    if limit and len(text) > limit:
        text = text[: limit - 1] + "…"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Columns are never wrapped or cut, so that IDs can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def print_columns(items: Sequence[dict[str, Any]], names: Sequence[str]) -> None:
    if items:
        header = [name.replace("_", " ").upper() for name in names]
        print_table([header, *([shown(item.get(name), 200) for name in names] for item in items)])
