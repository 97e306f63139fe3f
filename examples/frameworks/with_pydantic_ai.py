"""A help desk in Pydantic AI, run by Stepline. In this folder, with OPENAI_API_KEY set:

stepline try with_pydantic_ai:app '{"text": "Order A-1 arrived broken."}'
"""

import os

import pydantic_ai

from stepline import Agent, App
from stepline.integrations.pydantic_ai import durable

MODEL = os.environ.get("MODEL", "gpt-6-luna")
INSTRUCTIONS = "Look the order up. Refund it if it arrived broken."


def order(id: str) -> dict[str, float]:
    """Look an order up."""
    return {"total": 30}


def refund(order: str, amount: float) -> str:
    """Refund an order."""
    print(f"Refunded {amount} on {order}.")
    return "refunded"


desk = pydantic_ai.Agent(f"openai:{MODEL}", instructions=INSTRUCTIONS, tools=[order, refund])

support = durable(desk, reads=["order"], writes={"refund": {"business_key": "arguments.order"}})
app = App(agents={"support": Agent(topics=["tickets"], start="latest", handler=support)})
