from stepline import Task


def alert(text: str) -> bool:
    """Alert the trading desk."""
    print(f"Alert: {text}", flush=True)
    return True


async def handle(task: Task) -> str:
    symbol, price = task.event["symbol"], task.event["price"]
    text = f"{symbol} is at {price}."
    # The memory is as it was before this event.
    if before := task.memory.get("price"):
        text = f"{symbol} moved {price / before - 1:+.1%} to {price}."
    await task.call("alert", text=text)
    return text
