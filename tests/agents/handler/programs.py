"""Random concurrent handlers. They use only the public API, so any release can run them."""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter, defaultdict

from stepline import Agent, App, CallContext, Refused, StepFailed, tool

LEAVES = ["step", "step", "read", "write", "write", "approved", "fail", "sleep", "nap"]
JOINS = ["in turn", "gather", "group", "race", "wait", "as_completed", "timeout", "lock"]


def generate(seed, leaves=LEAVES):
    chance, names = random.Random(seed), itertools.count()

    def node(depth):
        if depth == 0 or (depth < 3 and chance.random() < 0.3):
            return {"kind": chance.choice(leaves), "name": f"n{next(names)}"}
        parts = [node(depth - 1) for _ in range(chance.choice([2, 2, 3]))]
        return {"kind": chance.choice(JOINS), "name": f"n{next(names)}", "parts": parts}

    return {"kind": "in turn", "name": "all", "parts": [node(3), node(0), node(1)]}


class World:
    """Every result is new, and every delay differs from run to run."""

    def __init__(self, seed):
        self._chance, self._numbers = random.Random(seed), itertools.count()
        # By task: for each run, what the handler saw, in order.
        self.runs = defaultdict(list)
        self.writes = Counter()

    async def work(self):
        await asyncio.sleep(self._chance.choice([0, 0, 0.001, 0.004]))
        return next(self._numbers)

    async def refuse(self):
        raise Refused(str(await self.work()))

    def app(self, **agent):
        async def read() -> int:
            return await self.work()

        async def write(context: CallContext) -> int:
            self.writes[context.idempotency_key] += 1
            return await self.work()

        async def handle(task):
            seen = []
            try:
                return await self._run(task, task.event, seen)
            finally:
                # Branches that nobody awaits may outlive their run, but can do nothing any more.
                self.runs[task.id].append(list(seen))

        tools = {
            "read": tool(effect="read")(read),
            "write": tool(effect="write", approval="never")(write),
            "approved": tool(effect="write")(write),
        }
        keys = {"topics": ["in"], "start": "earliest", "handler": handle, "tools": list(tools)}
        return App(agents={"a": Agent(**keys | agent)}, tools=tools)

    async def _run(self, task, node, seen):
        try:
            result = await self._evaluate(task, node, seen)
        except* StepFailed as failures:
            result = str(failures.exceptions[0]) if "parts" in node else None
            seen.append([node["name"], "failed", result])
            if node["name"][-1] in "02468":
                raise failures.exceptions[0] from None
        seen.append([node["name"], result])
        return result

    async def _evaluate(self, task, node, seen):
        kind, name = node["kind"], node["name"]
        parts = [lambda part=part: self._run(task, part, seen) for part in node.get("parts", ())]
        match kind:
            case "step" | "fail":
                return await task.step(name, self.work if kind == "step" else self.refuse)
            case "read" | "write" | "approved":
                return await task.call(kind)
            case "sleep":
                return await task.sleep(0.05)
            case "nap":
                return await asyncio.sleep(self._chance.choice([0.001, 0.005]))
            case "thread":
                await asyncio.to_thread(time.sleep, self._chance.choice([0, 0.003]))
                return await task.call("write")
            case "in turn":
                return [await part() for part in parts]
            case "gather":
                return await asyncio.gather(*(part() for part in parts))
            case "group":

                async def grouped():
                    async with asyncio.TaskGroup() as group:
                        tasks = [group.create_task(part()) for part in parts]
                    return [each.result() for each in tasks]

                # Before Python 3.13, a failed group confuses a timeout around it in the same task.
                return await asyncio.create_task(grouped())
            case "as_completed":
                return [await each for each in asyncio.as_completed([part() for part in parts])]
            case "race" | "wait":
                until = asyncio.FIRST_COMPLETED if kind == "race" else asyncio.ALL_COMPLETED
                tasks = {asyncio.create_task(part()) for part in parts}
                done, pending = await asyncio.wait(tasks, return_when=until)
                for loser in pending:
                    loser.cancel()
                return [str(each.exception() or each.result()) for each in done]
            case "timeout":
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._chance.choice([0.002, 0.006, 0.03])):
                        return [await part() for part in parts]
                return "too late"
            case "lock":
                lock = asyncio.Semaphore(1 + len(parts) % 2)

                async def limited(part):
                    async with lock:
                        return await part()

                return await asyncio.gather(*map(limited, parts))

    def check(self):
        assert max(self.writes.values(), default=1) == 1, "a write was doubled"
        for runs in self.runs.values():
            longest = []
            for seen in runs:
                shared = min(len(seen), len(longest))
                assert seen[:shared] == longest[:shared], (seen, longest)
                longest = max(longest, seen, key=len)
