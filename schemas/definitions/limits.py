"""How quotas and budgets are declared."""

from typing import Literal, Self

from pydantic import Field, model_validator

from .model import Model
from .parts import DAY, Definition


class Quota(Definition):
    """A limit on the use of one service, in a sliding window that all workers share. A call over
    the limit waits for room. Give either `calls` or `tokens`.
    """

    downstream: str
    """The service to limit. A tool's is its URL's host (with the port, if the URL has one), its MCP
    server or its name. A model's is its name. Their own key `downstream` replaces that.
    """
    per: Literal["agent", "user", "tenant"] | None = None
    """Gives each agent, user or tenant a limit of its own. By default all share one."""
    calls: int | None = Field(default=None, gt=0)
    """How many calls may begin in the window."""
    tokens: int | None = Field(default=None, gt=0)
    """How many tokens a model may use in the window."""
    seconds: float = Field(ge=0.1, le=DAY)
    """The length of the window."""

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        if (self.calls is None) == (self.tokens is None):
            raise ValueError("give either 'calls' or 'tokens'; for both, list two quotas")
        return self


class Budget(Definition):
    """What an agent, or one of its task types, may spend in a UTC day. Give at least one of
    `calls`, `tokens` and `money`. Calls under way can overshoot it.
    """

    task_type: str | None = None
    """Counts only tasks to which the agent's `task_type` gave this label."""
    calls: int | None = Field(default=None, ge=0)
    """How many calls of models and tools are allowed."""
    tokens: int | None = Field(default=None, ge=0)
    """How many tokens are allowed."""
    money: float | None = Field(default=None, ge=0)
    """How much money is allowed. Each of the agent's models then needs `prices`."""
    then: Literal["ask", "read_only", "cheaper_model"] = "ask"
    """What happens once the budget is spent. With `ask`, each task waits until a person decides or
    the day ends. With `read_only`, writes are refused and the model is told. With `cheaper_model`,
    turns go to this budget's `model`.
    """
    model: Model | None = None
    """The model to use with `then: cheaper_model`."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not self.limits:
            raise ValueError("a budget needs 'calls', 'tokens' or 'money'")
        if (self.then == "cheaper_model") != (self.model is not None):
            raise ValueError("'then: cheaper_model' and 'model' go together")
        return self

    @property
    def limits(self) -> dict[str, float]:
        given = {"calls": self.calls, "tokens": self.tokens, "money": self.money}
        return {unit: limit for unit, limit in given.items() if limit is not None}
