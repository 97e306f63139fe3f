"""A help desk in LangGraph, run by Stepline. In this folder, with OPENAI_API_KEY set:

stepline try with_langgraph:app '{"text": "Order A-1 arrived broken."}'
"""

import os

from langchain.agents import create_agent

from stepline import Agent, App
from stepline.integrations.langgraph import durable

MODEL = os.environ.get("MODEL", "gpt-6-luna")
INSTRUCTIONS = "Look the order up. Refund it if it arrived broken."


def order(id: str) -> dict[str, float]:
    """Look an order up."""
    return {"total": 30}


def refund(order: str, amount: float) -> str:
    """Refund an order."""
    print(f"Refunded {amount} on {order}.")
    return "refunded"


desk = create_agent(f"openai:{MODEL}", [order, refund], system_prompt=INSTRUCTIONS)

support = durable(desk, reads=["order"], writes={"refund": {"business_key": "arguments.order"}})
app = App(agents={"support": Agent(topics=["tickets"], start="latest", handler=support)})
