"""The decide-act-observe loop."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Sequence
from typing import Any

from stepline.agents.models.prompts import ToolCall
from stepline.agents.program import Context
from stepline.agents.prompting import answers
from stepline.schemas.errors import JsonError, StepFailed, WrongAnswer
from stepline.schemas.support import exact_json
from stepline.schemas.wire import files
from stepline.state.journal.entries import STALE, VIOLATION

from .conversation import Conversation, Observation

_END_THE_TASK = (VIOLATION, files.TOO_LARGE, files.UNSUPPORTED)


async def converse(context: Context) -> Any:
    program, run = context.program, context.run
    conversation = Conversation(context)
    final = answers.Answers(run, program.output_shape, context.agent.max_output_retries)
    calls_left = program.max_tool_calls * run.journal.tries
    news = [await conversation.observe_event()]

    for round in itertools.count(1):
        path = f"turn{round}"
        turn = await conversation.next_turn(path, round, news)
        if not turn.calls:
            news = []
            with contextlib.suppress(WrongAnswer):
                answer = await final.accept(path, turn, conversation.prompt)
                await conversation.note_cited(turn.text)
                return answer
            continue
        calls_left -= len(turn.calls)
        # Calls that have begun are seen through, even if a deploy has lowered the limit.
        if calls_left < 0 and not any(e.path.startswith(f"{path}/call") for e in run.journal):
            reason = f"The model asked for more than max_tool_calls ({program.max_tool_calls})."
            raise StepFailed(reason, cause="too_many_tool_calls", step=path)
        joined = len(context.event.joined)
        news = await _act(context, conversation, path, round, turn.calls)
        if len(context.event.joined) > joined:  # As a task of its own, it would have had as many.
            calls_left = program.max_tool_calls * run.journal.tries


async def _all_of(calls: Sequence[Awaitable[Any]]) -> list[Any]:
    """Each one's result or exception. A lone call needs no task of its own."""
    if len(calls) > 1:
        return await asyncio.gather(*calls, return_exceptions=True)
    try:
        return [await calls[0]]
    except Exception as error:
        return [error]


async def _act(
    context: Context, conversation: Conversation, turn: str, round: int, calls: list[ToolCall]
) -> list[Observation]:
    paths = [f"{turn}/call{position}" for position in range(1, len(calls) + 1)]
    pending = []
    for path, call in zip(paths, calls, strict=True):
        name = call.name
        try:
            arguments = exact_json.loads(call.arguments)
        except JsonError:
            arguments = call.arguments  # Never repaired; the gateway refuses it.
        if offered := context.program.offers.get(name):
            arguments = offered.own_arguments(arguments)
        if name in context.program.details_tools:
            pending.append(conversation.details(path, round, name, arguments))
        else:
            key = context.gateway.identify(name, arguments)
            pending.append(context.gateway.call(path, round, name, arguments, key))
    # Every call ends before a failure ends the task, so that no write is left half-way.
    results = await _all_of(pending)
    for result in results:
        is_for_the_model = isinstance(result, StepFailed) and result.cause not in _END_THE_TASK
        if isinstance(result, BaseException) and not is_for_the_model:
            raise result
    news = [await conversation.observe(*each) for each in zip(paths, calls, results, strict=True)]
    for result, observation in zip(results, news, strict=True):
        if isinstance(result, StepFailed) and result.cause == STALE:
            await conversation.add_newer_events(turn, observation)
            break
    return news
