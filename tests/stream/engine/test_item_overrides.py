"""Name resolution in `ItemOverrides`, compared with a sequential replay of the renames."""

import random

import msgspec
from nextapp.stream.engine.item_overrides import ItemOverrides

ITEM_NAMES = list("abcdefgh")


def copy_via_format_2(overrides):
    """Return a copy decoded from the fields that format 2 stores."""
    encoded = msgspec.json.encode({"renames": overrides.renames, "withdrawn": []})
    return msgspec.json.decode(encoded, type=ItemOverrides)


def apply_random_renames(overrides):
    """Apply up to 300 random renames to `overrides`, and yield the old and the new name after each."""
    rng = random.Random(0)
    for _ in range(300):
        old_name = overrides.get_current_name(rng.choice(ITEM_NAMES))
        new_name = rng.choice(ITEM_NAMES)
        if old_name != new_name:
            overrides.rename(old_name, new_name, is_new_in_use=False)
            yield old_name, new_name


def test_current_and_former_names_match_a_sequential_replay_before_and_after_storage():
    overrides = ItemOverrides()
    expected_names = {}
    for old_name, new_name in apply_random_renames(overrides):
        expected_names = {name: new_name if target == old_name else target for name, target in expected_names.items()}
        expected_names[old_name] = new_name
        expected_names.pop(new_name, None)
        former_names = sorted(name for name, target in expected_names.items() if target == new_name)
        for instance in overrides, copy_via_format_2(overrides):
            assert instance.current_names == expected_names
            for name in ITEM_NAMES:
                assert instance.get_current_name(name) == expected_names.get(name, name)
            assert instance.expand_former_names([new_name]) == [new_name, *former_names]


def test_resolve_name_since_matches_a_replay_of_the_later_renames():
    overrides = ItemOverrides()
    list(apply_random_renames(overrides))
    for rename_count in range(len(overrides.renames) + 1):
        expected_names = ITEM_NAMES
        for old_name, new_name in overrides.renames[rename_count:]:
            expected_names = [new_name if name == old_name else name for name in expected_names]
        assert [overrides.resolve_name_since(name, rename_count) for name in ITEM_NAMES] == expected_names
