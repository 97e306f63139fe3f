"""Avro, Protobuf, JSON Schema and Debezium: between their bytes and exact JSON data."""

from .codec import Codec, Source
from .sources import compiled, from_file
