"""What the commands share for reading options and printing results."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from stepline.schemas.errors import JsonError

if TYPE_CHECKING:
    from stepline.operators.client import Client
    from stepline.operators.servers import Servers

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def with_client(work: "Callable[[Client], Awaitable[T]]") -> T:
    import asyncio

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


def describe_entry(kind: str, value: Any, limit: int) -> str:
    if kind == "model" and "cause" in value:
        return f"{value['cause']}; it is sent again in smaller parts"
    if kind == "fit":
        sizes = f" of {to_json(value['batches'])}" if "batches" in value else ""
        return shown(f"{value['count']} of {value['list']} go as {value['as']}{sizes}", limit)
    if kind == "page" and "ids" in value:
        return f"{len(value['ids'])} records"
    if kind == "request" and "tool" not in value:
        return shown(value["reason"], limit)
    if kind == "model":
        calls = [f"{call['name']}({call['arguments']})" for call in value["calls"]]
        return shown(f"calls {', '.join(calls)}" if calls else f"says {value['text']}", limit)
    if kind == "tool":
        return shown(f"{value['tool']} gave {to_json(value['data'])}", limit)
    if kind == "event":
        return shown(value["record"].get("value"), limit)
    if kind == "memory":
        return shown(
            value["skip"][1] if value.get("skip") else value.get("data", "admitted"), limit
        )
    if kind == "takeover":
        return shown(f"its worker had stopped; {value} goes on")
    if kind == "outcome":
        return str(value["status"])
    if kind == "request":
        return shown(f"{value['tool']}({to_json(value['arguments'])}): {value['reason']}", limit)
    if kind == "intent":
        return shown(f"about to send {to_json(value['arguments'])}", limit)
    if kind in ("failure", "attempt", "unsent", "doubt", "absent"):
        return shown(value["reason"])
    return "" if value is None else shown(value, limit)
