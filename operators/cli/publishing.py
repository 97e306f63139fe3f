"""The command that publishes a file."""

import asyncio
import sys
from pathlib import Path
from typing import Any

import click

from stepline.schemas.errors import SteplineError

from .output import json_option, to_json


@click.command()
@click.argument("topic")
@click.argument(
    "file", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
)
@click.option(
    "--key",
    metavar="FIELD",
    help="The field that is each event's key, by name or JSON Pointer. Events with one key are "
    "handled in order.",
)
@click.option(
    "--id",
    metavar="FIELD",
    help="The field that is each event's ID. By default the ID is a hash of the content, so "
    "publishing a file again makes tasks only for new rows.",
)
@click.option(
    "--batch", default="", help="Any text that sets these events apart from identical earlier ones."
)
@click.option("--user", help="Whom the tasks act for.")
@click.option("--tenant", help="The tenant that the tasks act for.")
@click.option(
    "--format",
    type=click.Choice(["jsonl", "json", "csv", "tsv"]),
    help="The file's format. By default its ending says, and standard input is jsonl.",
)
@click.option(
    "--schema",
    metavar="FILE",
    help="An Avro, Protobuf or JSON schema to check and write the events by. It also gives a "
    "table's cells their types.",
)
@click.option(
    "--subject",
    help="The schema's subject in the registry. Without --schema, that subject's latest schema "
    "is used.",
)
@click.option(
    "--no-registry", is_flag=True, help="Write bare records, even though a schema registry is set."
)
@click.option(
    "--rate",
    type=click.FloatRange(min=0, min_open=True),
    help="Send at most this many events a second.",
)
@click.option("--create", is_flag=True, help="Create the topic if it does not exist.")
@click.option(
    "--partitions",
    type=click.IntRange(min=1),
    default=4,
    help="How many partitions --create gives the topic.",
)
@json_option
def publish(
    topic: str,
    file: Path,
    format: str | None,
    schema: str | None,
    subject: str | None,
    no_registry: bool,
    rate: float | None,
    create: bool,
    partitions: int,
    as_json: bool,
    **fields: Any,
) -> None:
    """Publish the events of a file to a topic.

    FILE is JSON Lines, a JSON array, CSV or TSV, in UTF-8. The whole file is checked first, and
    nothing is sent to TOPIC if a line is bad. With `-` as the file, events are read from standard
    input and sent as they come.
    """
    import itertools

    from stepline.producers.files import formats, publishing
    from stepline.producers.files.copies import Copies
    from stepline.producers.kafka import topics
    from stepline.schemas import settings
    from stepline.schemas.formats import from_file
    from stepline.tools.formats.encoding import Encoder

    servers, is_pipe = (
        settings.kafka_servers(),
        file == formats.STANDARD_INPUT or not file.is_file(),
    )
    source = publishing.Source(topic, file, format or formats.format_of(file), **fields)
    try:
        if schema or subject:
            codec = from_file(schema) if schema else None
            source.encoder = Encoder(topic, codec, subject, registry=not no_registry)
            asyncio.run(source.encoder.prepare(register=False))
        count, records = None, source.records(source.drafts(), Copies())
        if not is_pipe:
            count, records = click.get_current_context().with_resource(source.checked())
    except (SteplineError, ValueError) as error:
        raise SteplineError(f"{error}\nNothing was sent.") from None

    async def send() -> int:
        async with topics.admin_client(servers) as admin:
            await topics.create_missing(admin, [topic] * create, partitions)
            await topics.require(admin, [topic])
        if source.encoder:
            await source.encoder.prepare()
        unknown = (number for number in itertools.count()) if is_pipe else None
        with click.progressbar(unknown, count, show_pos=True, file=sys.stderr) as bar:
            return await publishing.publish_all(
                servers, records, rate=rate, is_pipe=is_pipe, on_sent=bar.update
            )

    sent = asyncio.run(send())
    said = f"Published {sent} event{'' if sent == 1 else 's'} to {topic}."
    click.echo(to_json({"published": sent}) if as_json else said)
