"""How a list of records is declared, in a tool's reply or in an event."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from stepline.schemas.support import Expression

from .parts import CALL_VARIABLES, Definition, Pointer, rule


class NextPage(Definition):
    style: Literal["cursor", "page", "offset", "link"] = "cursor"
    parameter: str | None = None
    cursor: Pointer | None = None
    url: Pointer | None = None
    first: int = 1

    @model_validator(mode="after")
    def _fits_its_style(self) -> Self:
        needed, allowed = {
            "cursor": ({"cursor", "parameter"}, set()),
            "page": ({"parameter"}, {"first"}),
            "offset": ({"parameter"}, set()),
            "link": (set[str](), {"url"}),
        }[self.style]
        given = self.model_fields_set - {"style"}
        if missing := sorted(needed - given):
            raise ValueError(f"'style: {self.style}' needs '{missing[0]}'")
        if extra := sorted(given - needed - allowed):
            raise ValueError(f"'{extra[0]}' does not go with 'style: {self.style}'")
        return self


class RecordList(Definition):
    items: Pointer
    id: Pointer
    total: Pointer | None = None
    key_fields: list[str] = []


class Records(RecordList):
    total_header: str | None = None
    expected: Annotated[Expression, rule(*CALL_VARIABLES)] | None = None
    next: NextPage | None = None
    limit: int | None = Field(default=None, gt=0)
    max_pages: int = Field(default=1000, gt=0)
