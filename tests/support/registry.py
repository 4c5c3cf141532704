"""A mock Schema Registry on loopback, and Confluent serializers that register their schemas with it."""

import base64
import contextlib
import json
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, message_factory, text_format, timestamp_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto

USER_AVRO_SCHEMA = {"type": "record", "name": "shop.Who", "fields": [{"name": "id", "type": ["null", "string"]}]}
DEGREES_AVRO_TYPE = {"type": "bytes", "logicalType": "decimal", "precision": 8, "scale": 4}
EVENT_AVRO_SCHEMA = {
    "type": "record",
    "name": "shop.Opened",
    "fields": [
        {"name": "who", "type": "shop.Who"},
        {"name": "sent_at", "type": {"type": "long", "logicalType": "timestamp-micros"}},
        {"name": "app_name", "type": "string"},
        {"name": "event_id", "type": ["null", {"type": "string", "logicalType": "uuid"}], "default": None},
        {"name": "lat", "type": ["null", DEGREES_AVRO_TYPE], "default": None},
        {"name": "lon", "type": ["null", DEGREES_AVRO_TYPE], "default": None},
        {"name": "phone", "type": ["null", "bytes"], "default": None},
    ],
}
PROTO_FILES = [
    """name: "shop/who.proto" package: "shop" syntax: "proto3"
    message_type { name: "Who" field { name: "id" number: 1 type: TYPE_INT64 } }""",
    """name: "shop/opened.proto" package: "shop" syntax: "proto3"
    dependency: ["shop/who.proto", "google/protobuf/timestamp.proto"]
    enum_type { name: "Kind" value { name: "OPEN" number: 0 } }
    message_type { name: "Unused" }
    message_type { name: "Events" nested_type { name: "Closed" } nested_type {
        name: "Opened"
        field { name: "who" number: 1 type: TYPE_MESSAGE type_name: ".shop.Who" }
        field { name: "sent_at" number: 2 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
        field { name: "app_name" number: 3 type: TYPE_STRING }
        field { name: "kind" number: 4 type: TYPE_ENUM type_name: ".shop.Kind" }
    } }""",
]


class _RegistryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        content_length = int(self.headers.get("Content-Length", 0))
        path = [urllib.parse.unquote(part) for part in url.path.split("/")[1:]]
        body = json.loads(self.rfile.read(content_length) or "null")
        status, response = self.server.build_response(
            path, "format=serialized" in url.query, body, self.headers["Authorization"]
        )
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.end_headers()
        self.wfile.write(response if isinstance(response, bytes) else json.dumps(response).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


class MockSchemaRegistry(ThreadingHTTPServer):
    """Implements the part of the Schema Registry's HTTP API that the serializers and `nextapp ingest` use.

    Set `forced_response` to a (status, body) pair to return it for every request, or `required_credentials` to
    USER:PASSWORD to require basic authentication.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RegistryHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas = []  # A schema's id is its index plus 1.
        self.subjects = {}  # The schema id of each version, by subject.
        self.forced_response = None
        self.required_credentials = ""
        self.request_count = 0
        self.client = SchemaRegistryClient({"url": self.url})

    @contextlib.contextmanager
    def serve_in_background(self):
        """Serve requests on a thread inside the context."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        with self:
            try:
                yield self
            finally:
                self.shutdown()

    def build_response(self, path, is_serialized, body, authorization):
        """Return the status and the body for a request. `path` is the list of the URL's path segments."""
        self.request_count += 1
        if self.forced_response:
            return self.forced_response
        if (
            self.required_credentials
            and authorization != f"Basic {base64.b64encode(self.required_credentials.encode()).decode()}"
        ):
            return 401, {"error_code": 401, "message": "Unauthorized"}
        match path:
            case ["schemas", "ids", schema_id] if 0 < int(schema_id) <= len(self.schemas):
                return 200, self._format_schema(int(schema_id), is_serialized)
            case ["schemas", "ids", _]:
                return 404, {"error_code": 40403, "message": "Schema not found"}
            case ["subjects", subject, "versions"] if body:
                return 200, {"id": self._register_schema(subject, body)}
            case ["subjects", subject, *_] if subject not in self.subjects:
                return 404, {"error_code": 40401, "message": "Subject not found"}
            case ["subjects", subject, *rest]:
                schema_ids = self.subjects[subject]
                schema_id = schema_ids[int(rest[1]) - 1] if rest else self.schemas.index(body) + 1
                metadata = {"subject": subject, "id": schema_id, "version": schema_ids.index(schema_id) + 1}
                return 200, self._format_schema(schema_id, is_serialized) | metadata
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}

    def _register_schema(self, subject, schema):
        if schema not in self.schemas:
            self.schemas.append(schema)
        schema_id = self.schemas.index(schema) + 1
        schema_ids = self.subjects.setdefault(subject, [])
        if schema_id not in schema_ids:
            schema_ids.append(schema_id)
        return schema_id

    def _format_schema(self, schema_id, is_serialized):
        """A real registry omits `schemaType` for Avro, and returns Protobuf as source text unless `is_serialized`."""
        schema = {key: value for key, value in self.schemas[schema_id - 1].items() if value and value != "AVRO"}
        is_text = schema.get("schemaType") == "PROTOBUF" and not is_serialized
        return schema | {"schema": 'syntax = "proto3";'} if is_text else schema

    def serialize_avro(self, value, schema=EVENT_AVRO_SCHEMA):
        """Return `value` as an Avro record with `schema`, which may refer to USER_AVRO_SCHEMA."""
        self.client.register_schema("who", Schema(json.dumps(USER_AVRO_SCHEMA), "AVRO"))
        schema = Schema(json.dumps(schema), "AVRO", [SchemaReference("shop.Who", "who", 1)])
        return AvroSerializer(self.client, schema)(value, SerializationContext("avro", MessageField.VALUE))

    def serialize_protobuf(self, value):
        """Return the fields `value` as a Protobuf record of the type shop.Events.Opened."""
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
        for text in PROTO_FILES:
            pool.Add(text_format.Parse(text, FileDescriptorProto()))
        message_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Events.Opened"))
        serializer = ProtobufSerializer(message_class, self.client)
        return serializer(message_class(**value), SerializationContext("pb", MessageField.VALUE))

    def serialize_json(self, value):
        """Return `value` as a JSON Schema record."""
        serializer = JSONSerializer('{"title": "Opened", "type": "object"}', self.client)
        return serializer(value, SerializationContext("json", MessageField.VALUE))
