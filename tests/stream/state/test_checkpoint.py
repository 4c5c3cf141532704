"""The contents of a checkpoint, and restoring it into an engine with different settings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nextapp.stream.engine import IncompatibleStateError, MessageBatch
from nextapp.stream.state.archive import CorruptFileError
from support.engines import (
    create_engine,
    decompress_checkpoint,
    generate_mixed_messages,
    get_rankings,
    get_user_data,
    load_checkpoint,
    make_event,
    process_messages,
    serialize_engine,
    train_engine,
)

MESSAGES = generate_mixed_messages(900)
EARLIER_MESSAGES = MESSAGES[:600]
LATER_MESSAGES = MESSAGES[600:]
USER_ID = EARLIER_MESSAGES[-1].user


def create_checkpoint(**settings):
    return load_checkpoint(serialize_engine(train_engine(EARLIER_MESSAGES, **settings)))


def get_rank_counts_by_model(engine):
    return dict(zip(engine._state.model_set.ranking_models, engine.get_counters().rank_counts, strict=True))


def get_stored_field(engine, path):
    return get_user_data(engine, USER_ID)["stored"][path]


@pytest.fixture(scope="module")
def checkpoint_bytes():
    return serialize_engine(train_engine(MESSAGES[:200], "ct"))


@given(st.floats(0, 0.9999), st.integers(0, 7), st.booleans())
def test_bit_flip_or_truncation_is_detected_or_harmless(checkpoint_bytes, relative_offset, bit, should_truncate):
    offset = int(relative_offset * len(checkpoint_bytes))
    corrupt_bytes = bytearray(checkpoint_bytes)
    corrupt_bytes[offset] ^= 1 << bit
    if should_truncate:
        del corrupt_bytes[offset:]
    try:
        content = decompress_checkpoint(load_checkpoint(bytes(corrupt_bytes)))
    except CorruptFileError:
        return
    assert content == decompress_checkpoint(load_checkpoint(checkpoint_bytes))


def test_stored_records_have_no_implicit_padding():
    """Padding bytes would copy uninitialized memory into the checkpoint."""
    engine = train_engine(generate_mixed_messages(100))
    checkpoint = load_checkpoint(serialize_engine(engine))
    dtypes = [array.dtype for array in checkpoint.read_shared_snapshot().arrays.values()]
    dtypes += [np.lib.format.descr_to_dtype(column.dtype) for column in engine._user_cache.codec.schema.columns]
    record_dtypes = [dtype for dtype in dtypes if dtype.names]
    assert all(dtype.itemsize == sum(dtype[name].itemsize for name in dtype.names) for dtype in record_dtypes)


def test_adding_a_model_preserves_the_state_of_the_others():
    engine = create_checkpoint().restore(create_engine(add_models=("vstan_shared", "ar")))
    process_messages(engine, LATER_MESSAGES)
    rank_counts = get_rank_counts_by_model(engine)
    expected = get_rank_counts_by_model(train_engine(MESSAGES))
    for model_name in expected.keys() - {"blend"}:
        assert (rank_counts[model_name] == expected[model_name]).all()
    assert 0 < rank_counts["ar"].sum() < rank_counts["ct"].sum()
    assert rank_counts["blend"][:, 1:6].sum() == pytest.approx(expected["blend"][:, 1:6].sum(), rel=0.03)


def test_removing_a_model_must_be_explicit():
    checkpoint = create_checkpoint(add_models=("ar",))
    with pytest.raises(IncompatibleStateError, match="holds the model ar"):
        checkpoint.restore(create_engine())
    engine = checkpoint.derive(without=["ar"]).restore(create_engine())
    assert get_rankings(engine, LATER_MESSAGES)[-1]


def test_changed_limits_and_hidden_items_apply_after_restore():
    engine = create_checkpoint().restore(create_engine(user_items=4, max_users=3, window=7, hide=("rare*",)))
    assert not any(item.startswith("rare") for ranking in get_rankings(engine, LATER_MESSAGES) for item in ranking)
    assert engine.user_count <= 3


@pytest.mark.parametrize("private", [False, True])
def test_changed_ensemble_members_apply_when_a_stored_user_is_loaded(private):
    checkpoint = create_checkpoint(private=private).derive(without=["stan"])
    engine = checkpoint.restore(create_engine(private=private, add_models=("ar", "vstan")))
    assert get_stored_field(engine, "models/stan/index/entries")  # The user has not been loaded yet.
    original_tree = get_stored_field(engine, "models/ct/tree")

    assert get_rankings(engine, [make_event(USER_ID, 10**8, "new")])[0]
    assert {entry["item"] for entry in get_stored_field(engine, "models/stan/index/entries")} == {None, "new"}
    assert len(get_stored_field(engine, "models/ct/tree")) >= len(original_tree) > 3


def test_options_that_do_not_affect_array_shapes_can_change():
    original_engine = train_engine(EARLIER_MESSAGES)
    options = {"ct": {"half_life": 500}, "wime": {"decay": 0.9}, "blend": {"rate": 0.01}, "stan": {"k": 5}}
    engine = create_engine(options=options, session_gap=60, repeats="keep", timezone="Asia/Tokyo")
    load_checkpoint(serialize_engine(original_engine)).restore(engine)
    engine.learn_batch(MessageBatch.from_messages([EARLIER_MESSAGES[-1]]))  # A duplicate only loads the user.
    assert get_stored_field(engine, "models/ct/tree") == get_stored_field(original_engine, "models/ct/tree")


def test_option_that_affects_array_shapes_cannot_change():
    with pytest.raises(IncompatibleStateError, match=r"ct\.depth=3, not 4"):
        create_checkpoint().restore(create_engine(options={"ct": {"depth": 4}}))
