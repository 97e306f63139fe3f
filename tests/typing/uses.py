"""Right uses, which must pass, and mistakes. Each line with `# wrong` must be reported."""

from collections.abc import AsyncIterator
from datetime import timedelta
from typing import assert_type

from pydantic import BaseModel

from stepline import Agent, App, CallContext, FunctionTool, Model, Task, Tool, tool
from stepline.testing import simulate


class Ticket(BaseModel):
    sku: str


class Pool:
    size = 1


async def lifespan() -> AsyncIterator[Pool]:
    yield Pool()


@tool(effect="read", cache=True)
def stock(sku: str) -> int:
    return len(sku)


@tool(effect="write", approval={"unless": "arguments.count < 5"})
async def order(context: CallContext[Pool], sku: str, count: int = 1) -> Ticket:
    assert_type(context.resources.size, int)
    return Ticket(sku=sku * count)


async def fetch(sku: str) -> Ticket:
    return Ticket(sku=sku)


def double(number: int) -> int:
    return 2 * number


async def handle(task: Task[Ticket, Pool]) -> int:
    assert_type(task.event.sku, str)
    assert_type(task.resources, Pool)
    assert_type(await task.call(stock, sku="A"), int)
    assert_type(await task.call(order, sku="A"), Ticket)
    assert_type(await task.step(fetch, "A"), Ticket)
    assert_type(await task.options(service="sums", max_retries=1).step(double, 2), int)
    assert_type(await task.ask("Which?", schema=Ticket), Ticket)
    assert_type(await task.ask("Which?", schema=list[int]), list[int])
    assert_type(await task.ask("Which?"), str)
    await task.ask("Which?", schema={"type": "string"})
    await task.call("stock", sku="A")
    await task.step("fetch", fetch, sku="A")
    await task.sleep(timedelta(hours=1))
    return stock("A")


async def untyped(task: Task) -> object:
    return task.event["anything"]


counted: FunctionTool[[str], int] = stock
search = Tool(effect="read", http="GET https://shop/search", contract="unchecked")
model = Model(name="openai:m", api_key="key", prices={"input": 1, "output": 2})
agent = Agent(topics=["t"], handler=handle, model="openai:m", tools=["stock"], memory={})
app = App(agents={"a": agent}, tools=[stock, order], lifespan=lifespan)
other = App(agents={"a": Agent(topics="t", instructions="Help.", model=model)}, tools={"s": search})
status: str = simulate(app, {}, approve=True, crash_after=[1]).status


async def mistakes(task: Task[Ticket]) -> None:
    print(task.event.skew)  # wrong
    print(task.evnt)  # wrong
    await task.call(stock, skew="A")  # wrong
    await task.call(stock, sku=1)  # wrong
    await task.call(order)  # wrong
    (await task.call(stock, sku="A")).upper()  # wrong
    await task.step(fetch, 1)  # wrong
    await task.step("fetch", fetch)  # wrong
    await task.step("double", double(2))  # wrong
    print((await task.step(fetch, "A")).skew)  # wrong
    print((await task.ask("Which?", schema=Ticket)).skew)  # wrong
    await task.sleep("1h")  # wrong
    task.options(retries=1)  # wrong
    stock(1)  # wrong
    tool(effect="delete")  # wrong
    tool(effect="write", aproval="never")  # wrong
    tool(effect="write", approval="sometimes")  # wrong
    Agent(topics=["t"], handler=double)  # wrong
    Agent(topics=["t"], handler=handle, max_inflight=1)  # wrong
    Agent(topics=["t"], handler=handle, tools=[stock])  # wrong
    Agent(handler=handle, schedule="0 8 * * *", missed_ticks="none")  # wrong
    App(agents=[agent])  # wrong
    Model(name="openai:m", api="completions")  # wrong
    simulate(app, {}, crash=1)  # wrong
