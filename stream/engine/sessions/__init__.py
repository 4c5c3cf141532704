"""Per-user event history: sessionization, deduplication and the construction of model inputs."""
