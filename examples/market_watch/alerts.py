"""The figures of an alert come from the event. The model only words the comment."""

from typing import Any

from stepline import Task


async def describe_move(task: Task) -> dict[str, Any]:
    move = {
        "symbol": task.key,
        "date": task.event["date"],
        "price": task.event["price"],
        "previous_price": task.memory["price"],
    }
    comment = await task.ask("Describe this move for a trading desk, in one line.", data=move)
    return move | {"comment": comment}
