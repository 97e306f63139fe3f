"""Pauses, cancellations and signals, which are copied to Kafka so that they outlive Redis."""

from typing import Any

from stepline.producers.kafka import Outgoing, Sender, archive
from stepline.schemas.support import clock, exact_json
from stepline.state.redis.control import Control
from stepline.state.vault.seals import UNSEALED, Seal

Order = dict[str, Any]
VERSION = 3


def is_whole(order: Order) -> bool:
    match order:
        case {"kind": "pause", "at": int(), "paused": dict() | None}:
            return True
        case {
            "kind": "signal",
            "at": int(),
            "task_id": str(),
            "generation": int(),
            "position": {"topic": str(), "partition": int(), "offset": int(), **more},
            "name": str(),
            "request": _,
        }:
            return not more
    return False


async def pause(control: Control, paused: dict[str, str] | None) -> None:
    """With None, resume."""
    now = clock.now_ms()
    await control.set_flags({"paused": paused, "paused_at": now})
    await _add(control, {"kind": "pause", "at": now, "paused": paused})


async def renew_pause(control: Control) -> None:
    """Retention may have taken its copy, and an older release made none."""
    flags = await control.flags()
    if paused := flags.get("paused"):
        await _add(control, {"kind": "pause", "at": flags.get("paused_at", 1), "paused": paused})


async def note_signal(
    control: Control,
    task_id: str,
    generation: int,
    position: dict[str, Any],
    name: str,
    request: Order,
    seal: Seal,
) -> None:
    """A cancellation is the signal of that name."""
    about = {"task_id": task_id, "generation": generation, "position": position, "name": name}
    await _add(control, {"kind": "signal", "at": clock.now_ms(), **about, "request": request}, seal)


async def _add(control: Control, order: Order, seal: Seal = UNSEALED) -> None:
    await control.add_order(seal.close_message(exact_json.dumps({"version": VERSION} | order)))


async def copy(control: Control, sender: Sender, topic: str) -> None:
    """Whoever gave an order tries this, and so do the workers. Raises Unavailable."""
    while pending := await control.orders():
        await sender.send_all(
            Outgoing(topic, archive.ORDERS_KEY, order, archive.ORDER_HEADERS) for order in pending
        )
        await control.remove_orders(pending)
