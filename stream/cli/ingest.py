"""`nextapp ingest`: maps an external topic to the events topic."""

import logging
from typing import TYPE_CHECKING

from ..datasets.record_mapper import RecordMapper
from ..errors import NextappError
from ..kafka.client.cluster import connect_cluster, parse_offset_spec
from ..kafka.ingest.service import IngestService
from ..options import IngestOptions, StartOffsetOptions
from ..serving import http
from ..settings import EngineSettings, HttpSettings, InputSettings, KafkaSettings, PartitionSettings
from .parser import ParsedArgs
from .shutdown import handle_shutdown_signals

if TYPE_CHECKING:
    from ..kafka.ingest.schema_registry import SchemaRegistryDecoder

DEFAULT_INGEST_PORT = 9110
log = logging.getLogger(__name__)


def _create_registry_decoder(options: IngestOptions) -> SchemaRegistryDecoder:
    try:
        from ..kafka.ingest.schema_registry import SchemaRegistryDecoder
    except ImportError:
        raise NextappError("--schema-registry needs the extra `registry`: pip install '.[registry]'") from None
    return SchemaRegistryDecoder(options.schema_registry, options.schema_registry_login, options.schema_registry_cafile)


def run_ingest(args: ParsedArgs) -> None:
    """Run the ingest service that `args` configures, until a shutdown signal."""
    options = args[IngestOptions]
    listen_address = http.parse_listen_address(args[HttpSettings].listen, DEFAULT_INGEST_PORT)
    if not options.source:
        raise NextappError("name the topic to read with --from TOPIC")
    start_at = args[StartOffsetOptions].start_at
    start_offset_spec = parse_offset_spec(start_at) if start_at else None
    registry_decoder = _create_registry_decoder(options) if options.schema_registry else None
    with connect_cluster(args[KafkaSettings]) as cluster, handle_shutdown_signals() as stop_event:
        service = IngestService(
            cluster,
            options.source,
            RecordMapper(args[InputSettings], args[EngineSettings]),
            registry_decoder,
            partitioning=args[PartitionSettings],
            delay_seconds=options.delay,
            start_offset_spec=start_offset_spec,
            stop_event=stop_event,
        )
        routes = http.create_service_routes([service], lambda: True, lambda: service.is_ready)
        with http.run_http_server(listen_address, routes) as url:
            events_topic = args[KafkaSettings].events_topic
            log.info("ingesting %s into %s; metrics are at %s/metrics", options.source, events_topic, url)
            service.run()
    log.info("stopped: %s", ", ".join(f"{count:,} {outcome}" for outcome, count in service.outcome_counts.items()))
