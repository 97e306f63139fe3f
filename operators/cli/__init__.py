"""The `stepline` command. Commands import what they need as they run, so that help is quick."""

import gc
import sys

import click

from stepline.schemas.errors import SteplineError

from . import (
    agents,
    authoring,
    checking,
    dead_letters,
    decisions,
    evaluating,
    privacy,
    publishing,
    replaying,
    serving,
    tasks,
    tools,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="stepline")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    envvar="STEPLINE_LOG_LEVEL",
    help="The least severe log line to write to standard error.",
)
def stepline(log_level: str) -> None:
    """Run LLM agents on Kafka events, and never lose a step.

    STEPLINE_KAFKA and STEPLINE_REDIS say where the servers are. APP is an app's YAML or JSON file,
    or a Python app as module:attribute.
    """
    from stepline.schemas.support import logs

    logs.configure(log_level)


for command in (
    *(*authoring.COMMANDS, *serving.COMMANDS, *checking.COMMANDS, publishing.publish),
    *(tasks.tasks, agents.agents, agents.costs, decisions.approvals, *privacy.COMMANDS),
    *(
        dead_letters.dead_letters,
        replaying.replay,
        replaying.replays,
        tools.tools,
        evaluating.evaluate,
    ),
):
    stepline.add_command(command)
for command in (*decisions.TASK_COMMANDS, checking.diagnose, evaluating.export):
    tasks.tasks.add_command(command)


def main() -> None:
    # The default collects all through the imports, and then every few steps, for little gain.
    gc.set_threshold(200_000)
    try:
        stepline(prog_name="stepline")
    except SteplineError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
