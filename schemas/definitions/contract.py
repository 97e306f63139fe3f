"""How a contract is declared: what a reply must satisfy, and what a model may see of it."""

from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from stepline.schemas.support import Expression

from .parts import CALL_VARIABLES, Definition, Name, Pointer, ShapeOrFile, rule

ReplyRule = Annotated[Expression, rule(*CALL_VARIABLES, "reply")]


class ContractField(Definition):
    """One field that a reply must have and that the model may see. A pointer alone is short for
    `path`.
    """

    path: Pointer
    """Where the field is in the reply."""
    optional: bool = False
    """Allows the field to be absent."""
    null_means: str | None = Field(default=None, min_length=1)
    """Allows the field to be null, and tells the model what null means."""
    fields: "dict[str, ContractField] | None" = None
    """For an object or a list of objects, the fields within it that pass. Without this, an object
    passes whole.
    """

    @model_validator(mode="before")
    @classmethod
    def _from_pointer(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given


class Meaning(Definition):
    """A check that a reply makes sense. A rule alone is short for `holds`."""

    holds: ReplyRule
    """Must be true of the raw reply."""
    name: str | None = None
    """What reports call this check. By default it is the rule's text, or its function's name."""
    otherwise: Literal["fail", "ask"] = "fail"
    """What happens if the rule is false. `fail` breaks the contract, and `ask` lets a person
    confirm the reply.
    """

    @model_validator(mode="before")
    @classmethod
    def _from_rule(cls, given: Any) -> Any:
        return {"holds": given} if isinstance(given, str) or callable(given) else given

    @property
    def label(self) -> str:
        return self.name or str(getattr(self.holds, "__name__", self.holds))


class DeclaredError(Definition):
    """A business error: the server understood the call, and its answer is no. Give `status`, `when`
    or both to recognise it.
    """

    name: Name
    """What the model is told, and the `name` of the `BusinessError` that a handler gets."""
    status: int | None = Field(default=None, ge=400, le=499)
    """The HTTP status of such a reply. It cannot be 401, 408 or 429, which are faults of the
    service.
    """
    when: ReplyRule | None = None
    """True for such a reply. It counts as false if a field that it reads is missing, so rehearse
    it.
    """
    shape: ShapeOrFile | None = Field(default=None, alias="schema")
    """The shape that such a reply must have."""
    fields: dict[str, ContractField] = {}
    """The fields of such a reply that the model sees, and that a handler gets as `data`."""

    @model_validator(mode="after")
    def _can_be_recognised(self) -> Self:
        if self.status is None and self.when is None:
            raise ValueError("say how to recognise the error: set 'status', 'when' or both")
        if self.status in (401, 408, 429):
            raise ValueError(f"HTTP {self.status} is a fault of the service, not an answer")
        return self


class Terms(Definition):
    shape: ShapeOrFile | None = Field(default=None, alias="schema")
    """The shape that the raw reply must have. A pydantic model is applied in strict mode."""
    fields: dict[str, ContractField] | None = None
    """The only fields that the model sees, each under the name that you give it. Each must be
    present and not null, unless it says otherwise.
    """
    rules: list[Meaning] = []
    """Checks that the reply makes sense, such as that it is about the item that was asked for."""
    errors: list[DeclaredError] = []
    """The business errors, which are valid answers. Of any other error reply, the model is told
    only the status.
    """


class Detection(Definition):
    """How a reply shows its version. Give either `header` or `field`."""

    header: str | None = None
    """The header that shows the version."""
    field: Pointer | None = None
    """The field of the reply that shows the version."""
    equals: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The value that it has in this version. Without this, it need only be present."""

    @model_validator(mode="after")
    def _looks_at_one_place(self) -> Self:
        if (self.header is None) == (self.field is None):
            raise ValueError("give either 'header' or 'field'")
        return self


class Version(Terms):
    """The terms for one version of an API. They add to those of the contract itself."""

    name: str = Field(coerce_numbers_to_str=True)
    """What reports call this version."""
    detect: Detection
    """How to recognise a reply of this version."""
    until: date | None = None
    """The last day on which this version is accepted."""


class Contract(Terms):
    """What a tool's reply must satisfy, and which of its fields a model may see. It is checked
    before the reply is used, cached or shown.
    """

    versions: list[Version] = []
    """Further terms for each version of the API. A reply of an unknown or expired version breaks
    the contract.
    """
    on_failure: Literal["insufficient_information", "stop", "ask"] = "insufficient_information"
    """What happens when a read's reply breaks the contract. With `insufficient_information` the
    model is told so, later writes are refused, and the task ends with that status. `stop` fails the
    task at once with `contract_violation`. With `ask`, a person supplies the fields or rejects. For
    a write, the result is always unknown.
    """
    message: str | None = Field(default=None, min_length=1)
    """The output of a task that ends as `insufficient_information` because of this tool."""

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
