"""Checks a JSON value against a JSON Schema or a Python type. Messages never quote the value."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import jsonschema_rs
from pydantic import TypeAdapter, ValidationError

from stepline.schemas import exact_json

_MAX_PROBLEMS = 5


class ShapeError(ValueError):
    """A value does not have the expected shape."""

    def __init__(self, problems: Sequence[tuple[Sequence[str | int], str]]) -> None:
        super().__init__(
            "; ".join(f"at /{'/'.join(map(str, place))}: {text}" for place, text in problems)
        )


def check_schema(schema: dict[str, Any]) -> None:
    """Raise ValueError unless this is a usable JSON Schema."""
    import jsonschema  # Slow to import, and only needed while definitions load.

    dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        dialect.check_schema(schema)
        Shape(schema)
    except (jsonschema.SchemaError, jsonschema_rs.ValidationError) as error:
        raise ValueError(f"this is not a valid JSON Schema: {error.message}") from None


class Shape:
    def __init__(self, source: Any) -> None:
        self._source = source
        self._checker: Any
        if isinstance(source, dict):
            self._checker = jsonschema_rs.validator_for(
                exact_json.with_decimals(source),
                validate_formats=True,
                mask="the value",
                offline=True,
            )
        else:
            self._checker = TypeAdapter(source)

    @property
    def schema(self) -> dict[str, Any]:
        if isinstance(self._checker, TypeAdapter):
            return self._checker.json_schema()
        return dict(self._source)

    def parse(self, value: Any) -> Any:
        """The value itself for a schema, or an instance for a Python type."""
        if isinstance(self._checker, TypeAdapter):
            return self._instance(value)
        problems = self._checker.iter_errors(exact_json.with_decimals(value))
        if found := [
            (item.instance_path, item.message) for item in islice(problems, _MAX_PROBLEMS)
        ]:
            raise ShapeError(found)
        return value

    def listed(self, value: Any) -> Any:
        """The value with only the fields that a Python type lists, and no defaults filled in."""
        return self._checker.dump_python(self._instance(value), by_alias=True, exclude_unset=True)

    def _instance(self, value: Any) -> Any:
        try:
            instance = self._checker.validate_json(exact_json.dumps(value), strict=True)
            if exact_json.has_spelled_floats(value):
                # pydantic reads JSON numbers as doubles, which would round a Decimal field.
                return self._checker.validate_python(value, strict=False)
        except ValidationError as error:
            problems = error.errors(include_input=False)[:_MAX_PROBLEMS]
            raise ShapeError([(item["loc"], item["msg"]) for item in problems]) from None
        return instance
