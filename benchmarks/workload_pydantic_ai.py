"""The app of `pydantic-ai`. It is apart, so that no other worker loads that framework."""

from benchmarks import desk
from benchmarks.peers import pydantic_agent
from benchmarks.workload import IN_FLIGHT
from stepline import Agent, App
from stepline.integrations.pydantic_ai import durable

_handler = durable(
    pydantic_agent.build(),
    reads=list(desk.READS),
    writes={name: {"approval": "never"} for name in desk.WRITES},
)
app = App(
    agents={
        "bench": Agent(
            topics=["events"], start="earliest", handler=_handler, max_in_flight=IN_FLIGHT
        )
    }
)
