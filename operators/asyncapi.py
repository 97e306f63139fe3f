"""Describes all that an app reads and writes on Kafka, as an AsyncAPI 3 document."""

import json
import re
from typing import Any

from stepline.consumers import preflight
from stepline.schemas import publication, settings
from stepline.schemas.definitions import App
from stepline.schemas.definitions.publishing import Destination
from stepline.schemas.formats import Codec
from stepline.schemas.support import Shape, exact_json, json_schemas

Json = dict[str, Any]
# By the field of KafkaNames: the file in schemas/json, if any, and what the topic holds.
_OWN = {
    "outcomes": ("outcome", "How each task ended."),
    "dead_letters": ("dead-letter", "Each bad event and each failed task."),
    "parked": ("parked-task", "Events whose tasks wait."),
    "approvals": ("request", "Each question for a person."),
    "audit": ("audit-record", "Each call, refusal and decision."),
    "skipped": ("skip", "Events that were skipped, or joined another task."),
    "journals": (None, "Journals, in Stepline's own format."),
    "memory": (None, "Each change of a key's memory."),
    "ticks": (None, "The ticks of a schedule."),
}
_CARRIED = {
    "stepline-event-id": "The same in a repeat of the message.",
    "traceparent": "The W3C trace.",
    "stepline-user": "Whom the task acts for.",
    "stepline-tenant": "That user's tenant.",
}


def document(app: App, title: str) -> Json:
    built = _Document()
    for name in app.agents:
        built.add_agent(app, name)
    for name, route in app.webhooks.items():
        built.add("send", f"webhook-{name}", route.topic, {"summary": f"Posted to {name}."})
    for name, stream in app.streams.items():
        built.add("send", f"stream-{name}", stream.topic, {"summary": f"From the stream {name}."})
        built.add("send", f"stream-{name}", f"{stream.topic}.gaps", built.own_message("gap"))
    version = exact_json.digest([app.agent_version(name) for name in app.agents])[:8]
    hosts = enumerate(filter(None, (settings.variable("STEPLINE_KAFKA") or "").split(",")), 1)
    return {
        "asyncapi": "3.0.0",
        "info": {"title": title, "version": version},
        "servers": {f"kafka{n}": {"host": host.strip(), "protocol": "kafka"} for n, host in hosts},
        "defaultContentType": "application/json",
        "channels": built.channels,
        "operations": built.operations,
        "components": {"schemas": built.schemas},
    }


class _Document:
    def __init__(self) -> None:
        self.channels: Json = {}
        self.operations: Json = {}
        self.schemas: Json = {}

    def add_agent(self, app: App, name: str) -> None:
        agent, names = app.agents[name], app.kafka_names(name)
        event = self._payload(
            f"{name}.event", agent.value_schema, agent.event_schema or agent.event_type
        )
        for topic in app.sources(name):
            own = event if topic in agent.topics else {}
            operation = self.add("receive", name, topic, own)
            operation["bindings"] = {"kafka": {"groupId": {"type": "string", "const": names.group}}}
        written = preflight.own_topics(app, name)
        for field, (file, summary) in _OWN.items():
            if (topic := getattr(names, field)) in written:
                self.add("send", name, topic, {"summary": summary} | self.own_message(file))
        if agent.publish:
            self._add_destination(f"{name}.output", agent.publish, agent.output_schema)
        for tool in app.tools_used_by(name):
            if to := app.tools[tool].publish:
                self._add_destination(f"{name}.{tool}", to, app.tools[tool].parameters)

    def _add_destination(self, writer: str, to: Destination, shape: Any) -> None:
        headers = {name: {"type": "string", "description": text} for name, text in _CARRIED.items()}
        for name, value in (to.cloudevent or {}).items():
            headers[f"ce_{name}"] = {"type": "string", "const": value}
        message = self._payload(writer, to.codec, shape)
        if to.subject:
            message["summary"] = f"Its schema is the registry's subject {to.subject}."
        message["headers"] = {"type": "object", "properties": headers}
        self.add("send", writer, to.topic, message)

    def add(self, action: str, party: str, topic: str, message: Json) -> Json:
        channel = self.channels.setdefault(topic, {"address": topic, "messages": {}})
        channel["messages"][name := f"{party}.{action}"] = message
        operation = self.operations[f"{name}.{topic}"] = {
            "action": action,
            "channel": {"$ref": f"#/channels/{topic}"},
            "messages": [{"$ref": f"#/channels/{topic}/messages/{name}"}],
        }
        return operation

    def own_message(self, file: str | None) -> Json:
        if file is None:
            return {}
        schema = json.loads((publication.FOLDER / f"{file}.json").read_bytes())
        return {"payload": self._component(f"stepline.{file}", schema)}

    def _payload(self, name: str, codec: Codec | None, shape: Any) -> Json:
        if codec is None or codec.source.kind == "JSON":
            stated = codec.json_schema if codec else Shape(shape).schema if shape else None
            return {"payload": self._component(name, stated)} if stated else {}
        text = codec.source.text
        if codec.source.kind == "AVRO":
            form, schema = "application/vnd.apache.avro;version=1.9.0", json.loads(text)
        else:
            version = 3 if re.search(r"""syntax\s*=\s*["']proto3""", text) else 2
            form, schema = f"application/vnd.google.protobuf;version={version}", text
        payload = {"schemaFormat": form, "schema": schema}
        named = {"name": codec.message_name} if codec.message_name else {}
        return named | {"contentType": codec.content_type, "payload": payload}

    def _component(self, name: str, schema: Json) -> Json:
        """A schema's references start from the whole document here."""
        place = f"#/components/schemas/{name}"

        def moved(part: Json) -> Json:
            part = {k: v for k, v in part.items() if k not in ("$schema", "$id", "discriminator")}
            if str(part.get("$ref")).startswith("#"):
                part["$ref"] = place + part["$ref"][1:]
            return json_schemas.with_numeric_bounds(json_schemas.allow_null(part))

        self.schemas[name] = json_schemas.rewrite(schema, moved)
        return {"$ref": place}
