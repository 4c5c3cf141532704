"""Persistence of engine snapshots: checkpoints, their stores and formats, and the deletion log's files."""
