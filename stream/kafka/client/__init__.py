"""Adapters for the Kafka client libraries, their configuration and the admin client."""
