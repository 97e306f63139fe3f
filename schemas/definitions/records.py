"""How a list of records is declared, in a tool's reply or in an event."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from stepline.schemas.support import Expression

from .parts import CALL_VARIABLES, Definition, Pointer, rule


class NextPage(Definition):
    """How to ask for the next page. Each page is a step, and does not count towards
    `max_tool_calls`.
    """

    style: Literal["cursor", "page", "offset", "link"] = "cursor"
    """How pages are named: by a `cursor` in the reply, by their `page` number, by the `offset` of
    records so far, or by a `link`. Only an HTTP tool can follow links.
    """
    parameter: str | None = None
    """The parameter that carries the cursor, number or offset. Every style but `link` needs it."""
    cursor: Pointer | None = None
    """Where the next page's cursor is in the reply. The style `cursor` needs it."""
    url: Pointer | None = None
    """Where the next page's link is in the reply, for the style `link`. By default it is in the
    `Link` header.
    """
    first: int = 1
    """The number of the first page, for the style `page`."""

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
    """A list of records that Stepline counts on its way to the model, so that none is lost
    unnoticed.
    """

    items: Pointer
    """Where the list is."""
    id: Pointer
    """Where the ID is within each record."""
    total: Pointer | None = None
    """Where the source states how many records there are in all."""
    key_fields: list[str] = []
    """The fields to show if the whole list does not fit the model's window. The model then gets a
    tool that gives one record whole.
    """


class Records(RecordList):
    """A list of records in a read's reply, which Stepline fetches page by page and counts on its
    way to the model. The tool's contract applies to each record.
    """

    total_header: str | None = None
    """The header in which the source states how many records there are in all."""
    expected: Annotated[Expression, rule(*CALL_VARIABLES)] | None = None
    """Gives the count or the IDs that the list must have, from knowledge outside the reply."""
    next: NextPage | None = None
    """How to ask for the next page. By default there is one page."""
    limit: int | None = Field(default=None, gt=0)
    """Makes the tool a search, which takes only this many records. The model is told if more exist.
    """
    max_pages: int = Field(default=1000, gt=0)
    """With more pages than this, the task ends as `insufficient_information`."""
