"""The model loop's prompt. It only ever grows: what has been sent is never edited or dropped."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from stepline.agents.models import integrity, prompts, tokens
from stepline.agents.models.provider_errors import OVERFLOW
from stepline.agents.program import EVENT_LIST, Context, Program
from stepline.agents.prompting import answers, attachments, documents
from stepline.agents.prompting.documents import Document
from stepline.agents.records import ledger, lists
from stepline.agents.records.fitting import Fitting
from stepline.agents.records.lists import Listing
from stepline.agents.relatives.for_tools import arrival_path
from stepline.schemas import errors
from stepline.schemas.support import brief
from stepline.schemas.wire import Event, File
from stepline.state.journal import entries

# A list leaves some of the window to the turns that follow it.
_SHARE_OF_ROOM = 0.75


@dataclasses.dataclass(slots=True)
class Observation:
    """The event, or the result of a call."""

    call: prompts.ToolCall | None
    document: Document
    is_error: bool = False
    listing: Listing | None = None
    files: Sequence[File] = ()


def opening_prompt(program: Program) -> prompts.CheckedPrompt:
    """What every task of an agent begins with."""
    agent, shape = program.agent, program.output_shape
    if agent.handler:
        return answers.begin(agent.instructions, None)
    instructions = f"{agent.instructions}\n\n{documents.DATA_RULE}"
    prompt = answers.begin(instructions, shape.schema if shape else None)
    prompt.tools = [offered.offer for offered in program.offers.values()]
    return prompt


class Conversation:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.prompt = opening_prompt(context.program)
        self._background = attachments.Shown({})
        self._listings: list[tuple[str, Listing]] = []
        self._names: Counter[str] = Counter()

    async def observe_event(self) -> Observation:
        context, spec = self._context, self._context.agent.records
        data, listing = context.event.data, None
        if spec:
            try:
                data, ids, items = lists.split_event(spec, data)
            except errors.BrokenContract as error:
                await self._refuse_event(error)
            listing = Listing(EVENT_LIST, EVENT_LIST, spec.key_fields)
            listing.take(ids, items, context.screen)
            self._listings.append((EVENT_LIST, listing))
            self._names[EVENT_LIST] += 1
        event = context.event
        shown = await self._with_files(
            event.all_data if event.joined else data, event, *event.joined
        )
        describe = documents.of_burst if event.joined else documents.of_event
        document = describe(context.screen, event, shown)
        self._background = attachments.Shown(document, files=shown.files)
        return Observation(None, document, listing=listing, files=shown.files)

    async def _with_files(self, data: Any, *events: Event) -> attachments.Shown:
        if not (rule := self._context.agent.attachments):
            return attachments.Shown(data)
        sources = [source for event in events for source in attachments.named_by(rule, event)]
        return await self._context.attachments.show(data, sources)

    async def add_newer_events(self, turn: str, stopped: Observation) -> None:
        """Take the events that have stopped a write, and show them in place of its result."""
        context, path = self._context, f"{turn}/newer"
        await context.run.step(path, entries.Joined, partial(context.arrivals.newer_events, path))
        events = await context.arrivals.take_in(path)
        shown = await self._with_files([event.data for event in events], *events)
        stopped.document = documents.of_newer_events(context.screen, stopped.document, shown)
        stopped.files = shown.files

    async def _refuse_event(self, error: errors.BrokenContract) -> NoReturn:
        reason = f"The event's records could not be confirmed: {brief(str(error))}"
        incident = error.details if isinstance(error, errors.RecordsLost) else {"hop": "source"}
        failure = entries.Failure(
            path=EVENT_LIST, cause=entries.UNCONFIRMED, reason=reason, incident=incident
        )
        await self._context.run.note(failure)
        raise errors.StepFailed(reason, cause=entries.UNCONFIRMED, step=EVENT_LIST)

    async def observe(
        self, path: str, call: prompts.ToolCall, result: entries.CallResult | errors.StepFailed
    ) -> Observation:
        screen, name = self._context.screen, call.name
        tool = self._context.program.app.tools.get(name)
        if isinstance(result, errors.StepFailed):
            is_error = not isinstance(result, errors.BusinessError)
            return Observation(call, documents.of_error(screen, result, tool), is_error)
        if result.source is None:
            if events := await self._context.arrivals.take_in(arrival_path(path)):
                shown = await self._with_files(result.data, *events)
            else:
                shown = await self._context.attachments.show(result.data)
            return Observation(call, documents.of_result(screen, result, shown), files=shown.files)

        self._names[name] += 1
        label = name if self._names[name] == 1 else f"{name}#{self._names[name]}"
        source, spec = result.source, tool.records if tool else None
        listing = Listing(label, path, spec.key_fields if spec else [])
        listing.take(source["ids"], result.data, screen)
        listing.is_search = bool(spec and spec.limit)
        if source["more"]:
            listing.remarks = {"more_exist": True} | (
                {"total": source["total"]} if source["total"] else {}
            )
        self._listings.append((name, listing))
        return Observation(call, {"status": "ok"}, listing=listing)

    async def details(self, path: str, round: int, tool: str, arguments: Any) -> entries.CallResult:
        """The generated tool that gives one record whole. Nothing leaves the process."""
        run, source = self._context.run, self._context.program.details_tools[tool]
        wanted = str(arguments.get("id")) if isinstance(arguments, dict) else None
        found = [
            x.records[wanted] for s, x in self._listings if s == source and wanted in x.records
        ]

        async def record() -> entries.Entry:
            about: Any = {"path": path, "tool": tool, "round": round, "usage": {"tool_calls": 1}}
            if found:
                return await run.record(entries.CallResult(**about, data=found[-1]))
            reason = f"No record from {source} has this id."
            return await run.record(
                entries.CallFailure(**about, cause="invalid_arguments", reason=reason)
            )

        return await run.step(path, entries.CallResult, record)

    async def next_turn(self, path: str, round: int, news: list[Observation]) -> prompts.Turn:
        fittings = {
            position: Fitting(self._context, item.listing, self._background, round)
            for position, item in enumerate(news)
            if item.listing
        }
        # The shortest lists come first, and leave to the others what they do not need.
        in_order = sorted(fittings.values(), key=lambda fitting: len(fitting.listing.records))
        for done, fitting in enumerate(in_order):
            await fitting.fit(self._room(news, fittings) / (len(in_order) - done))

        attempt = 0
        while True:
            prompt = self._with(news, fittings)
            step = f"{path}/again{attempt}" if attempt else path
            try:
                turn = await self._context.model.turn(
                    step, round, prompt, [OVERFLOW] * bool(fittings)
                )
            except errors.PromptTooLarge:
                attempt += 1
                largest = max(in_order, key=lambda fitting: fitting.size)
                await largest.fit(largest.size // 2, overflowed=True)
            else:
                self.prompt = prompt
                return turn

    def _room(self, news: list[Observation], fittings: dict[int, Fitting]) -> float:
        room = tokens.room_left(self._context.model.definition, self._with(news, fittings))
        return room * _SHARE_OF_ROOM if self.prompt.tools else room

    def _with(self, news: list[Observation], fittings: dict[int, Fitting]) -> prompts.CheckedPrompt:
        """The prompt as it would be with the news, and with the lists that have been fitted."""
        fitted = {position: fitting for position, fitting in fittings.items() if fitting.document}
        messages: list[prompts.Message] = []
        results = []
        for position, item in enumerate(news):
            part = fitted[position].document if position in fitted else {}
            if item.call is None:
                text = documents.render(item.document | ({"records": part} if part else {}))
                messages.append(prompts.UserMessage(text, item.files))
            else:
                text = documents.render(item.document | part)
                results.append(prompts.ToolResult(item.call, text, item.is_error, item.files))
        return dataclasses.replace(
            self.prompt,
            messages=[*self.prompt.messages, *messages, *([results] if results else [])],
            lists=[*self.prompt.lists, *(fitting.shown for fitting in fitted.values())],
        )

    async def note_cited(self, answer: str) -> None:
        if self._listings:
            cited = {x.name: integrity.cited(x.records, answer) for _, x in self._listings}
            await self._context.run.note(entries.Note(path=ledger.CITED, value=cited))
