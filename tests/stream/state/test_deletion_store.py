"""The stored log of deleted users."""

from nextapp.stream.state.deletion_store import DeletionLogStore


def test_store_compacts_its_files_and_contains_no_user_id(tmp_path):
    store = DeletionLogStore(str(tmp_path))
    user_ids = [f"deleted {index}" for index in range(80)]
    for user_id in user_ids:
        log = store.read_or_create().create_empty_with_same_key()
        log.add(user_id, 7.0)
        store.add(log)
    assert store.read().get_cutoffs([*user_ids, "other"]).tolist() == [7.0] * 80 + [0.0]
    log_paths = list(tmp_path.rglob("*/*.ledger"))
    assert 0 < len(log_paths) <= 33
    assert not any(b"deleted" in path.read_bytes() for path in log_paths)
