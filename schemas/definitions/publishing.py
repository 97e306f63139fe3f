"""How a topic of the user's own is written: by a tool, or with an agent's output."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from stepline.schemas.support import Expression

from . import parts

_OUTPUT_VARIABLES = (*parts.TASK_VARIABLES, "output")


class Destination(parts.Definition):
    """A topic of your own that a tool writes. The tool's arguments are the message."""

    topic: parts.TopicName
    """The topic. A worker creates it if it is missing, with the broker's retention."""
    key: Annotated[Expression, parts.rule(*parts.CALL_VARIABLES)] | None = None
    """Gives the message's key, as text, a whole number or `null`. By default it is the event's key.
    """
    codec: parts.CodecFile | None = Field(default=None, alias="schema")
    """The `.avsc`, `.proto` or `.json` file by which messages are written. `FILE.proto#Message`
    names another message than the file's first. By default messages are plain JSON.
    """
    subject: str | None = Field(default=None, min_length=1)
    """The schema's subject in the registry, by default `TOPIC-value`. Without `schema`, Stepline
    uses the version that is the latest when a worker first publishes.
    """
    registry: bool = True
    """With `false`, Stepline writes bare records even though a schema registry is set."""
    cloudevent: dict[Annotated[str, Field(pattern="^[a-z0-9]+$")], str] | None = None
    """Sends each message as a CloudEvent in binary mode, with these attributes. `source` and `type`
    are required.
    """

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.cloudevent is not None and not all(map(self.cloudevent.get, ("source", "type"))):
            raise ValueError("a CloudEvent needs 'source' and 'type'")
        if self.subject and not self.registry:
            raise ValueError("a 'subject' is in the registry; remove one of the two keys")
        return self


class OutputDestination(Destination):
    """A topic of your own that gets each completed task's output, before the task is closed."""

    key: Annotated[Expression, parts.rule(*_OUTPUT_VARIABLES)] | None = None
    """Gives the message's key, as text, a whole number or `null`. By default it is the event's key.
    """
    when: Annotated[Expression, parts.rule(*_OUTPUT_VARIABLES)] | None = None
    """Only outputs for which this is true are published. By default all are."""
