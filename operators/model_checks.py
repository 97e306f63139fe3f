"""Tries an agent's model as the agent would use it, and asks whether it is to be shut down."""

import contextlib
import difflib
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any, Literal

from stepline.agents.loop.conversation import opening_prompt
from stepline.agents.models import replies, tokens
from stepline.agents.models.endpoints import Endpoint
from stepline.agents.models.exchange import ReadyModel, canary_for
from stepline.agents.program import Program
from stepline.schemas.definitions import Model
from stepline.schemas.errors import SteplineError, Uncertain
from stepline.schemas.support import brief
from stepline.tools.downstream.transport import Transport

Remark = tuple[Literal["ok", "warning", "error"], str]


async def check(program: Program, ready: ReadyModel) -> AsyncIterator[Remark]:
    model, prompt = ready.definition, canary_for(opening_prompt(program))
    may_respond = model.vendor == "azure" or not model.base_url
    if model.wire_format == "chat" and not model.api and model.chat_only_options and may_respond:
        yield (
            "warning",
            f"It stays on chat completions, because only that API has its option "
            f"{', '.join(model.chat_only_options)}. OpenAI's current models take tools there only "
            "with reasoning off. Remove the option, or replace it with its form in Responses.",
        )
    listed = await _listed_models(model, program.catalogue.transport)
    if ending := _ending(listed.get(model.model_id, {})):
        yield ending
    try:
        turn = await ready.route(prompt, len)
    except (SteplineError, Uncertain) as error:
        yield "error", f"{brief(str(error)).rstrip('.')}. {_fix(model, listed, bool(prompt.tools))}"
        return
    if tokens.room_left(model, prompt) <= 0:
        yield "error", "The instructions, tools and max_output_tokens alone exceed context_tokens."
    if turn.stop == "cut_off":
        yield "warning", "Even a short answer hit the limit on output. Raise max_output_tokens."
    sent = [f"its {len(prompt.tools)} tools" if len(prompt.tools) > 1 else "its tool"]
    sent = sent * bool(prompt.tools) + ["its output schema"] * bool(prompt.output_schema)
    carrying = f", with {' and '.join(sent)}" if sent else ""
    yield "ok", f"It answers the agent '{program.name}'{carrying}."


async def _listed_models(model: Model, transport: Transport) -> dict[str, Any]:
    """Empty if the server has no such list, or does not show it to this key."""
    with contextlib.suppress(SteplineError, Uncertain, LookupError, TypeError):
        if not model.provider and (reply := await Endpoint(model, transport).list_models()):
            return {item["id"]: item for item in replies.documents_in(reply)[0]["data"]}
    return {}


def _ending(facts: dict[str, Any]) -> Remark | None:
    day = str(facts.get("shutdown_date") or facts.get("retires_at") or "")[:10]
    if day and day <= datetime.now(UTC).date().isoformat():
        return "error", f"It was shut down on {day}. Name its successor."
    if day or facts.get("lifecycle") == "deprecated":
        return "warning", f"It will be shut down{f' on {day}' * bool(day)}. Move to its successor."
    return None


def _fix(model: Model, listed: dict[str, Any], has_tools: bool) -> str:
    # A server may answer to an alias that it does not list, so only a failure makes this count.
    if listed and model.model_id not in listed:
        nearest = difflib.get_close_matches(model.model_id, listed, n=3, cutoff=0)
        return f"The model {model.model_id} is unknown there. The nearest: {', '.join(nearest)}."
    if has_tools and model.wire_format == "chat":
        return "Check its name, base_url and api_key, and whether its tools need `api: responses`."
    return "Check its name, base_url and api_key."
