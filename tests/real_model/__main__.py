import asyncio
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import click

from stepline import SteplineError
from stepline.operators.local.servers import local_servers
from tests.real_model import checker, story, tickets
from tests.real_model.server import llama_server

_threads = click.option(
    "--threads", default=1, type=click.IntRange(1), show_default=True, help="For llama.cpp."
)


def _say(line):
    click.echo(line, err=True)


@click.group()
def real_model():
    """Try Stepline on a small model that llama.cpp serves. Both are fetched on first use."""


@real_model.command()
@click.argument("queries", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--tickets", "count", default=4, type=click.IntRange(1), show_default=True)
@click.option("--seed", default=1, show_default=True, help="Chooses the queries.")
@click.option(
    "--api", type=click.Choice(list(checker.ENDPOINTS)), default="chat", show_default=True
)
@click.option("--url", help="The /v1 URL of a running server, to use in place of llama.cpp.")
@_threads
@click.option(
    "--keep",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Keep the logs and journals in a new folder in this one.",
)
def run(queries, count, seed, api, url, threads, keep):
    """Run the tickets example through a kill -9, and check it. QUERIES is banking77's CSV."""
    started, chosen = time.monotonic(), tickets.from_csv(queries, count, seed)
    with contextlib.ExitStack() as stack:
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix="run-", dir=keep))
            _say(f"Logs are in {folder}")
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not url:
            _, url = stack.enter_context(llama_server(folder, threads))
        _say("Starting Kafka and Redis")
        servers = stack.enter_context(local_servers())
        evidence = asyncio.run(story.play(folder, servers.environment, url, api, chosen, _say))
        (folder / "tasks.json").write_text(json.dumps(evidence.at_end, indent=2))
    results = checker.checks(evidence)
    for claim, (holds, figures) in results.items():
        click.echo(f"{'ok' if holds else 'FAILED':6}  {claim}: {figures}")
    click.echo(f"Outcomes: {checker.statuses(evidence)}. Took {time.monotonic() - started:.0f} s.")
    sys.exit(not all(holds for holds, _ in results.values()))


@real_model.command()
@_threads
def serve(threads):
    """Serve the model until Ctrl-C, and print its URL for the opt-in tests."""
    with (
        tempfile.TemporaryDirectory() as folder,
        llama_server(Path(folder), threads) as (server, url),
        contextlib.suppress(KeyboardInterrupt),
    ):
        click.echo(f"export STEPLINE_TEST_MODEL_URL={url}")
        server.process.wait()
        server.check_alive()


try:
    real_model(prog_name="scripts/real-model")
except SteplineError as error:
    sys.exit(str(error))
