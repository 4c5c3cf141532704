"""Maps the Python names of state fields and record fields to the names under which they are stored.

A Python name can be changed freely. Changing a stored name needs a new format number and a migration.
"""

import dataclasses
import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, get_type_hints

import numpy as np

SCRATCH = "scratch"
"""Annotates a state field that is never stored."""

_stored_dtypes: dict[np.dtype, np.dtype] = {}


@dataclasses.dataclass(frozen=True)
class Stored:
    """Annotates a state field with its stored name."""

    name: str


class StoredNameError(ValueError):
    """The names in stored data do not match the declared ones."""


@functools.cache
def get_stored_names(state_type: type) -> dict[str, str]:
    """Return the stored name of each non-scratch field of the named tuple `state_type`, by Python name."""
    stored_names: dict[str, str] = {}
    for field_name, hint in get_type_hints(state_type, include_extras=True).items():
        markers = [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, Stored) or note == SCRATCH]
        if len(markers) != 1:
            raise TypeError(f"{state_type.__name__}.{field_name} must be annotated with either Stored(name) or SCRATCH")
        if isinstance(marker := markers[0], Stored):
            if marker.name in stored_names.values():
                raise TypeError(f"{state_type.__name__} has two fields with the stored name {marker.name!r}")
            stored_names[field_name] = marker.name
    return stored_names


def get_stored_fields(state: Any) -> dict[str, Any]:
    """Return the values of the non-scratch fields of `state`, by stored name."""
    return {stored_name: getattr(state, name) for name, stored_name in get_stored_names(type(state)).items()}


def replace_stored_fields(state: Any, values: Mapping[str, Any]) -> Any:
    """Return a copy of `state` with some fields replaced by `values`, which is keyed by stored name."""
    python_names = {stored_name: name for name, stored_name in get_stored_names(type(state)).items()}
    return state._replace(**{python_names[stored_name]: value for stored_name, value in values.items()})


def get_stored_path(state: Any, attribute_path: Sequence[str]) -> str | None:
    """Return the stored path of the field at `attribute_path` in `state`, or None for a scratch field."""
    components = []
    for attribute in attribute_path:
        stored_name = get_stored_names(type(state)).get(attribute)
        if stored_name is None:
            return None
        components.append(stored_name)
        state = getattr(state, attribute)
    return "/".join(components)


def register_stored_dtype(dtype: np.dtype, stored_dtype: np.dtype) -> None:
    """Register `stored_dtype`, which has the same memory layout as `dtype`, as the dtype that it is stored with."""
    if _stored_dtypes.setdefault(dtype, stored_dtype) != stored_dtype:
        raise TypeError(f"two records have the fields {dtype.names} but different stored names: rename a Python field")


def get_stored_dtype(dtype: np.dtype) -> np.dtype:
    """Return `dtype` with stored field names. A dtype without fields is returned unchanged."""
    if not dtype.names:
        return dtype
    try:
        return _stored_dtypes[dtype]
    except KeyError:
        raise TypeError(f"the record {dtype.names} has no stored names: define it with stored_record") from None


def to_stored_records(array: np.ndarray) -> np.ndarray:
    """Return a view of `array` with stored field names."""
    return array.view(get_stored_dtype(array.dtype))


def check_known_names(stored_names: Iterable[str], known_names: Container[str], description: str) -> None:
    """Raise StoredNameError if any of `stored_names` is not in `known_names`. `description` says what they name."""
    if unknown_names := [name for name in stored_names if name not in known_names]:
        raise StoredNameError(
            f"stored state has unknown {description}: {', '.join(unknown_names)}. "
            "Loading it would lose data: use the nextapp release that wrote it, or a later one"
        )
