"""Commands that check deployments, contracts and records: beforehand, and after the fact."""

import asyncio
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .decisions import by_option
from .output import (
    app_argument,
    json_option,
    print_columns,
    print_table,
    shown,
    to_json,
    unless_json,
    with_client,
    with_task,
)

if TYPE_CHECKING:
    from stepline.operators.client import Client
    from stepline.schemas.definitions import App

offline_option = click.option("--offline", is_flag=True, help="Use a stand-in for the model.")
_IDS_SHOWN = 10


@click.command()
@click.argument("app")
@click.argument("samples", nargs=-1, type=click.Path(exists=True, path_type=Path))
@offline_option
@json_option
def rehearse(app: str, samples: tuple[Path, ...], offline: bool, as_json: bool) -> None:
    """Test contracts and the agent on saved replies.

    Each saved reply, and bad ones derived from it, passes through the real gateway and agent.
    SAMPLES are files or folders, by default the folder `rehearsals` beside APP. Only the model is
    really called. The exit status is 1 if a sample does not end as expected.
    """
    from stepline.operators.trials import rehearsal
    from stepline.schemas.definitions import load_app
    from stepline.schemas.support import logs

    def tick(row: rehearsal.Row) -> None:
        click.echo("x" if row.misses else ".", nl=False, err=True)

    logs.configure("error")
    files = rehearsal.sample_files(app, samples)
    rows = asyncio.run(rehearsal.rehearse(load_app(app), files, offline=offline, on_row=tick))
    click.echo(err=True)
    missed = sum(bool(row.misses) for row in rows)
    if as_json:
        click.echo(to_json({"missed": missed, "rows": rows}))
    else:
        table = [dataclasses.asdict(r) | {"result": "; ".join(r.misses) or "ok"} for r in rows]
        print_columns(table, ["tool", "kind", "sample", "expected", "result"])
        click.echo(f"\n{len(rows) - missed} of {len(rows)} passed.")
    sys.exit(bool(missed))


@click.command()
@click.argument("tool", required=False)
@click.option(
    "--retry",
    is_flag=True,
    help="Retry the tasks that TOOL's broken replies ended, if they still have a journal.",
)
@click.option("--acknowledge", is_flag=True, help="Forget what has been reported for TOOL.")
@by_option
@json_option
def contracts(tool: str | None, retry: bool, acknowledge: bool, by: str, as_json: bool) -> None:
    """Report how replies broke their contracts, and their new fields.

    The report covers every tool, or only TOOL. For each path it gives the expected and the actual
    type, a count and the last trace ID, but never a value.
    """
    if (retry or acknowledge) and tool is None:
        raise click.UsageError("--retry and --acknowledge need a TOOL.")

    async def act(client: "Client") -> dict[str, Any]:
        done = await client.retry_unconfirmed(str(tool), by=by) if retry else {}
        if acknowledge:
            await client.acknowledge_contract(str(tool))
        return done | {"acknowledged": acknowledge}

    if retry or acknowledge:
        done = with_client(act)
        lines = (f"{name.replace('_', ' ')}: {shown(value)}" for name, value in done.items())
        return click.echo(to_json(done) if as_json else "\n".join(lines))
    reports = unless_json(
        with_client(lambda client: client.contracts(tool)), as_json, "No tool has replied yet."
    )
    for report in reports:
        violations, fields = report["violations"], report["new_fields"]
        affected = f"{report['affected_tasks']} tasks affected" if violations else "no violations"
        click.echo(f"{report['tool']}: {affected}, {len(fields)} new fields")
        print_columns(
            violations, ["path", "expected", "actual", "count", "last_at", "correlation_id"]
        )
        print_columns(fields, ["path", "first_at"])


@click.command()
@app_argument
@click.option("--agent", help="Which agent, if the app has several.")
@click.option("--tool", help="Which tool with records. By default the first, or else the event.")
@click.option(
    "--probe-tokens",
    type=click.IntRange(min=0),
    default=32_000,
    show_default=True,
    help="The tokens in the probe's largest request. The probe costs about twice this, and 0 "
    "skips it.",
)
@offline_option
@json_option
def drill(app: "App", as_json: bool, **options: Any) -> None:
    """Check that a long list of records reaches the model whole.

    The drill sends 100 generated records through an agent with a tight window, and calls no tool.
    It then probes the model with growing requests, to find a silent cap on bytes or tokens. It
    passes if every record reached the model and nothing was cut.
    """
    from stepline.operators.trials import drill
    from stepline.schemas.support import logs

    logs.configure("error")
    click.echo(f"Sending {drill.RECORDS} records ...", err=True)
    report = asyncio.run(drill.drill(app, **options))
    if as_json:
        click.echo(to_json(report))
    else:
        _print_diagnosis(report)
        if probe := report["probe"]:
            click.echo("\nProbe")
            print_columns(probe["requests"], ["bytes", "words", "reported_tokens", "error"])
            click.echo(shown(probe["problem"] or "Nothing was cut in silence."))
        ending = shown(f"{report['status']}. {report['reason'] or ''}".strip())
        click.echo(f"\nThe drill {'passed' if report['passed'] else 'FAILED'}. Its task: {ending}")
    sys.exit(not report["passed"])


@click.command()
@click.argument("reference", metavar="ID")
@json_option
def diagnose(reference: str, as_json: bool) -> None:
    """Find where a task lost records on their way to the model.

    ID is a task ID or an event ID. The report has each list's count at each hop, the IDs that the
    model never received or did not use, and each request's bytes, window and tokens.
    """
    report = with_task(reference, lambda client, task_id: client.diagnose(task_id))
    return click.echo(to_json(report)) if as_json else _print_diagnosis(report)


def _some(ids: list[str]) -> str:
    named = ", ".join(ids[:_IDS_SHOWN]) + (", ..." if len(ids) > _IDS_SHOWN else "")
    return f"{len(ids)}: {named}" if ids else "0"


def _print_diagnosis(report: dict[str, Any]) -> None:
    for found in report["lists"]:
        batches = ", ".join(
            f"{n} {state.replace('_', ' ')}" for state, n in found["batches"].items()
        )
        rows = [
            [f"List {found['source']}", f"from {found['step']}"],
            ["  asked as", found["identity"]],
            ["  asked with", found["parameters"]],
            ["  pages", found["pages"]],
            ["  stated total", found["stated_total"]],
            ["  at the source", found["at_source"]],
            ["  after the contract", found["after_contract"]],
            ["  shown as", ", then ".join(found["choices"])],
            ["  batches", batches if found["shown_as"] == "batches" else None],
            ["  in requests", found["in_requests"]],
            ["  in the answer", found["in_answer"]],
            ["  never received", _some(found["never_received"])],
            ["  received but not used", _some(found["received_but_not_used"])],
            ["  control characters, escaped", found["control_characters"]],
            ["  captured", found["capture"]],
        ]
        print_table(
            [[shown(label), shown(value, 300)] for label, value in rows if value is not None]
        )
        click.echo()
    sizes = ["bytes", "window", "fewest_tokens", "most_tokens", "reported_tokens"]
    print_columns(report["requests"], ["step", *sizes, "result"])
    if lost := report["lost"]:
        click.echo(shown(f"Lost at the hop `{lost['hop']}`, in {lost['step']}: {lost['reason']}"))
        if "identity" in lost:
            click.echo(
                shown(f"Asked as {to_json(lost['identity'])} with {to_json(lost['parameters'])}")
            )
        click.echo(lost["advice"])
    elif uncounted := [found["source"] for found in report["lists"] if not found["is_counted"]]:
        click.echo(
            f"No record was lost after the source. Whether {shown(', '.join(uncounted))} gave them "
            "all is unchecked: a wrong `next` would go unseen. Declare `total` or `expected`."
        )
    else:
        click.echo("No record was lost." if report["lists"] else "The task has no list of records.")


@click.command()
@app_argument
@json_option
def doctor(app: "App", as_json: bool) -> None:
    """Check a deployment, and say how to fix each finding.

    It checks the connections to Kafka and Redis, rights, topics, retention, Redis's persistence,
    the master key, the schema registry, each agent's model, and each tool's server and OAuth
    client. It sends each model a request, and calls no tool. The exit status is 1 on an error.
    """
    from stepline.operators.doctor import Finding, examine

    findings = []

    def report(finding: Finding) -> None:
        findings.append(finding._asdict())
        click.echo(shown(f"{finding.level:<8} {finding.subject}: {finding.text}"), err=as_json)

    asyncio.run(examine(app, report))
    if as_json:
        click.echo(to_json(findings))
    sys.exit(any(finding["level"] == "error" for finding in findings))


COMMANDS = (rehearse, contracts, drill, doctor)
