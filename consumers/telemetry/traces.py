"""Exports a task's journal as spans, in OpenTelemetry's messaging and GenAI conventions.

Span IDs follow from the task and the step, so spans from different workers make one trace.
"""

import os
from collections.abc import Callable
from typing import Any

from stepline.schemas.errors import SteplineError
from stepline.schemas.wire.events import Event
from stepline.state.journal.entries import Entry
from stepline.state.journal.journal import Journal

_NS = 1_000_000
_EVENTS = ("takeover", "attempt", "request", "answer", "doubt", "retry", "replay")
_TOKENS = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
}


def is_configured() -> bool:
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    return any(map(os.environ.get, endpoints))


class Traces:
    def __init__(self) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ModuleNotFoundError:
            raise SteplineError(
                "Exporting traces needs Stepline's extra `otel`. Install it."
            ) from None
        self._processor = BatchSpanProcessor(OTLPSpanExporter(), max_queue_size=50_000)
        self._resource = Resource.create(
            {"service.name": os.environ.get("OTEL_SERVICE_NAME", "stepline")}
        )

    def close(self) -> None:
        self._processor.shutdown()  # type: ignore[no-untyped-call]

    def observer(self, agent: str, group: str) -> Callable[[Journal, Event, int], None]:
        def observe(journal: Journal, event: Event, first_new: int) -> None:
            entries = journal.this_generation
            # A worker that died exported nothing since the task last waited.
            for entry in journal.since_published(first_new):
                if step := _step(entry):
                    self._emit(
                        event,
                        journal.generation,
                        entry.path,
                        "",
                        entry.at - entry.duration_ms,
                        entry,
                        *step,
                    )
            if entries[-1].kind == "outcome":
                self._emit_task(agent, group, event, journal.generation, entries)

        return observe

    def _emit_task(
        self, agent: str, group: str, event: Event, generation: int, entries: list[Entry]
    ) -> None:
        record, began, last = event.record, entries[0].at, entries[-1]
        status = last.value["status"]
        shared = {"stepline.task.id": event.task_id, "stepline.task.status": status}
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
        self._emit(
            event,
            generation,
            "/",
            None,
            began,
            last,
            f"process {record.topic}",
            "CONSUMER",
            shared | messaging,
        )
        invocation = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": agent,
            "gen_ai.conversation.id": event.task_id,
        }
        notes = [entry for entry in entries if entry.kind in _EVENTS]
        self._emit(
            event,
            generation,
            "",
            "/",
            began,
            last,
            f"invoke_agent {agent}",
            "INTERNAL",
            shared | invocation,
            notes,
        )

    def _emit(
        self,
        event: Event,
        generation: int,
        path: str,
        parent_path: str | None,
        began: int,
        end: Entry,
        name: str,
        kind: str,
        attributes: dict[str, Any],
        notes: list[Entry] | None = None,
    ) -> None:
        from opentelemetry.sdk import trace as sdk
        from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

        def context(span_id: str) -> SpanContext:
            sampled = TraceFlags(TraceFlags.SAMPLED)
            return SpanContext(int(event.trace_id, 16), int(span_id, 16), False, sampled)

        producer = event.parent[1] if event.parent else None
        parent = producer if parent_path is None else event.span_id(generation, parent_path)
        span = sdk.ReadableSpan(
            name,
            context(event.span_id(generation, path)),
            context(parent) if parent else None,
            self._resource,
            attributes,
            [sdk.Event(e.kind, {"stepline.step": e.path}, e.at * _NS) for e in notes or ()],
            kind=SpanKind[kind],
            status=Status(StatusCode.ERROR if "error.type" in attributes else StatusCode.UNSET),
            start_time=began * _NS,
            end_time=end.at * _NS,
        )
        self._processor.on_end(span)


def _step(entry: Entry) -> tuple[str, str, dict[str, Any]] | None:
    """The name, kind and attributes of a step's span. They hold no content."""
    if entry.kind not in ("model", "tool", "step", "failure"):
        return None
    value = {} if entry.kind == "step" else entry.value
    attributes = {"stepline.step": entry.path} | (
        {"error.type": value["cause"]} if "cause" in value else {}
    )
    if "model" in value:
        provider, _, model = value["model"].partition(":")
        attributes |= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": model,
        }
        attributes |= {
            _TOKENS[n]: count for n, count in (entry.usage or {}).items() if n in _TOKENS
        }
        return f"chat {model}", "CLIENT", attributes
    if "tool" in value:
        attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": value["tool"]}
        return f"execute_tool {value['tool']}", "INTERNAL", attributes
    return "step", "INTERNAL", attributes
