"""The `nextapp ingest` service, which maps an external topic to the events topic."""
