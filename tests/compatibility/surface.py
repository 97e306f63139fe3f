"""Lists the public surface. `python -m tests.compatibility.surface` pins what is new."""

import dataclasses
import inspect
import typing
from pathlib import Path

import click
from pydantic import BaseModel

import stepline
from stepline import integrations, providers, testing
from stepline.operators.cli import stepline as command
from stepline.operators.console.api import OPERATIONS
from stepline.schemas.definitions.app import App
from stepline.schemas.definitions.parts import Definition
from stepline.schemas.definitions.rehearsal import Rehearsal
from stepline.schemas.wire import messages

PIN = Path(__file__).with_name("surface.txt")


def parameters(function):
    named = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return [p.name if p.kind >= p.KEYWORD_ONLY else f"{p.name}@{n}" for n, p in enumerate(named)]


def python_names():
    for module in (stepline, providers, testing, integrations):
        for name in module.__all__:
            value, path = getattr(module, name), f"python {module.__name__}.{name}"
            if not inspect.isclass(value):
                yield path, parameters(value)
            elif dataclasses.is_dataclass(value):
                yield path, [field.name for field in dataclasses.fields(value)]
            elif issubclass(value, Definition):
                yield path, []
            elif issubclass(value, BaseModel):
                yield path, list(value.model_fields)
            else:
                own = dict(inspect.getmembers(value, inspect.isfunction))
                yield (
                    path,
                    parameters(own["__init__"])
                    if "__init__" in own and name not in ("Task", "Steps", "Provider")
                    else [],
                )
                yield from ((f"{path}.{n}", parameters(m)) for n, m in own.items() if n[0] != "_")


def commands(node, path="command stepline"):
    options = [
        name
        for p in node.params
        if isinstance(p, click.Option)
        for name in p.opts + p.secondary_opts
    ]
    arguments = [p.name.upper() for p in node.params if isinstance(p, click.Argument)]
    yield path, options + [f"{name}@{place}" for place, name in enumerate(arguments)]
    for name, child in getattr(node, "commands", {}).items():
        yield from commands(child, f"{path} {name}")


def _definitions_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Definition):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _definitions_in(argument)


def keys(model, path, above=()):
    yield path, [field.alias or name for name, field in model.model_fields.items()]
    for name, field in model.model_fields.items():
        for inner in set(_definitions_in(field.annotation)) - {model, *above}:
            yield from keys(inner, f"{path}.{field.alias or name}", (*above, model))


def present():
    found = [
        *python_names(),
        *commands(command),
        *keys(App, "key app"),
        *keys(Rehearsal, "key rehearsal"),
    ]
    found += [
        (f"route {o.method} /api{o.path}", list(o.parameters.model_fields)) for o in OPERATIONS
    ]
    records = [
        m
        for m in vars(messages).values()
        if getattr(m, "__module__", "") == messages.__name__ and m is not messages.Decision
    ]
    found += [(f"record {model.__name__}", list(model.model_fields)) for model in records]
    return {name: set(parts) for name, parts in found}


def pinned():
    lines = (line.partition(":") for line in PIN.read_text().splitlines())
    return {name: set(parts.split()) for name, _, parts in lines}


if __name__ == "__main__":
    old, new = pinned(), present()
    merged = {name: old.get(name, set()) | new.get(name, set()) for name in sorted(old | new)}
    PIN.write_text(
        "".join(" ".join([f"{name}:", *sorted(parts)]) + "\n" for name, parts in merged.items())
    )
