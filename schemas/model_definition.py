"""How a chat model is declared."""

from typing import Any

from pydantic import Field, field_validator, model_validator

from stepline.schemas import hosts
from stepline.schemas.definition_parts import Definition, HttpUrl, Seconds, Secret


class Prices(Definition):
    """Money per million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cached: float | None = Field(default=None, ge=0)

    def of(self, usage: dict[str, int]) -> float:
        cached = usage.get("cached_tokens", 0)
        return (
            (usage.get("input_tokens", 0) - cached) * self.input
            + cached * (self.input if self.cached is None else self.cached)
            + usage.get("output_tokens", 0) * self.output
        ) / 1e6


class Model(Definition):
    """A chat model. The name is `openai:MODEL` or `anthropic:MODEL`."""

    name: str
    base_url: HttpUrl | None = None
    api_key: Secret | None = None
    context_tokens: int | None = Field(default=None, gt=0)
    max_output_tokens: int | None = Field(default=None, gt=0)
    timeout_seconds: Seconds = 120
    max_retries: int = Field(default=2, ge=0)
    detect_truncation: bool = True
    downstream: str | None = None
    prices: Prices | None = None
    options: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @field_validator("name")
    @classmethod
    def _has_provider(cls, name: str) -> str:
        provider, _, model = name.partition(":")
        if provider not in ("openai", "anthropic") or not model:
            raise ValueError(
                "expected openai:MODEL or anthropic:MODEL; "
                "for any compatible server, use openai:MODEL with base_url"
            )
        return name

    @property
    def price_facts(self) -> dict[str, Any]:
        server = f"https://{hosts.origin(self.base_url)[1]}" if self.base_url else None
        return {"server": server, "prices": self.prices and self.prices.model_dump()}

    @property
    def downstream_name(self) -> str:
        return self.downstream or self.name
