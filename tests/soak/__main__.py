import asyncio
import json
import logging
import sys
import tempfile
from pathlib import Path

import click

from tests.soak import story, worker


@click.command()
@click.option("--tasks", default=20_000, show_default=True)
@click.option("--faults", default=200, show_default=True)
@click.option("--only", multiple=True, help="Use only these kinds of fault, in turn.")
@click.option("--seed", default=1, show_default=True)
@click.option(
    "--without", type=click.Choice(list(worker.SAFEGUARDS)), help="Remove one, to see it fail."
)
@click.option(
    "--keep",
    type=click.Path(path_type=Path),
    help="Keep the logs, ledger and data here. A file named stop in it ends the run early.",
)
@click.option("--encrypted/--plain", default=True, show_default=True)
def soak(tasks, faults, only, seed, without, keep, encrypted):
    """Run tasks through seeded faults, and check the guarantees."""
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    chosen = (list(only) * faults)[:faults] or story.choose_faults(faults, seed)
    with tempfile.TemporaryDirectory() as folder:
        run = story.soak(
            keep or Path(folder),
            tasks,
            chosen,
            seed,
            without or "",
            lambda line: click.echo(line, err=True),
            encrypted=encrypted,
        )
        report = asyncio.run(run)
    found = report.pop("violations")
    examples = {name: ids[:5] for name, ids in found.items() if ids}
    click.echo(
        json.dumps(
            report | {name: len(ids) for name, ids in found.items()} | {"examples": examples},
            indent=2,
        )
    )
    if without and not found[worker.SAFEGUARDS[without]]:
        click.echo(f"No fault hit where {without} matters. Try more, or another seed.", err=True)
    sys.exit(bool(examples))


soak(prog_name="scripts/soak")
