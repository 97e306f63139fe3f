"""What the gateway needs from any kind of tool."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class CallContext:
    """Given to a Python tool that has a parameter of this type. The model does not see it."""

    task_id: str
    tool: str
    round: int
    idempotency_key: str
    headers: dict[str, str]


class Invoker(Protocol):
    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON Schema of the arguments."""

    @property
    def result_schema(self) -> dict[str, Any]: ...

    def check(self, arguments: dict[str, Any]) -> None:
        """Raise ValueError if the tool cannot take these arguments."""

    def read_reply(self, reply: Any) -> Any:
        """Apply the contract. Raises BrokenContract."""

    async def invoke(
        self,
        arguments: dict[str, Any],
        context: CallContext,
        last_check: Callable[[], None] | None = None,
    ) -> Any:
        """Make one attempt and return its checked result. A write passes `last_check`."""
