"""An agent's definition, prepared once for all of its tasks, and what one task works with."""

import inspect
from collections.abc import Callable
from functools import cache, cached_property
from types import FunctionType
from typing import Any

from stepline.schemas.definitions import Model
from stepline.schemas.definitions.signatures import underlying
from stepline.schemas.errors import DefinitionError
from stepline.schemas.settings import KafkaNames
from stepline.schemas.support import Shape
from stepline.schemas.wire import Event, Intake
from stepline.state.journal.entries import EVENT, Created
from stepline.state.runs import Run
from stepline.tools.calls import ReadyTool
from stepline.tools.catalogue import Catalogue
from stepline.tools.downstream.breaker import CircuitBreaker
from stepline.tools.formats.decoding import DecodingIntake
from stepline.tools.gateway import Gateway
from stepline.tools.recording import Recording

from .memory import TaskMemory
from .models import routes, tool_schemas
from .models.exchange import ReadyModel
from .models.routes import StandIn
from .models.steps import ModelSteps
from .prompting.attachments import Attachments
from .relatives.arrivals import Arrivals
from .relatives.children import Children
from .relatives.for_tools import RelativesOfTask
from .relatives.peers import Peers
from .relatives.signals import Signals

_DETAILS_PARAMETERS: dict[str, object] = {
    "type": "object",
    "required": ["id"],
    "properties": {"id": {"type": "string"}},
}
EVENT_LIST = "event"


def offer_of(name: str, tool: ReadyTool) -> tool_schemas.Offered:
    about = (tool.description, tool.invoker.parameters, tool.hidden_parameters)
    return tool_schemas.offer(name, *about)


class Program:
    def __init__(self, catalogue: Catalogue, name: str, stand_in: StandIn | None = None) -> None:
        self.catalogue = catalogue
        self.app = app = catalogue.app
        self.name = name
        self.agent = agent = app.agents[name]
        self.id = app.agent_id(name)
        self.version = app.agent_version(name)
        self.intake = DecodingIntake(self.id, agent)
        # Also of the agents that its tasks have delegated to.
        self.intakes: dict[str, Intake] = {name: self.intake}
        self.output_shape = Shape(agent.output_schema) if agent.output_schema else None
        self.output_tool: tuple[str, ReadyTool] | None = None
        if to := agent.publish:
            label = f"publish:{to.topic}"
            self.output_tool = (label, catalogue.output_tool(label, to))
            if to.codec and not (agent.handler or self.output_shape):
                self.output_shape = Shape(to.codec.json_schema)
        self.verdict_shape = Shape(agent.verdict_schema) if agent.verdict_schema else None
        self.max_tool_calls = (
            app.agent_session.max_tool_calls
            if agent.max_tool_calls is None
            else agent.max_tool_calls
        )
        self.models = [self._prepare(model, stand_in) for model in agent.models]
        self.signature = cache(lambda tool: app.tools[tool].signature(tool))
        self._breakers: dict[object, CircuitBreaker] = {}

        sources = {tool: app.tools[tool].records for tool in agent.tools} | {
            EVENT_LIST: agent.records
        }
        # By name, the generated tools that give a slimmed record whole, each with its source.
        self.details_tools = {
            f"{source[:56]}_details": source for source, r in sources.items() if r and r.key_fields
        }
        for taken in self.details_tools.keys() & set(agent.tools):
            raise DefinitionError(f"Rename the tool '{taken}': key_fields generates one so named.")
        self.offers = {} if agent.handler else self._offers()

    @cached_property
    def names(self) -> KafkaNames:
        return self.app.kafka_names(self.name)

    @cached_property
    def sources(self) -> list[str]:
        return self.app.sources(self.name)

    def _offers(self) -> dict[str, tool_schemas.Offered]:
        offers = {}
        for name in self.agent.tools:
            offers[name] = offer_of(name, self.catalogue.tools[name])
        for name, source in self.details_tools.items():
            description = f"All fields of one record from {source}."
            offers[name] = tool_schemas.offer(name, description, _DETAILS_PARAMETERS)
        if any(model.wire_format == "gemini" for model in self.agent.models):
            for name in (name for name in offers if name[0].isdigit()):
                raise DefinitionError(
                    f"Gemini refuses the tool '{name}'. Begin its name with a letter."
                )
        return offers

    def _prepare(self, model: Model, stand_in: StandIn | None) -> ReadyModel:
        policy = self.app.tool_execution.model_copy(update={"max_retries": model.max_retries})
        return ReadyModel(
            model,
            routes.through_stand_in(model, stand_in)
            if stand_in
            else routes.connect(model, self.catalogue.transport),
            self.catalogue.limiter(model.downstream_name),
            CircuitBreaker(f"model {model.name}", policy, has_limiter=True, is_model=True),
        )

    def foreign_model_breaker(self, name: str) -> CircuitBreaker:
        if (key := f"model {name}") not in self._breakers:
            policy = self.app.tool_execution
            self._breakers[key] = CircuitBreaker(key, policy, has_limiter=True, is_model=True)
        return self._breakers[key]

    def breaker(self, service: str | Callable[..., Any]) -> CircuitBreaker:
        """A step that names no service is taken to have one of its own: that of its code."""
        own = service.__code__ if isinstance(service, FunctionType) and not vars(service) else None
        if own and (found := self._breakers.get((own.co_filename, own))):
            return found
        function = None if isinstance(service, str) else inspect.unwrap(underlying(service))
        label = function.__qualname__ if function else str(service)
        code = getattr(function, "__code__", None)
        key = (code.co_filename, code) if code else label
        if key not in self._breakers:
            name = f"step {label}" if function else label
            self._breakers[key] = CircuitBreaker(name, self.app.tool_execution)
        return self._breakers[key]


class Context:
    """One task's run, with its ways to tools and to the model."""

    def __init__(
        self, program: Program, run: Run, event: Event, peers: Peers, shadow: Recording | None
    ) -> None:
        self.program = program
        self.agent = program.agent
        self.run = run
        self.event = event
        self.peers = peers
        first = run.journal.replay or run.journal.find(EVENT, Created)
        # Of the agent as it was when the task, or its replay, began.
        self.version = (first and first.version) or program.version
        self.screen = program.catalogue.screen
        self.shadow = shadow
        self.memory = TaskMemory(self.agent.memory, run, event) if self.agent.memory else None

    @cached_property
    def gateway(self) -> Gateway:
        about = (self.agent, self.run, self.event, RelativesOfTask(self.arrivals, self.children))
        return Gateway(self.program.catalogue, *about, self.shadow)

    @cached_property
    def arrivals(self) -> Arrivals:
        return Arrivals(self.agent, self.run, self.event, self.peers, self.memory)

    @cached_property
    def children(self) -> Children:
        return Children(self.program.app, self.program.intakes, self.run, self.event, self.peers)

    @cached_property
    def signals(self) -> Signals:
        return Signals(self.run, self.peers)

    @cached_property
    def attachments(self) -> Attachments:
        return Attachments(self.run, self.program.catalogue.downloads, self.shadow)

    @cached_property
    def model(self) -> ModelSteps:
        spending, capture = self.gateway.spending, self.agent.capture
        preferred = len(self.agent.preferred_models)
        return ModelSteps(self.program.models, preferred, self.run, self.event, spending, capture)
