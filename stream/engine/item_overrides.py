"""Records which items have been renamed or withdrawn, and resolves former names."""

import bisect
import dataclasses
from collections.abc import Iterable, Mapping

import msgspec

from ..wire.messages import InvalidRecordError
from .vocabulary import hash_name

MAX_EDITS = 100_000
"""The limit on the number of renames, and separately on the number of withdrawn items."""


@dataclasses.dataclass(slots=True)
class _NameGroup:
    """An item's current name and the former names that resolve to it. All of them share this object."""

    current_name: str
    former_names: set[str]


class ItemOverrides(msgspec.Struct, dict=True):
    """The renames and withdrawals of one partition. Only the two fields are stored, and the indexes are rebuilt.

    Attributes
    ----------
    renames
        The old and the new name of each rename, in order. A user record stores how many had been applied to it.
    withdrawn
        The current names of the withdrawn items.
    original_names
        The first name of each renamed item, by current name.
    """

    renames: list[tuple[str, str]] = msgspec.field(name="renames", default_factory=list)
    withdrawn: set[str] = msgspec.field(name="withdrawn", default_factory=set)

    def __post_init__(self) -> None:
        self.original_names: dict[str, str] = {}
        self._original_keys: dict[int, int] = {}
        self._groups: dict[str, _NameGroup] = {}  # By former or current name.
        self._rename_indexes: dict[str, list[int]] = {}  # By old name, its ascending indexes in `renames`.
        for index in range(len(self.renames)):
            self._index_rename(index)

    def _index_rename(self, index: int) -> None:
        old_name, new_name = self.renames[index]
        self._rename_indexes.setdefault(old_name, []).append(index)
        self._merge_groups(old_name, new_name)
        self.original_names.setdefault(new_name, self.original_names.pop(old_name, old_name))
        self._original_keys[hash_name(new_name)] = hash_name(self.original_names[new_name])

    def _merge_groups(self, old_name: str, new_name: str) -> None:
        """Merge the smaller group into the larger, so that n renames take O(n log n) time in total."""
        if self.get_current_name(new_name) != new_name:  # A former name is reused, and leaves its group.
            self._groups.pop(new_name).former_names.remove(new_name)
        groups = (self._groups.get(name) or _NameGroup(name, set()) for name in (old_name, new_name))
        smaller, larger = sorted(groups, key=lambda group: len(group.former_names))
        self._groups.update(dict.fromkeys([old_name, new_name, *smaller.former_names], larger))
        larger.former_names.update(smaller.former_names, [old_name])
        larger.current_name = new_name

    def get_original_keys(self) -> Mapping[int, int]:
        """Return the hash of each renamed item's original name, by the hash of each later name."""
        return self._original_keys

    def get_current_name(self, item: str) -> str:
        """Return the name that `item` was last renamed to, or `item` itself."""
        return group.current_name if (group := self._groups.get(item)) else item

    def resolve_name_since(self, item: str, rename_count: int) -> str:
        """Return the current name of the item that was called `item` after the first `rename_count` renames."""
        while (indexes := self._rename_indexes.get(item)) and indexes[-1] >= rename_count:
            index = indexes[bisect.bisect_left(indexes, rename_count)]
            item = self.renames[index][1]
            rename_count = index + 1
        return item

    def expand_former_names(self, items: Iterable[str]) -> list[str]:
        """Return `items` without duplicates, each followed by the former names that resolve to it."""
        names = []
        for item in dict.fromkeys(items):
            names.append(item)
            if (group := self._groups.get(item)) and group.current_name == item:
                names += sorted(group.former_names)
        return list(dict.fromkeys(names))

    @property
    def current_names(self) -> dict[str, str]:
        """The current name for each former name. It is built on each access, in linear time."""
        return {name: group.current_name for name, group in self._groups.items() if group.current_name != name}

    def check_limit(self, message_type: str, item: str, new_name: str) -> None:
        """Raise `InvalidRecordError` if applying `message_type` to `item` and `new_name` would exceed `MAX_EDITS`."""
        item = self.get_current_name(item)
        if message_type == "rename" and item != new_name and len(self.renames) >= MAX_EDITS:
            raise InvalidRecordError(
                "limit_exceeded", f"can't rename the item: the limit of {MAX_EDITS:,} renames is reached"
            )
        if message_type == "withdraw" and item not in self.withdrawn and len(self.withdrawn) >= MAX_EDITS:
            raise InvalidRecordError(
                "limit_exceeded", f"can't withdraw the item: the limit of {MAX_EDITS:,} withdrawn items is reached"
            )

    def rename(self, old_name: str, new_name: str, *, is_new_in_use: bool) -> None:
        """Rename the current name `old_name` to `new_name`, which retains its withdrawal state if `is_new_in_use`."""
        self.renames.append((old_name, new_name))
        self._index_rename(len(self.renames) - 1)
        if old_name in self.withdrawn:
            self.withdrawn.remove(old_name)
            if not is_new_in_use:
                self.withdrawn.add(new_name)

    def copy(self) -> ItemOverrides:
        """Return an independent copy."""
        return ItemOverrides(list(self.renames), set(self.withdrawn))
