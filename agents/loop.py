"""The decide-act-observe loop."""

import asyncio
import contextlib
import itertools
from typing import Any

from stepline.agents import answers
from stepline.agents.models.client import ModelSteps
from stepline.agents.models.turns import CallResult
from stepline.agents.program import Program
from stepline.schemas import exact_json
from stepline.schemas.errors import StepFailed
from stepline.schemas.events import Event
from stepline.state.run import Run
from stepline.tools.gateway import UNCONFIRMED, Toolbox

_NOTES = {
    "edited_to": "A person changed the arguments before approving the call.",
    "done_by": "This had been done before and was not repeated; the data is from then.",
}


async def converse(program: Program, model: ModelSteps, run: Run, event: Event) -> Any:
    agent = program.agent
    prompt = answers.begin(agent.instructions, _first_message(event), program.output_shape)
    prompt.tools = program.offers
    final = answers.Answers(run, prompt, program.output_shape, agent.max_output_retries)
    toolbox = Toolbox(program.gateway, agent.tools, run, event)
    # An operator's retry grants the allowance again.
    calls_left = program.max_tool_calls * run.journal.generation

    for round in itertools.count(1):
        path = f"turn{round}"
        turn = await model.turn(run, path, round, prompt)
        prompt.messages.append(turn)
        if not turn.calls:
            with contextlib.suppress(answers.WrongAnswer):
                return await final.accept(path, turn)
            continue
        calls_left -= len(turn.calls)
        # Calls that have begun are seen through, even if a deploy has lowered the limit.
        if calls_left < 0 and not any(
            entry.path.startswith(f"{path}/call") for entry in run.journal
        ):
            reason = f"The model asked for more than max_tool_calls ({program.max_tool_calls})."
            raise StepFailed(reason, cause="too_many_tool_calls", step=path)
        prompt.messages.append(await _act(toolbox, path, round, turn.calls))


def _first_message(event: Event) -> str:
    shown = {"attributes": event.attributes, "data": event.data} if event.attributes else event.data
    return exact_json.dumps(shown).decode()


async def _act(
    toolbox: Toolbox, path: str, round: int, calls: list[dict[str, str]]
) -> list[CallResult]:
    pending = []
    for position, call in enumerate(calls, 1):
        try:
            arguments = exact_json.loads(call["arguments"])
        except exact_json.JsonError:
            arguments = call["arguments"]  # Never repaired; the gateway refuses it.
        key = toolbox.identify(call["name"], arguments)
        pending.append(toolbox.call(f"{path}/call{position}", round, call["name"], arguments, key))
    # Every call ends before a failure ends the task, so that no write is left half-way.
    results = await asyncio.gather(*pending, return_exceptions=True)
    return [_observe(call["id"], result) for call, result in zip(calls, results, strict=True)]


def _observe(call_id: str, result: Any) -> CallResult:
    if isinstance(result, StepFailed) and result.cause != UNCONFIRMED:
        shown = {"status": "error", "cause": result.cause, "message": str(result)}
        return CallResult(call_id, exact_json.dumps(shown).decode(), is_error=True)
    if isinstance(result, BaseException):
        raise result
    shown = {"status": "ok", "data": result["data"]}
    if notes := [note for name, note in _NOTES.items() if name in result]:
        shown["note"] = " ".join(notes)
    if "edited_to" in result:
        shown["arguments"] = result["edited_to"]
    return CallResult(call_id, exact_json.dumps(shown).decode(), is_error=False)
