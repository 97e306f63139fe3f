"""A help desk in the OpenAI Agents SDK, run by Stepline. In this folder, with OPENAI_API_KEY set:

stepline try with_openai_agents:app '{"text": "Order A-1 arrived broken."}'
"""

import os

import agents
from stepline import Agent, App
from stepline.integrations.openai_agents import durable

MODEL = os.environ.get("MODEL", "gpt-6-luna")
INSTRUCTIONS = "Look the order up. Refund it if it arrived broken."


@agents.function_tool
def order(id: str) -> dict[str, float]:
    """Look an order up."""
    return {"total": 30}


@agents.function_tool
def refund(order: str, amount: float) -> str:
    """Refund an order."""
    print(f"Refunded {amount} on {order}.")
    return "refunded"


desk = agents.Agent("desk", instructions=INSTRUCTIONS, model=MODEL, tools=[order, refund])

support = durable(desk, reads=["order"], writes={"refund": {"business_key": "arguments.order"}})
app = App(agents={"support": Agent(topics=["tickets"], start="latest", handler=support)})
