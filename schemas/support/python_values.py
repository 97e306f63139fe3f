"""Between Python's values and JSON data, as pydantic means them, but with every digit kept."""

import dataclasses
import types
import typing
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import orjson
from pydantic import BaseModel, RootModel, TypeAdapter
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from typing_extensions import is_typeddict

_CONTAINERS = (list, dict, set)


def items_of(mapping: Mapping[Any, Any]) -> Iterable[tuple[str, Any]]:
    if all(type(key) is str for key in mapping):
        return mapping.items()
    keys = list(to_jsonable_python(dict.fromkeys(mapping)))
    if len(keys) < len(mapping):
        raise ValueError("two keys of a dict are the same as text")
    return zip(keys, mapping.values(), strict=True)


def simplified(value: Any) -> Any:
    """One level nearer to JSON. Raises ValueError if pydantic cannot write it."""
    if _is_model(value):
        return dumped(adapter_for(type(value)), value)
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if not name.startswith("_")}
    return _merged(value, to_jsonable_python(value))


def adapter_for(annotation: Any) -> TypeAdapter[Any]:
    try:
        return _cached_adapter(annotation)
    except TypeError:  # It cannot be hashed.
        return TypeAdapter(annotation)


_cached_adapter = cache(TypeAdapter)


def dumped(adapter: TypeAdapter[Any], value: Any, **options: Any) -> Any:
    options = {"by_alias": True, "warnings": False} | options
    return _merged(*(adapter.dump_python(value, mode=m, **options) for m in ("python", "json")))


def _merged(python: Any, json: Any) -> Any:
    """pydantic's JSON, except where that would make a number text, or NaN null."""
    if isinstance(python, dict) and isinstance(json, dict) and len(python) == len(json):
        return {k: _merged(p, j) for p, (k, j) in zip(python.values(), json.items(), strict=True)}
    if isinstance(python, Iterable) and isinstance(json, list):
        items = list(python) if isinstance(python, Sequence | set | frozenset) else json
        merged = list(map(_merged, items, json)) if len(items) == len(json) else json
        # A set's own order differs from process to process.
        is_set = isinstance(python, set | frozenset)
        return sorted(merged, key=_sort_key) if is_set else merged
    if isinstance(python, float):
        return python if json is None or json == python or json != json else json
    is_usual = isinstance(python, Decimal | datetime | time) and json == to_jsonable_python(python)
    return python if is_usual else json


def _sort_key(item: Any) -> tuple[bool, Any]:
    is_number = isinstance(item, int | float | Decimal)
    return (False, item) if is_number else (True, str(item))


def _is_model(value: Any) -> bool:
    return isinstance(value, BaseModel) or is_pydantic_dataclass(type(value))


def _is_built(value: Any) -> bool:
    """Whether making it again from its fields could change them."""
    return _is_model(value) or (dataclasses.is_dataclass(value) and hasattr(value, "__post_init__"))


def is_validated(annotation: Any, value: Any) -> bool:
    """Whether it holds nothing but instances of the models that its type names."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, typing.Union, types.UnionType):
        return any(is_validated(part, value) for part in parts)
    if origin is None:
        return (value is None or _is_built(value)) and _is_a(value, annotation)
    if not (parts and isinstance(value, list | tuple | dict) and _is_a(value, origin)):
        return False
    items = value.values() if isinstance(value, dict) else value
    return all(any(is_validated(part, item) for part in parts) for item in items)


def _is_a(value: Any, kind: Any) -> bool:
    return (
        not is_typeddict(kind)
        and isinstance(kind, type)
        and kind is not Any
        and isinstance(value, kind)
    )


def holds_models(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(holds_models, value.values() if isinstance(value, dict) else value))
    return _is_built(value)


def as_given(value: Any) -> Any:
    """A copy in which a model's constant tags and changed defaults count as set.

    Any other default, such as 0, must not pass for something that the source said.
    """
    if type(value) in (list, tuple):
        return type(value)(map(as_given, value))
    if type(value) is dict:
        return {key: as_given(item) for key, item in value.items()}
    if not isinstance(value, BaseModel):
        return value
    copy = value.model_copy()
    for name, field in type(value).model_fields.items():
        if name not in vars(value):
            raise ValueError(f"the field {name} is missing")
        vars(copy)[name] = item = as_given(vars(value)[name])
        if name not in value.model_fields_set and _was_meant(field, item, value):
            copy.model_fields_set.add(name)
    return copy


def _was_meant(field: FieldInfo, item: Any, model: BaseModel) -> bool:
    if get_origin(field.annotation) is Literal and len(get_args(field.annotation)) == 1:
        return True
    is_mutable = isinstance(item, (*_CONTAINERS, BaseModel, deque)) or dataclasses.is_dataclass(
        item
    )
    if not is_mutable:
        return False
    default = as_given(field.get_default(call_default_factory=True, validated_data=vars(model)))
    if isinstance(item, BaseModel) and isinstance(default, BaseModel):
        return item.model_dump(exclude_unset=True) != default.model_dump(exclude_unset=True)
    return bool(item != default)


def rebuilt(annotation: Any, data: Any) -> Any:
    """The instance that was written as this data. Its validators have run, and do not run again.

    Raises ValueError if the data does not fit.
    """
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, typing.Required, typing.NotRequired):
        return rebuilt(parts[0], data)
    if origin in (typing.Union, types.UnionType):
        return _best_member(parts, data)
    if isinstance(annotation, type) and origin is None:
        if issubclass(annotation, RootModel):
            root = annotation.model_fields["root"].annotation
            return annotation.model_construct(rebuilt(root, data))
        if issubclass(annotation, BaseModel) and not _is_written_its_own_way(annotation):
            return _model(annotation, data)
        if isinstance(data, dict) and is_typeddict(annotation):
            hints = get_type_hints(annotation)
            return {name: rebuilt(hints.get(name, Any), item) for name, item in data.items()}
        if isinstance(data, dict) and dataclasses.is_dataclass(annotation):
            return _dataclass(annotation, data)
    if isinstance(data, list) and parts and origin in (list, Sequence):
        return [rebuilt(parts[0], item) for item in data]
    if isinstance(data, list) and parts and origin is tuple:
        kinds = parts[:1] * len(data) if parts[-1] is ... else parts
        return tuple(rebuilt(kind, item) for kind, item in zip(kinds, data, strict=True))
    if isinstance(data, dict) and parts and origin in (dict, Mapping):
        key_of = adapter_for(parts[0]).validate_strings
        return {key_of(key): rebuilt(parts[1], item) for key, item in data.items()}
    if annotation is Any or (annotation is float and isinstance(data, float)):
        return data
    if annotation is Decimal and isinstance(data, int | float):
        return Decimal(repr(data))
    return adapter_for(annotation).validate_json(orjson.dumps(data, default=float), strict=True)


def _is_written_its_own_way(kind: type[BaseModel]) -> bool:
    """Only its validators can then read it back."""
    decorators = kind.__pydantic_decorators__
    return bool(decorators.model_serializers or decorators.field_serializers)


def _best_member(members: tuple[Any, ...], data: Any) -> Any:
    fitting = []
    for member in members:
        try:
            fitting.append(rebuilt(member, data))
        except ValueError:
            continue
    if not fitting:
        raise ValueError("it fits no member of its union")

    def fit(value: Any) -> tuple[bool, int]:
        return type(value) is type(data), len(getattr(value, "model_fields_set", ()))

    best = [value for value in fitting if fit(value) == max(map(fit, fitting))]
    if isinstance(data, dict) and len(set(map(type, best))) > 1:
        raise ValueError("it fits several members of its union; give each a Literal field")
    return best[0]


def _model(kind: type[BaseModel], data: Any) -> BaseModel:
    if not isinstance(data, dict):
        raise ValueError(f"a {kind.__name__} must be an object")
    rest, values = dict(data), {}
    for name, field in kind.model_fields.items():
        if (key := field.serialization_alias or name) in rest:
            values[name] = rebuilt(field.annotation, rest.pop(key))
        elif field.is_required() and not field.exclude:
            raise ValueError(f"the field {key} is missing")
    model = kind.model_construct(**values)
    vars(model).update(values)
    if model.__pydantic_extra__ is not None:
        model.__pydantic_extra__ = {
            k: v for k, v in rest.items() if k not in kind.model_computed_fields
        }
    for name, field in kind.model_fields.items():
        if name not in values and (field.exclude or _is_made_up(model, name)):
            vars(model).pop(name, None)
    return model


def _dataclass(kind: Any, data: dict[str, Any]) -> Any:
    instance, hints = object.__new__(kind), get_type_hints(kind)
    for field in dataclasses.fields(kind):
        if field.name in data:
            object.__setattr__(instance, field.name, rebuilt(hints[field.name], data[field.name]))
        elif (
            field.name[0] != "_"
            and field.default is dataclasses.MISSING
            and field.default_factory is dataclasses.MISSING
        ):
            raise ValueError(f"the field {field.name} is missing")
    return instance


def _is_made_up(model: BaseModel, name: str) -> bool:
    """Such as a new UUID or the time, which would differ from run to run."""
    has_factory = type(model).model_fields[name].default_factory is not None
    is_unset = name not in model.model_fields_set
    return (
        has_factory
        and is_unset
        and not isinstance(vars(model).get(name), (*_CONTAINERS, BaseModel))
    )


def made_up(value: Any, place: str = "") -> Iterator[tuple[str, BaseModel, str]]:
    """Each field that has such a default: its place, its model and its name."""
    if isinstance(value, BaseModel):
        for name in type(value).model_fields:
            if _is_made_up(value, name):
                yield f"{place}/{name}", value, name
            else:
                yield from made_up(vars(value).get(name), f"{place}/{name}")
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from made_up(item, f"{place}/{key}")
