"""An agent's definition, prepared once for all of its tasks."""

from stepline.agents.models.client import Complete, HttpModel, ModelSteps
from stepline.agents.models.turns import ToolOffer
from stepline.schemas.app_definition import App
from stepline.schemas.events import Intake
from stepline.schemas.shapes import Shape
from stepline.tools.gateway import Gateway
from stepline.tools.retries import Downstream
from stepline.tools.transport import Transport


class Program:
    def __init__(
        self,
        app: App,
        name: str,
        gateway: Gateway,
        transport: Transport,
        complete: Complete | None = None,
    ) -> None:
        self.app = app
        self.name = name
        self.agent = agent = app.agents[name]
        self.id = app.agent_id(name)
        self.version = app.agent_version(name)
        self.gateway = gateway
        self.intake = Intake(self.id, agent)
        self.output_shape = Shape(agent.output_schema) if agent.output_schema else None
        self.max_tool_calls = (
            app.agent_session.max_tool_calls
            if agent.max_tool_calls is None
            else agent.max_tool_calls
        )
        self.offers = [
            ToolOffer(tool, app.tools[tool].description, gateway.tools[tool].invoker.parameters)
            for tool in agent.tools
        ]
        execution = app.tool_execution
        self.model = (
            ModelSteps(agent.model, complete or HttpModel(agent.model, transport), execution)
            if agent.model
            else None
        )
        self._downstreams: dict[str, Downstream] = {}

    def downstream(self, function_name: str) -> Downstream:
        """What a handler's step depends on is unknown, so each function stands for its own."""
        if function_name not in self._downstreams:
            downstream = Downstream(f"step {function_name}", self.app.tool_execution)
            self._downstreams[function_name] = downstream
        return self._downstreams[function_name]
