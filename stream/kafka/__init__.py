"""The Kafka integration: client adapters, the worker, replay, ingest, lookup and the trainer's input."""
