"""The Kafka input and output of `nextapp train`."""
