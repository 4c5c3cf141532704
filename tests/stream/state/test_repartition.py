"""Redistributing the state of one partition over two."""

import contextlib

import pytest
from nextapp.stream.state.checkpoint import SourcePosition
from nextapp.stream.state.checkpoint_store import CheckpointStore
from nextapp.stream.state.repartition import UserRedistribution
from nextapp.stream.wire.partitioner import PARTITIONERS, get_user_partition
from support.engines import (
    create_engine,
    get_user_data,
    make_event,
    make_forget,
    process_messages,
    train_engine,
)

USER_IDS = [f"user {index}" for index in range(20)]


@pytest.fixture
def source_engine():
    events = [make_event(user_id, 0, f"item of {user_id}") for user_id in USER_IDS]
    return train_engine([*events, make_event("deleted", 0, "mail"), make_forget("deleted", 10)], "ct")


@pytest.fixture
def target_engines(source_engine):
    """The engines restored from the checkpoints of a repartition of `source_engine` into two partitions."""
    store = CheckpointStore("state", "main")
    with contextlib.closing(UserRedistribution(store, "disk", 2, PARTITIONERS[0])) as redistribution:
        redistribution.add_source_partition(source_engine)
        for partition_id in range(2):
            manager = redistribution.build_target_partition(partition_id, create_engine("ct"))
            manager.save_checkpoint(SourcePosition(partitions=2, partition=partition_id, offset=1))
    return [store.open_latest(partition_id).restore(create_engine("ct")) for partition_id in range(2)]


def list_partition_users(partition_id):
    return [user_id for user_id in USER_IDS if get_user_partition(user_id, 2, PARTITIONERS[0]) == partition_id]


@pytest.mark.parametrize("partition_id", [0, 1])
def test_repartition_moves_each_record_to_its_partition(source_engine, target_engines, partition_id):
    engine = target_engines[partition_id]
    expected = {user_id: get_user_data(source_engine, user_id) for user_id in list_partition_users(partition_id)}
    assert {user_id: get_user_data(engine, user_id) for user_id in engine.iterate_user_ids()} == expected
    assert engine.user_count == len(expected) > 0


def test_repartition_drops_the_private_items_of_departed_users(target_engines):
    expected = {f"item of {user_id}" for user_id in list_partition_users(0)}
    assert set(filter(None, target_engines[0].get_item_names())) == expected


def test_repartition_gives_every_partition_the_deletion_log(target_engines):
    for engine in target_engines:
        process_messages(engine, [make_event("deleted", 5, "mail")])
        assert not engine.has_user("deleted")
