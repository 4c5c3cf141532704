"""Decoders for the JSON, Avro and Protobuf formats of Schema Registry. They require the `registry` extra."""

import base64
import io
import json
from collections.abc import Callable, Mapping
from typing import Any

import confluent_kafka.schema_registry.protobuf  # noqa: F401  Registers the .proto files that a registry has built in.
import fastavro
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from .values import try_parse_json

FRAME_HEADER_BYTES = 5  # the magic byte 0, and a 4-byte schema id
PayloadDecoder = Callable[[bytes], Any]
"""Converts a framed record to built-in Python values. It may raise any exception for a corrupt record."""


def decode_json_payload(record: bytes) -> Any:
    """Return the JSON value that follows the header of `record`."""
    value = try_parse_json(record[FRAME_HEADER_BYTES:])
    if isinstance(value, Exception):
        raise value
    return value


def build_avro_decoder(schema: str, references: Mapping[str, str]) -> PayloadDecoder:
    """Return a decoder for the Avro `schema`. The schemas in `references` must be in dependency order."""
    named_schemas: dict[str, Any] = {}
    for reference in references.values():
        fastavro.parse_schema(json.loads(reference), named_schemas)
    # fastavro keeps named types only in a record schema, and wrapping a value in a record does not change its encoding.
    wrapper = {"type": "record", "name": "nextapp.Outer", "fields": [{"name": "value", "type": json.loads(schema)}]}
    parsed_schema = fastavro.parse_schema(wrapper, named_schemas)

    def decode_record(record: bytes) -> Any:
        payload = io.BytesIO(record[FRAME_HEADER_BYTES:])
        decoded: Any = fastavro.schemaless_reader(payload, parsed_schema)
        if payload.read(1):
            raise ValueError("the record has bytes left over after its Avro value")
        return decoded["value"]

    return decode_record


def build_protobuf_decoder(schema: str, references: Mapping[str, str]) -> PayloadDecoder:
    """Return a decoder for the Protobuf `schema`.

    `schema` and the values of `references` are file descriptors in base64. The keys of `references` are import names.
    """
    pool = descriptor_pool.DescriptorPool()
    loaded_files: dict[str, FileDescriptorProto] = {}

    def load_file(name: str, encoded_descriptor: str | None) -> FileDescriptorProto:
        if name not in loaded_files:
            if encoded_descriptor:
                serialized = base64.b64decode(encoded_descriptor)
            else:
                serialized = descriptor_pool.Default().FindFileByName(name).serialized_pb
            file = FileDescriptorProto.FromString(serialized)
            file.name = name
            loaded_files[name] = file
            for dependency in file.dependency:
                load_file(dependency, references.get(dependency))
            pool.Add(file)
        return loaded_files[name]

    root_file = load_file("<root>", schema)

    def decode_record(record: bytes) -> Any:
        schema_id = SchemaId("PROTOBUF")
        payload = schema_id.from_bytes(io.BytesIO(record)).read()
        name_parts = [root_file.package] if root_file.package else []
        message_types = root_file.message_type
        for index in schema_id.message_indexes or [0]:
            name_parts.append(message_types[index].name)
            message_types = message_types[index].nested_type
        message_class = message_factory.GetMessageClass(pool.FindMessageTypeByName(".".join(name_parts)))
        return json_format.MessageToDict(
            message_class.FromString(payload),
            always_print_fields_with_no_presence=True,  # Otherwise an enum's first value is omitted, and never matches.
            preserving_proto_field_name=True,
            descriptor_pool=pool,
        )

    return decode_record
