"""Schemas with every kind of value, and Confluent's own serialisers for them."""

import json

from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf import descriptor_pool, message_factory

from stepline.schemas.formats import Source, compiled, protoc


def record(name="R", /, **fields):
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name, **more}


def avro(schema):
    return compiled(Source("AVRO", json.dumps(schema)))


MONEY = logical("bytes", "decimal", precision=30, scale=4)
AVRO = record(
    "Everything",
    snake_name="string",
    big="long",
    small="float",
    wide="double",
    flag="boolean",
    raw="bytes",
    price=MONEY,
    at=logical("long", "timestamp-micros"),
    day=["null", logical("int", "date")],
    side={"type": "enum", "name": "Side", "symbols": ["BUY", "SELL"]},
    lines={"type": "array", "items": record("Line", sku="string", side=["null", "Side"])},
    counts={"type": "map", "values": "int"},
)
PROTOBUF = """syntax = "proto3";
package shop;
import "google/protobuf/timestamp.proto";
import "google/type/date.proto";
import "google/type/decimal.proto";
enum Side { BUY = 0; SELL = 1; }
message Everything {
  map<string, int32> counts = 12;
  message Line { string sku = 1; optional Side side = 2; }
  string snake_name = 1; int64 big = 2; float small = 3; double wide = 4; bool flag = 5;
  bytes raw = 6; google.type.Decimal price = 7; google.protobuf.Timestamp at = 8;
  google.type.Date day = 9; Side side = 10; repeated Line lines = 11;
}
message Second { uint64 n = 1; oneof choice { string a = 2; string b = 3; } }
"""


def classes(source, *names):
    """Message classes, as `protoc` would generate them."""
    pool = descriptor_pool.DescriptorPool()
    for file in protoc.files_of(source):
        pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


def by_confluent(registry, topic, schema, data, part="value", **settings):
    serialiser = AvroSerializer(registry, json.dumps(schema), conf=settings)
    return serialiser(data, SerializationContext(topic, part))


def read_by_confluent(kind, topic, raw):
    return ProtobufDeserializer(kind)(raw, SerializationContext(topic, "value"))
