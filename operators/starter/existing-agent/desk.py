"""An ordinary Pydantic AI agent, which knows nothing of Stepline. Replace it with yours."""

import os
import re

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel


def order_total(order: str) -> float:
    """What the customer paid for an order."""
    return 30


def refund(order: str, amount: float) -> str:
    """Refund an order."""
    print(f"Refunded {amount} on {order}.", flush=True)
    return "refunded"


def stand_in(messages, info):
    """Plays the model, so that no API key is needed. It refunds the order in the ticket."""
    named = re.search(r"\bA-\d+", str(messages[0].parts[-1].content))
    last = messages[-1].parts[-1]
    if not named:
        part = TextPart("Which order is this about?")
    elif len(messages) == 1:
        part = ToolCallPart("order_total", {"order": named[0]})
    elif last.tool_name == "order_total":
        part = ToolCallPart("refund", {"order": named[0], "amount": last.content})
    else:
        part = TextPart(f"I have asked for a refund of order {named[0]}.")
    return ModelResponse([part])


# For a real model, set MODEL to a name such as openai:gpt-6-luna, and install that provider.
desk = Agent(
    os.environ.get("MODEL") or FunctionModel(stand_in),
    instructions="Look the order up. Refund it if it arrived broken.",
    tools=[order_total, refund],
)
