"""How a contract is declared: what a reply must satisfy, and what a model may see of it."""

from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from stepline.schemas.support import Expression

from .parts import CALL_VARIABLES, Definition, Name, Pointer, ShapeOrFile, rule

ReplyRule = Annotated[Expression, rule(*CALL_VARIABLES, "reply")]


class ContractField(Definition):
    path: Pointer
    optional: bool = False
    null_means: str | None = Field(default=None, min_length=1)
    fields: "dict[str, ContractField] | None" = None

    @model_validator(mode="before")
    @classmethod
    def _from_pointer(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given


class Meaning(Definition):
    holds: ReplyRule
    name: str | None = None
    otherwise: Literal["fail", "ask"] = "fail"

    @model_validator(mode="before")
    @classmethod
    def _from_rule(cls, given: Any) -> Any:
        return {"holds": given} if isinstance(given, str) or callable(given) else given

    @property
    def label(self) -> str:
        return self.name or str(getattr(self.holds, "__name__", self.holds))


class DeclaredError(Definition):
    """A business error: the server understood the call, and its answer is no."""

    name: Name
    status: int | None = Field(default=None, ge=400, le=499)
    when: ReplyRule | None = None
    shape: ShapeOrFile | None = Field(default=None, alias="schema")
    fields: dict[str, ContractField] = {}

    @model_validator(mode="after")
    def _can_be_recognised(self) -> Self:
        if self.status is None and self.when is None:
            raise ValueError("say how to recognise the error: set 'status', 'when' or both")
        if self.status in (401, 408, 429):
            raise ValueError(f"HTTP {self.status} is a fault of the service, not an answer")
        return self


class Terms(Definition):
    shape: ShapeOrFile | None = Field(default=None, alias="schema")
    fields: dict[str, ContractField] | None = None
    rules: list[Meaning] = []
    errors: list[DeclaredError] = []


class Detection(Definition):
    header: str | None = None
    field: Pointer | None = None
    equals: str | None = Field(default=None, coerce_numbers_to_str=True)

    @model_validator(mode="after")
    def _looks_at_one_place(self) -> Self:
        if (self.header is None) == (self.field is None):
            raise ValueError("give either 'header' or 'field'")
        return self


class Version(Terms):
    name: str = Field(coerce_numbers_to_str=True)
    detect: Detection
    until: date | None = None


class Contract(Terms):
    """Its own terms hold for every version, beside that version's."""

    versions: list[Version] = []
    on_failure: Literal["insufficient_information", "stop", "ask"] = "insufficient_information"
    message: str | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _versions_differ(self) -> Self:
        for part in ("name", "detect"):
            if len({getattr(version, part) for version in self.versions}) < len(self.versions):
                raise ValueError(f"two versions have the same '{part}'")
        return self

    @property
    def all_terms(self) -> list[Terms]:
        return [self, *self.versions]

    @property
    def lists_fields(self) -> bool:
        in_versions = [version.fields is not None for version in self.versions]
        return self.fields is not None or (bool(in_versions) and all(in_versions))

    @property
    def may_ask(self) -> bool:
        rules = (rule for terms in self.all_terms for rule in terms.rules)
        return self.on_failure == "ask" or any(rule.otherwise == "ask" for rule in rules)
