"""How a topic of the user's own is written: by a tool, or with an agent's output."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from stepline.schemas.support import Expression

from . import parts

_OUTPUT_VARIABLES = (*parts.TASK_VARIABLES, "output")


class Destination(parts.Definition):
    topic: parts.TopicName
    key: Annotated[Expression, parts.rule(*parts.CALL_VARIABLES)] | None = None
    codec: parts.CodecFile | None = Field(default=None, alias="schema")
    subject: str | None = Field(default=None, min_length=1)
    registry: bool = True
    cloudevent: dict[Annotated[str, Field(pattern="^[a-z0-9]+$")], str] | None = None

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.cloudevent is not None and not all(map(self.cloudevent.get, ("source", "type"))):
            raise ValueError("a CloudEvent needs 'source' and 'type'")
        if self.subject and not self.registry:
            raise ValueError("a 'subject' is in the registry; remove one of the two keys")
        return self


class OutputDestination(Destination):
    key: Annotated[Expression, parts.rule(*_OUTPUT_VARIABLES)] | None = None
    when: Annotated[Expression, parts.rule(*_OUTPUT_VARIABLES)] | None = None
