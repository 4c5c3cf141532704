"""The parts of a running service: batch processing, prediction encoding, HTTP, and checkpoints for file input."""
