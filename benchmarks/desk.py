"""The help desk of `support` and `pydantic-ai`: one prompt and ten tools for every system."""

from typing import Any

REPLY_BYTES = 10_000
QUESTION = "My kettle arrived with a cracked lid, and I was charged twice. Can I have a refund?"
ANSWER = "I am sorry about the kettle. I have refunded 30.00, which takes up to five working days."

_POLICY = (
    "Policy {0}: before you promise anything in region {0}, look up the order and the customer's "
    "history. Refund a damaged or doubly charged item if it was delivered within {1} days, and "
    "never more than was paid. Otherwise explain why not, politely and in plain words.\n"
)
INSTRUCTIONS = "".join(_POLICY.format(n, 14 + n) for n in range(1, 17)).strip()

# A read is GET /desk/NAME/ID, and a write is POST /desk/NAME with its arguments as the body.
READS = {
    "order": "An order with its items, payments and deliveries, by the order's ID.",
    "customer": "A customer's earlier orders and conversations, by the customer's ID.",
    "shipment": "Where a parcel is and has been, by its tracking number.",
    "invoice": "An invoice with its lines and taxes, by the invoice's number.",
    "product": "A product's description, price and known faults, by its SKU.",
    "warranty": "What the warranty covers and until when, by the serial number.",
    "article": "An article of the help centre, by the article's ID.",
}
WRITES = {
    "refund": "Pay an amount of an order back to the customer's original means of payment.",
    "voucher": "Give the customer a voucher for an amount, as an apology for an order.",
    "discount": "Take an amount off an order that has not been paid yet.",
}
READ_PARAMETERS: dict[str, Any] = {
    "type": "object",
    "required": ["id"],
    "properties": {"id": {"type": "string"}},
}
WRITE_PARAMETERS: dict[str, Any] = {
    "type": "object",
    "required": ["order", "amount", "reason"],
    "properties": {
        "order": {"type": "string"},
        "amount": {"type": "number"},
        "reason": {"type": "string"},
    },
}
