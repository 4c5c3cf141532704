"""The wire formats: messages, requests, predictions, timestamps and partitioning. Each is validated only here."""
