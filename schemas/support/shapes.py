"""Checks a JSON value against a JSON Schema or a Python type. Messages never quote the value."""

import difflib
from collections.abc import Collection
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import Any

import jsonschema_rs  # Checks a value over 100 times as fast as jsonschema does.
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from stepline.schemas.errors import Problem, ShapeError

from . import exact_json, json_schemas, python_values
from .json_schemas import SchemaFile
from .logs import log

_MAX_PROBLEMS = 5
_JSON_TYPES = {
    "boolean": bool,
    "integer": int,
    "number": float | Decimal,
    "string": str,
    "array": list,
    "object": dict,
}


def json_type(value: Any) -> str:
    kinds: dict[str, Any] = _JSON_TYPES
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), "null")


def check_schema(source: dict[str, Any] | SchemaFile) -> None:
    """Raise ValueError unless this is a usable JSON Schema."""
    # It lists each dialect's keywords, which jsonschema_rs does not. It is slow to import.
    import jsonschema

    schema = source.schema if isinstance(source, SchemaFile) else source
    stated = schema.get("$schema", "") if isinstance(schema, dict) else ""
    if not (isinstance(schema, dict | bool) and isinstance(stated, str)):
        raise ValueError("this is not a valid JSON Schema: give an object, with text as $schema")
    dialect: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        # Python's own regular expressions lack some of what JSON Schema's have.
        dialect.check_schema(schema, format_checker=None)
        Shape(source)
        json_schemas.rewrite(schema, lambda part: _warn_of_typos(part, dialect.VALIDATORS))
    except (jsonschema.SchemaError, jsonschema_rs.ValidationError) as error:
        raise ValueError(f"this is not a valid JSON Schema: {error.message}") from None


def _warn_of_typos(part: dict[str, Any], keywords: Collection[str]) -> None:
    """JSON Schema ignores a keyword that it does not know, and the check with it."""
    for name in part.keys() - {*keywords, "minContains", "maxContains"}:
        for nearest in difflib.get_close_matches(name, keywords, n=1, cutoff=0.85):
            log.error("a schema has an unknown keyword", keyword=name, did_you_mean=nearest)


def _prepared(schema: Any) -> Any:
    return exact_json.with_decimals(json_schemas.rewrite(schema, json_schemas.allow_null))


def _validator(source: dict[str, Any] | SchemaFile) -> Any:
    options: dict[str, Any] = {"validate_formats": True, "mask": "the value"}
    if isinstance(source, dict):
        return jsonschema_rs.validator_for(_prepared(source), offline=True, **options)
    options |= {"retriever": lambda uri: _prepared(source.retrieve(uri))}
    return jsonschema_rs.validator_for(
        _prepared(source.schema), base_uri=source.base_uri, **options
    )


def _schema_problem(error: Any) -> Problem:
    keyword, details = error.kind.name, error.kind.as_dict()
    if keyword == "anyOf":
        # Of an optional value's forms only one has its type, and that one says what is wrong.
        firsts = [errors[0] for errors in details["context"] if errors]
        meant = [
            e for e in firsts if (e.kind.name, e.instance_path) != ("type", error.instance_path)
        ]
        if len(meant) == 1:
            return _schema_problem(meant[0])
    if keyword == "required":
        place = [*error.instance_path, details["property"]]
        return Problem(place, error.message, "a value", "missing")
    expected = " or ".join(details["types"]) if keyword == "type" else f"to satisfy {keyword}"
    return Problem(error.instance_path, error.message, expected, json_type(error.instance))


def _type_problem(error: ErrorDetails) -> Problem:
    if error["type"] == "missing":
        return Problem(error["loc"], error["msg"], "a value", "missing")
    # A validator's own message may quote the value.
    own = error["type"] in ("value_error", "assertion_error")
    expected = "to pass its validator" if own else error["type"].removesuffix("_type")
    return Problem(error["loc"], error["msg"], expected, json_type(error["input"]))


class Shape:
    def __init__(self, source: Any) -> None:
        self._source = source
        is_schema = isinstance(source, dict | SchemaFile)
        self._checker: Any = _validator(source) if is_schema else TypeAdapter(source)

    @cached_property
    def schema(self) -> dict[str, Any]:
        if isinstance(self._checker, TypeAdapter):
            return self._checker.json_schema()
        schema = self._source.schema if isinstance(self._source, SchemaFile) else self._source
        return {} if schema is True else {"not": {}} if schema is False else dict(schema)

    def parse(self, value: Any) -> Any:
        """The value itself for a schema, or an instance for a Python type."""
        if isinstance(self._checker, TypeAdapter):
            return self._instance(value)
        errors = self._checker.iter_errors(exact_json.with_decimals(value))
        if found := [_schema_problem(error) for error in islice(errors, _MAX_PROBLEMS)]:
            raise ShapeError(found)
        return value

    def listed(self, value: Any) -> Any:
        """The value with only the fields that a Python type lists, and no defaults filled in."""
        return python_values.dumped(self._checker, self._instance(value), exclude_unset=True)

    def listed_from_python(self, value: Any) -> Any:
        """The same for a value with models in it, whose validators have run. Raises ValueError."""
        if not python_values.is_validated(self._source, value):
            value = self._checker.validate_python(value, strict=True)
        given = python_values.as_given(value)
        return python_values.dumped(self._checker, given, exclude_unset=True, warnings="error")

    @cached_property
    def _may_hold_digits(self) -> bool:
        return any(
            f"'type': '{kind}'" in str(self._checker.core_schema) for kind in ("decimal", "any")
        )

    def _instance(self, value: Any) -> Any:
        try:
            instance = self._checker.validate_json(exact_json.dumps(value), strict=True)
            if exact_json.has_spelled_floats(value) and self._may_hold_digits:
                # pydantic reads JSON numbers as doubles, which would round a Decimal field.
                return self._checker.validate_python(exact_json.copy(value), strict=False)
        except ValidationError as error:
            raise ShapeError(list(map(_type_problem, error.errors()[:_MAX_PROBLEMS]))) from None
        return instance
