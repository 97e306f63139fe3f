"""One help desk, written in each framework as its users would. Its tools call the test's world."""

import itertools
import os
import uuid
from dataclasses import dataclass, field
from typing import Any

import httpx
from pydantic import BaseModel

from stepline import Agent, App, Refused
from stepline.integrations import call_context
from tests.support.world import calls, says

FRAMEWORKS = ("pydantic_ai", "openai_agents", "langgraph", "own_graph")


class Verdict(BaseModel):
    refunded: bool


def _url(path):
    return f"{os.environ['SHOP_URL']}/{path}"


async def _post(path, body):
    headers = {"Idempotency-Key": call_context().idempotency_key}
    async with httpx.AsyncClient(verify=False) as client:
        reply = await client.post(_url(path), json=body, headers=headers)
    if reply.status_code == 409:
        raise Refused("That order is closed.")
    return reply.raise_for_status().json()


async def order(id: str) -> dict:
    """Look an order up."""
    return await _post("order", {"id": id})


async def refund(order: str, amount: int) -> dict:
    """Refund an order."""
    return await _post("refund", {"order": order, "amount": amount})


@dataclass
class Shop:
    tools: list = field(default_factory=lambda: [order, refund])
    # The tools for which the framework itself asks for approval.
    guarded: tuple = ()
    output: Any = None
    path: str = "model"

    def _client(self):
        from openai import AsyncOpenAI

        return AsyncOpenAI(base_url=_url(self.path), api_key="none", max_retries=0)

    def pydantic_ai(self, **more):
        from pydantic_ai import Agent, NativeOutput, Tool
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=self._client()))
        tools = [Tool(f, requires_approval=f.__name__ in self.guarded) for f in self.tools]
        output = NativeOutput(self.output) if self.output else str
        return Agent(model, instructions="Help.", tools=tools, output_type=output, **more)

    def openai_agents(self, name="desk", **more):
        import agents

        agents.set_tracing_disabled(True)
        tools = [
            agents.function_tool(f, needs_approval=f.__name__ in self.guarded) for f in self.tools
        ]
        model = agents.OpenAIChatCompletionsModel("gpt-4o", self._client())
        keys = {"instructions": "Help.", "model": model, "tools": tools, "output_type": self.output}
        return agents.Agent(name, **keys | more)

    def chat_model(self):
        from langchain_openai import ChatOpenAI

        return ChatOpenAI(model="gpt-4o", base_url=_url(self.path), api_key="none", max_retries=0)

    def langgraph(self, *own_tools):
        from langchain.agents import create_agent
        from langchain.agents.middleware import HumanInTheLoopMiddleware
        from langchain.agents.structured_output import ProviderStrategy

        middleware = [HumanInTheLoopMiddleware(dict.fromkeys(self.guarded, True))]
        return create_agent(
            self.chat_model(),
            [*self.tools, *own_tools],
            system_prompt="Help.",
            middleware=middleware if self.guarded else [],
            response_format=self.output and ProviderStrategy(self.output),
        )

    def own_graph(self, *own_tools):
        """Its model's node is no coroutine, as in LangGraph's tutorials."""
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode, tools_condition

        tools = [*self.tools, *own_tools]
        model, graph = self.chat_model().bind_tools(tools), StateGraph(MessagesState)
        graph.add_node("think", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", ToolNode(tools))
        graph.add_edge(START, "think").add_edge("tools", "think")
        return graph.add_conditional_edges("think", tools_condition).compile()


def durable_of(framework):
    name = "langgraph" if framework == "own_graph" else framework
    return __import__(f"stepline.integrations.{name}", fromlist=["durable"]).durable


def handler(framework, shop=None, **options):
    options = {"reads": ["order"], "writes": {"refund": {"approval": "never"}}} | options
    return durable_of(framework)(getattr(shop or Shop(), framework)(), **options)


def app_of(handler, settings=None, **agent):
    agents = {"a": Agent(topics=["in"], handler=handler, **agent)}
    return App(agents=agents, tool_execution={"retry_backoff": [0.01]}, **settings or {})


def fickle(*rounds):
    """A model that never words a reply, or names a call, as it did before."""
    numbers = itertools.count()

    def answer(request):
        done = sum(message["role"] == "assistant" for message in request.json["messages"])
        turn, number = rounds[done], next(numbers)
        if isinstance(turn, str):
            reply = says(turn.replace("#", str(number)))
        else:
            reply = calls(*turn, call_id=None)
            message = reply["choices"][0]["message"]
            message["content"] = f"Thought {number}."
            for call in message["tool_calls"]:
                call |= {"id": f"call_{uuid.uuid4().hex}", "type": "function"}
        reply["choices"][0]["index"], reply["choices"][0]["message"]["role"] = 0, "assistant"
        about = {"id": f"r{number}", "object": "chat.completion", "created": 1, "model": "gpt-4o"}
        usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
        return reply | about | {"usage": usage}

    return answer


def __getattr__(name):
    """For workers, which name a handler as `tests.integrations.shops:FRAMEWORK`."""
    if name not in FRAMEWORKS:
        raise AttributeError(name)
    return handler(name, writes={"refund": {"business_key": "arguments.order"}})
