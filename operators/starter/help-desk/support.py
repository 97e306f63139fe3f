import asyncio

from stepline import Refused, Task

ORDERS = {"A-100": "shipped", "A-101": "being packed"}


def order_status(order: str) -> str:
    """Where an order is."""
    if order not in ORDERS:
        raise Refused(f"There is no order {order}.")
    return ORDERS[order]


def reply(ticket: str, text: str) -> bool:
    """Reply to the customer on a ticket."""
    print(f"Reply on {ticket}: {text}", flush=True)
    return True


async def handle(task: Task) -> str:
    order = task.event["order"]
    status = await task.call("order_status", order=order)
    if "dawdle" in task.event:
        await task.step("dawdle", asyncio.sleep, task.event["dawdle"])
    await task.call("reply", ticket=task.event["ticket"], text=f"Order {order} is {status}.")
    return status
