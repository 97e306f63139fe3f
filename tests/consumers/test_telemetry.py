"""Traces, metrics, probes and costs."""

import csv
import json
import signal

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from stepline.consumers import agent_worker
from stepline.consumers.group.assignment import Assignment
from stepline.operators import prices
from stepline.operators.local.processes import free_ports
from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.handlers import echo
from tests.support.waiting import until
from tests.support.world import calls, says, status

TRACE, PRODUCER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 10,
    "prompt_tokens_details": {"cached_tokens": 40},
}


def spans_at(world):
    batches = (ExportTraceServiceRequest.FromString(request.body) for request in world.at("v1"))
    return [
        span for b in batches for r in b.resource_spans for s in r.scope_spans for span in s.spans
    ]


async def test_a_killed_and_resumed_task_is_one_trace_and_its_lost_call_is_counted(stage, world):
    world.routes |= {"v1": b"", "crm": {"text": "x" * 500}, "refund": {"id": "r"}}
    turns = [calls(("crm", {})), calls(("refund", {})), says("done")]
    world.routes["model"] = lambda r: (
        world.held({}) if len(world.at("model")) == 2 else turns[r.round - 1] | {"usage": USAGE}
    )
    tools = {
        "crm": read_tool(world, "crm"),
        "refund": write_tool(world, "refund", approval="always"),
    }
    model = {"prices": {"input": 1000, "output": 10_000, "cached": 0}}
    definition = model_app(world, tools, model, task_type="event")
    exporting = {"OTEL_EXPORTER_OTLP_ENDPOINT": world.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    headers = [
        ("traceparent", f"00-{TRACE}-{PRODUCER}-01".encode()),
        ("stepline-tenant", b"=cmd()"),
    ]
    await stage.publish("refund", headers=headers)
    worker = await stage.spawn(definition, **exporting)
    await until(lambda: len(world.at("model")) == 2)
    worker.signal(signal.SIGKILL)
    await stage.spawn(definition, **exporting)
    await stage.client.approve((await stage.requests())[0]["task_id"], by="lead")
    await until(lambda: len(spans_at(world)) >= 7)

    spans = {span.span_id.hex(): span for span in spans_at(world)}
    names = {PRODUCER: "producer"} | {span_id: span.name for span_id, span in spans.items()}
    assert sorted((names[s.parent_span_id.hex()], s.name) for s in spans.values()) == [
        *[("invoke_agent a", "chat test")] * 3,
        ("invoke_agent a", "execute_tool crm"),
        ("invoke_agent a", "execute_tool refund"),
        (f"process {stage.topic}", "invoke_agent a"),
        ("producer", f"process {stage.topic}"),
    ]
    assert {span.trace_id.hex() for span in spans.values()} == {TRACE}
    assert names[world.at("crm")[0].headers["traceparent"].split("-")[2]] == "execute_tool crm"
    assert "takeover" in [event.name for span in spans.values() for event in span.events]
    assert len(await stage.client.search(TRACE)) == 1

    report = json.loads((await stage.cli("costs", "--json"))[1])
    measures = (
        "model_calls",
        "lost_calls",
        "input_tokens",
        "output_tokens",
        "cached_tokens",
        "cost",
    )
    assert [report["total"][name] for name in measures] == [3, 1, 300, 30, 120, 0.48]
    assert len(world.at("model")) == 3 + 1
    assert report["wordiest"] == [{"task_type": "refund", "tokens_per_task": 330}]
    assert report["largest_results"][0] == {"tool": "crm", "bytes": 511}
    assert "may have been charged: 1" in (await stage.cli("costs"))[1]
    rows = csv.DictReader((await stage.cli("costs", "--csv"))[1].splitlines())
    assert [row["name"] for row in rows if row["by"] == "tenant"] == ["'=cmd()"]


def test_an_unknown_price_is_unknown_and_not_zero():
    usage = {"model_calls": 3, "input_tokens": 1000, "output_tokens": 100}
    assert prices.of("openai:gpt-6-luna", None, usage) > 0
    assert prices.of("openai:unheard-of", None, usage) is None
    assert (
        prices.of("openai:gpt-6-luna", {"server": "https://llm.example.com", "prices": None}, usage)
        is None
    )


async def scrape(stage, url):
    families = text_string_to_metric_families((await stage.http.get(f"{url}/metrics")).text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


async def test_metrics_and_a_provider_outage_that_fails_no_probe(stage, world):
    world.routes["crm"] = {}
    world.script(calls(("crm", {}), ("made up", {})) | {"usage": USAGE}, says("done", **USAGE))
    definition = model_app(
        world, {"crm": read_tool(world, "crm", contract={"fields": {"n": "/n"}})}
    )
    definition["quotas"] = [{"downstream": "openai:test", "calls": 100, "seconds": 10}]
    _, url = await stage.serve("run", definition)
    await stage.publish(1)
    await stage.lag_is_zero()
    world.routes["model"] = status(503)
    await stage.publish(2)

    async def paused():
        return (found := await scrape(stage, url))["stepline_paused", "a", "service"] and found

    await stage.lag_is_zero()
    found = await until(paused)
    expected = {
        ("stepline_lag", "a"): 0,
        ("stepline_tasks", "a", "in_outage"): 1,
        ("stepline_outcomes_total", "a", "insufficient_information"): 1,
        ("stepline_contract_failures_total", "a", "crm"): 1,
        ("stepline_step_seconds_count", "a", "model", "openai:test"): 2,
        ("stepline_tokens_total", "a", "input", "openai:test"): 200,
        ("stepline_quota_per_second", "openai:test", "calls"): 10,
    }
    assert {name: found.get(name) for name in expected} == expected
    assert "made up" not in str(found)
    assert [(await stage.http.get(f"{url}/{p}")).status_code for p in ("livez", "readyz")] == [
        200,
        200,
    ]


async def test_a_consumer_that_has_stopped_polling_fails_its_liveness_probe(
    stage, world, monkeypatch
):
    monkeypatch.setattr(agent_worker, "_WEDGED_SECONDS", 1)
    (port,) = free_ports(1)
    await stage.publish(1)
    await stage.run(app(handler=echo), listen=("127.0.0.1", port))
    await stage.outcome()

    async def answers(code):
        return (await stage.http.get(f"http://127.0.0.1:{port}/livez")).status_code == code

    assert await answers(200)
    monkeypatch.setattr(Assignment, "_poll", lambda *_: world.held(0))
    await until(lambda: answers(503))
