import asyncio
import json
import logging
import sys
import tempfile
from pathlib import Path

import click

from stepline.operators.local.servers import local_servers
from tests.upgrade import story


@click.command()
@click.option("--rate", default=20, show_default=True, help="Events a second.")
@click.option(
    "--without", type=click.Choice(["intent"]), help="Remove it from new workers, to see it fail."
)
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder for logs and data.")
def check(rate, without, keep):
    """Upgrade from the last release under load, and check the guarantees."""
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    with (
        tempfile.TemporaryDirectory() as folder,
        local_servers((keep or Path(folder)).resolve()) as servers,
    ):
        run = story.upgrade(servers, rate, without or "", lambda line: click.echo(line, err=True))
        report = asyncio.run(run)
    found = report.pop("violations")
    examples = {name: ids[:5] for name, ids in found.items() if ids}
    counts = {name: len(set(ids)) for name, ids in found.items()}
    click.echo(json.dumps(report | counts | {"examples": examples}, indent=2))
    sys.exit(bool(examples))


check(prog_name="scripts/upgrade-check")
