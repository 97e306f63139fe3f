"""Exports a task's journal as spans, in OpenTelemetry's messaging and GenAI conventions.

Span IDs follow from the task and the step, so spans from different workers make one trace.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stepline.schemas.support import extras
from stepline.schemas.wire import Event
from stepline.state.journal import Journal
from stepline.state.journal.entries import (
    AboutCall,
    AboutModel,
    CallResult,
    Ended,
    Entry,
    Failure,
    ModelTurn,
    StepResult,
)

_NS = 1_000_000
_EVENTS = ("takeover", "attempt", "request", "answer", "doubt", "retry", "replay")
_TOKENS = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
}


@dataclass(slots=True)
class _Span:
    name: str
    kind: str
    attributes: dict[str, Any]
    path: str
    parent_path: str | None = ""
    notes: Sequence[Entry] = ()


def is_configured() -> bool:
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    return any(map(os.environ.get, endpoints))


class Traces:
    def __init__(self) -> None:
        extras.require("opentelemetry.exporter.otlp.proto.http", "otel", "Exporting traces")
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        self._processor = BatchSpanProcessor(OTLPSpanExporter(), max_queue_size=50_000)
        self._resource = Resource.create(
            {"service.name": os.environ.get("OTEL_SERVICE_NAME", "stepline")}
        )

    def close(self) -> None:
        self._processor.shutdown()  # type: ignore[no-untyped-call]

    def observer(self, agent: str, group: str) -> Callable[[Journal, Event, int], None]:
        def observe(journal: Journal, event: Event, first_new: int) -> None:
            entries, generation = journal.this_generation, journal.generation
            # A worker that died exported nothing since the task last waited.
            for entry in journal.since_published(first_new):
                if isinstance(entry, ModelTurn | CallResult | StepResult | Failure):
                    self._emit(event, generation, _step(entry), entry.at - entry.duration_ms, entry)
            if isinstance(last := entries[-1], Ended):
                for span in _task(agent, group, event, last.status, entries):
                    self._emit(event, generation, span, entries[0].at, last)

        return observe

    def _emit(self, event: Event, generation: int, span: _Span, began: int, end: Entry) -> None:
        from opentelemetry.sdk import trace as sdk
        from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

        def context(span_id: str) -> SpanContext:
            sampled = TraceFlags(TraceFlags.SAMPLED)
            return SpanContext(int(event.trace_id, 16), int(span_id, 16), False, sampled)

        producer = event.parent[1] if event.parent else None
        above = span.parent_path
        parent = producer if above is None else event.span_id(generation, above)
        status = StatusCode.ERROR if "error.type" in span.attributes else StatusCode.UNSET
        readable = sdk.ReadableSpan(
            span.name,
            context(event.span_id(generation, span.path)),
            context(parent) if parent else None,
            self._resource,
            span.attributes,
            [sdk.Event(e.KIND, {"stepline.step": e.path}, e.at * _NS) for e in span.notes],
            kind=SpanKind[span.kind],
            status=Status(status),
            start_time=began * _NS,
            end_time=end.at * _NS,
        )
        self._processor.on_end(readable)


def _task(agent: str, group: str, event: Event, status: str, entries: list[Entry]) -> list[_Span]:
    record, shared = (
        event.record,
        {"stepline.task.id": event.task_id, "stepline.task.status": status},
    )
    shared |= {"error.type": status} if status == "failed" else {}
    messaging = {
        "messaging.system": "kafka",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": record.topic,
        "messaging.destination.partition.id": str(record.partition),
        "messaging.consumer.group.name": group,
        "messaging.message.id": event.id,
        "messaging.kafka.offset": record.offset,
    }
    invocation = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": agent,
        "gen_ai.conversation.id": event.task_id,
    }
    notes = [entry for entry in entries if entry.KIND in _EVENTS]
    return [
        _Span(f"process {record.topic}", "CONSUMER", shared | messaging, "/", None),
        _Span(f"invoke_agent {agent}", "INTERNAL", shared | invocation, "", "/", notes),
    ]


def _step(entry: Entry) -> _Span:
    """It holds no content."""
    attributes: dict[str, Any] = {"stepline.step": entry.path}
    if isinstance(entry, Failure | ModelTurn) and entry.cause:
        attributes["error.type"] = entry.cause
    if isinstance(entry, AboutModel):
        provider, _, model = entry.model.partition(":")
        attributes |= {_TOKENS[n]: v for n, v in (entry.usage or {}).items() if n in _TOKENS}
        attributes |= {"gen_ai.provider.name": provider, "gen_ai.request.model": model}
        attributes["gen_ai.operation.name"] = "chat"
        return _Span(f"chat {model}", "CLIENT", attributes, entry.path)
    if isinstance(entry, AboutCall):
        attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": entry.tool}
        return _Span(f"execute_tool {entry.tool}", "INTERNAL", attributes, entry.path)
    return _Span("step", "INTERNAL", attributes, entry.path)
