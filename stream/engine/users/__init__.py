"""Per-user state: the in-memory cache, its serialization, the SQLite store and the deletion log."""
