"""The tickets that the demo works through."""

from pathlib import Path
from typing import Any

from stepline.producers.files import formats
from stepline.schemas.errors import SteplineError

REFUND_TICKET = "refund-request"
_BUILT_IN = 200
_CUSTOMERS = 2000
_QUESTIONS = [
    "My new card has not arrived yet.",
    "I forgot my PIN. How do I get another?",
    "A transfer that I sent on Monday is still pending.",
    "Why was I charged a fee at the cash machine?",
    "Which exchange rate do you use abroad?",
    "My top-up did not go through.",
    "How do I close my account?",
]


def load(path: Path | None) -> list[dict[str, Any]]:
    """The tickets, and among them one of our own that asks for a refund."""
    texts = _texts(path) if path else [_QUESTIONS[n % len(_QUESTIONS)] for n in range(_BUILT_IN)]
    tickets: list[dict[str, Any]] = [
        {"id": f"ticket-{number}", "customer": f"customer-{number % _CUSTOMERS}", "text": text}
        for number, text in enumerate(texts, 1)
    ]
    refund = {"id": REFUND_TICKET, "customer": "customer-refund", "order": "A-1042", "amount": 120}
    tickets.insert(len(tickets) // 4, refund | {"text": "Order A-1042 was charged twice."})
    return tickets


def _texts(path: Path) -> list[str]:
    texts = []
    for line, event in formats.read_events(path):
        text = formats.field(event, "text")
        if not isinstance(text, str):
            found = ", ".join(event) if isinstance(event, dict) else "none"
            raise SteplineError(f"{path}:{line}: a ticket needs a field 'text'. It has: {found}.")
        texts.append(text)
    if not texts:
        raise SteplineError(f"{path} holds no tickets.")
    return texts
