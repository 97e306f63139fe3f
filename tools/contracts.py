"""Reduces a reply to the fields that its contract lists. Nothing ever fills a gap."""

from typing import Any

from jsonpointer import EndOfList, JsonPointer

from stepline.schemas.shapes import Shape, ShapeError
from stepline.schemas.tool_definition import Contract
from stepline.tools.faults import BrokenContract

MISSING: Any = object()


def find(value: Any, pointer: str) -> Any:
    """What a JSON Pointer names, or MISSING."""
    path = JsonPointer(pointer)
    for part in path.parts:
        # The library would index into text.
        if not isinstance(value, dict | list):
            return MISSING
        value = JsonPointer.from_parts([part]).resolve(value, MISSING)
    return MISSING if isinstance(value, EndOfList) else value


def require(value: Any, pointer: str) -> Any:
    found = find(value, pointer)
    if found is MISSING:
        raise BrokenContract(f"{pointer} is missing")
    return found


class ContractCheck:
    def __init__(self, contract: Contract | None) -> None:
        self._contract = contract
        self._shape = Shape(contract.shape) if contract and contract.shape else None

    @property
    def result_schema(self) -> dict[str, Any]:
        """What a checked reply looks like, for a person who has to supply one."""
        if self._contract is None:
            return {}
        fields = self._contract.fields
        return {
            "type": "object",
            "properties": {name: {} for name in fields},
            "required": [name for name, field in fields.items() if not field.optional],
            "additionalProperties": False,
        }

    def apply(self, reply: Any) -> Any:
        if self._contract is None:
            return reply
        if self._shape:
            try:
                self._shape.parse(reply)
            except ShapeError as error:
                raise BrokenContract(str(error)) from None
        found = {
            name: (find if field.optional else require)(reply, field.path)
            for name, field in self._contract.fields.items()
        }
        return {name: value for name, value in found.items() if value is not MISSING}
