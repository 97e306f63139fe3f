"""How quotas and budgets are declared."""

from typing import Literal, Self

from pydantic import Field, model_validator

from .model import Model
from .parts import DAY, Definition


class Quota(Definition):
    """A sliding window that all workers share."""

    downstream: str
    per: Literal["agent", "user", "tenant"] | None = None
    calls: int | None = Field(default=None, gt=0)
    tokens: int | None = Field(default=None, gt=0)
    seconds: float = Field(ge=0.1, le=DAY)

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        if (self.calls is None) == (self.tokens is None):
            raise ValueError("give either 'calls' or 'tokens'; for both, list two quotas")
        return self


class Budget(Definition):
    """What an agent, or one of its task types, may spend in a UTC day."""

    task_type: str | None = None
    calls: int | None = Field(default=None, ge=0)
    tokens: int | None = Field(default=None, ge=0)
    money: float | None = Field(default=None, ge=0)
    then: Literal["ask", "read_only", "cheaper_model"] = "ask"
    model: Model | None = None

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
