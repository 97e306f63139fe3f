"""A section for each command, from its help texts."""

import re
from collections.abc import Iterator

import click

from stepline.operators.cli import stepline

from .markdown import blocks, code, described, link, require_mention, table


def _contexts(context: click.Context) -> Iterator[click.Context]:
    yield context
    for name, command in sorted(getattr(context.command, "commands", {}).items()):
        yield from _contexts(click.Context(command, context, name))


def _prose(text: str) -> str:
    """Click keeps the lines of a paragraph that begins with a backspace."""
    return blocks(
        code(part.removeprefix("\b\n"), "text") if part.startswith("\b") else part
        for part in text.split("\n\n")
    )


def _option(option: click.Option, context: click.Context) -> list[str]:
    name = ", ".join(option.opts)
    meaning = described(option.help, f"{context.command_path} {name}")
    if isinstance(option.type, click.Choice):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in option.type.choices)}."
        name += " CHOICE"
    elif not option.is_flag:
        name += " " + option.make_metavar(context).removesuffix(" RANGE")
    default = "required" * option.required
    if isinstance(option.show_default, str):
        default = option.show_default
    elif not option.is_flag and isinstance(option.default, str | int | float) and option.default:
        default = f"`{option.default}`"
    return [f"`{name}`", default, re.sub(r"(?<![`\w-])--[a-z-]+", r"`\g<0>`", meaning)]


def _section(context: click.Context) -> str:
    command, name = context.command, context.command_path
    text = described(command.help, name)
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    # The page's introduction explains APP.
    named = {argument.make_metavar(context).strip("[].") for argument in arguments} - {"APP"}
    require_mention(sorted(named), text, name)
    options = [_option(p, context) for p in command.params if isinstance(p, click.Option)]
    return blocks(
        [
            f"{'###' if name.count(' ') > 1 else '##'} {name}",
            code(" ".join([name, *command.collect_usage_pieces(context)]), "text"),
            _prose(text),
            table(["Option", "Default", "Meaning"], options),
        ]
    )


def generate() -> str:
    contexts = list(_contexts(click.Context(stepline, info_name="stepline")))
    summaries = (
        [link(context.command_path), context.command.get_short_help_str(200)]
        for context in contexts
        if context.command_path.count(" ") == 1
    )
    return blocks([table(["Command", "What it does"], summaries), *map(_section, contexts)])
