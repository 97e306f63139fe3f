from desk import desk

from stepline import Agent, App
from stepline.integrations.pydantic_ai import durable

# Each of the agent's tools is a read or a write. A person approves every write, and the
# business key lets each order be refunded only once.
handler = durable(
    desk, reads=["order_total"], writes={"refund": {"business_key": "arguments.order"}}
)

support = Agent(topics=["tickets"], start="earliest", event_id="/id", handler=handler)
app = App(agents={"support": support})
