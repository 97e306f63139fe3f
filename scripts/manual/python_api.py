"""A section for each public name, with its signature as the source has it."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import textwrap
from collections.abc import Iterator
from typing import Any

import stepline
from stepline import integrations
from stepline.schemas import publication

from . import configuration
from .markdown import blocks, code, described, link, table

Function = ast.FunctionDef | ast.AsyncFunctionDef
# Stepline makes these, so their constructors are not public.
_GIVEN = ("Meter", "Session", "Steps", "Task")


def _modules() -> Iterator[tuple[Any, list[str]]]:
    for name in ("stepline", "stepline.testing", "stepline.providers", "stepline.integrations"):
        module = importlib.import_module(name)
        yield module, module.__all__
    for found in pkgutil.iter_modules(integrations.__path__, "stepline.integrations."):
        yield importlib.import_module(found.name), ["durable"]


def _signature(nodes: list[Function], lines: list[str]) -> str:
    """Overloads say more than the function that implements them."""
    heads = []
    for node in nodes[:-1] or nodes:
        first = node.body[0]
        head = [*lines[node.lineno - 1 : first.lineno - 1]]
        head.append(lines[first.lineno - 1][: first.col_offset])
        heads.append(textwrap.dedent("\n".join(head)).rstrip().removesuffix(":"))
    return code("\n".join(head for head in heads if "Never" not in head), "python")


def _functions(body: list[ast.stmt]) -> dict[str, list[Function]]:
    found: dict[str, list[Function]] = {}
    for node in body:
        if isinstance(node, Function):
            found.setdefault(node.name, []).append(node)
    return found


def _is_property(node: Function) -> bool:
    return any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list)


def _attributes(value: type, node: ast.ClassDef) -> Iterator[list[str]]:
    functions, meanings = _functions(node.body), publication.attribute_docstrings(value)
    constructor = [s for init in functions.get("__init__", ()) for s in init.body]
    for statement in (*node.body, *constructor):
        kind = statement.annotation if isinstance(statement, ast.AnnAssign) else None
        names = publication.assigned_by(statement)
        if statement in constructor:
            names = [name for name in names if f"self.{name}" in ast.unparse(statement)]
        names = [name for name in names if name[0] != "_" and name != "model_config"]
        meaning = meanings.get(names[0]) if names else None
        if isinstance(statement, Function) and _is_property(statement):
            names, kind, meaning = [statement.name], statement.returns, ast.get_docstring(statement)
        if names and names[0][0] != "_":
            shown = ", ".join(f"`{name}`" for name in names)
            # A pipe in code cannot be escaped in a way that both GitHub and the site undo.
            options = ast.unparse(kind).replace("'", "").split(" | ") if kind else []
            yield [
                shown,
                " or ".join(f"`{option}`" for option in options),
                described(meaning, f"{value.__name__}.{names[0]}"),
            ]


def _constructor(value: type, node: ast.ClassDef, lines: list[str]) -> str:
    if dataclasses.is_dataclass(value):
        fields = (ast.unparse(field) for field in node.body if isinstance(field, ast.AnnAssign))
        return code("\n    ".join([f"@dataclass\nclass {node.name}:", *fields]), "python")
    if value.__name__ in _GIVEN or "__init__" not in (functions := _functions(node.body)):
        return ""
    return _signature(functions["__init__"], lines)


def _class(value: type, node: ast.ClassDef, lines: list[str]) -> Iterator[str]:
    name = value.__name__
    if value in (keys := configuration.headings()):
        yield described(ast.get_docstring(node), name)
        yield f"It takes [these keys](configuration.md#{keys[value].lower()}) as keyword arguments."
        return
    yield _constructor(value, node, lines)
    yield described(ast.get_docstring(node), name)
    for base in (base.__name__ for base in value.__bases__ if base.__name__ in stepline.__all__):
        yield f"It is a subclass of {link(base)}."
    yield table(["Attribute", "Type", "Meaning"], _attributes(value, node))
    for method, nodes in _functions(node.body).items():
        if method[0] != "_" and not _is_property(nodes[-1]):
            yield f"#### {name}.{method}"
            yield _signature(nodes, lines)
            yield described(ast.get_docstring(nodes[-1]), f"{name}.{method}")


def _section(name: str, value: Any) -> Iterator[str]:
    source = inspect.getsource(importlib.import_module(value.__module__))
    body, lines = ast.parse(source).body, source.split("\n")
    yield f"### {name}"
    if inspect.isclass(value):
        (node,) = (n for n in body if isinstance(n, ast.ClassDef) and n.name == name)
        yield from _class(value, node, lines)
    else:
        yield _signature(_functions(body)[name], lines)
        yield described(value.__doc__, name)


def generate() -> str:
    parts = []
    for module, names in _modules():
        parts += [f"## {module.__name__}", described(module.__doc__, module.__name__)]
        for name in sorted(names, key=str.casefold):
            parts += _section(name, getattr(module, name))
    return blocks(parts)
