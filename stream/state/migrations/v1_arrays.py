"""Access to format 1's arrays by stored path, and their conversion to the columns of format 2's user records.

Format 1 stores a per-user field as a plain array with one row per user, as a ragged array (`PATH/heads` and
`PATH/cells`), or as a count tree (`PATH/owners`, `PATH/nodes`, and the ragged `PATH/counts` and `PATH/children`).
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....models.core.ragged_array import PackedRows

type Arrays = dict[str, np.ndarray]


def hash_name(name: str) -> int:
    """Return format 2's non-zero 31-bit key for the user or item `name`."""
    return zlib.crc32(name.encode()) >> 1 or 1


def create_dtype(fields: Sequence[tuple[Any, ...]]) -> np.dtype:
    """Return format 2's aligned dtype for `fields`, in which padding is an explicit field named `gap_OFFSET`."""
    padded_fields = []
    for field in np.dtype(list(fields), align=True).descr:
        if field[0]:
            padded_fields.append(field)
        else:
            offset = np.dtype(padded_fields).itemsize
            padded_fields.append((f"gap_{offset}", "u1", (np.dtype(field[1]).itemsize,)))
    return np.dtype(padded_fields)


def list_fields(dtype: np.dtype) -> list[tuple[str, np.dtype]]:
    """Return the name and type of each field of `dtype`."""
    return [(name, dtype[name]) for name in dtype.names or ()]


def convert_records(records: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `records` as `dtype`, matching fields by name. New fields are zero and obsolete ones are dropped."""
    converted = np.zeros(records.shape, dtype)
    for name in set(records.dtype.names or ()).intersection(dtype.names or ()):
        converted[name] = records[name]
    return converted


def normalize_padding(array: np.ndarray) -> np.ndarray:
    """Return `array` with explicit, zeroed padding. Format 1's padding bytes are uninitialized memory."""
    if not array.dtype.names:
        return array
    return convert_records(array, create_dtype(list_fields(array.dtype)))


def enumerate_cells(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row, and the index within that row, of each cell of consecutive rows with these `sizes`."""
    rows = np.repeat(np.arange(len(sizes)), sizes)
    starts = np.cumsum(sizes) - sizes
    return rows, np.arange(len(rows)) - starts[rows]


def read_ragged(arrays: Arrays, path: str, rows: np.ndarray) -> PackedRows:
    """Return a copy of the given `rows` of the ragged array at `path`."""
    heads = arrays[f"{path}/heads"][rows]
    cell_rows, indices = enumerate_cells(heads["size"])
    return PackedRows(arrays[f"{path}/cells"][heads["start"][cell_rows] + indices], heads["size"])


def write_ragged(arrays: Arrays, path: str, cells: PackedRows) -> None:
    """Replace the ragged array at `path` with `cells`, which has an entry in `counts` for every row."""
    heads = np.zeros(len(cells.counts), [("start", "i8"), ("size", "i8")])
    heads["start"] = np.cumsum(cells.counts) - cells.counts
    heads["size"] = cells.counts
    arrays[f"{path}/heads"] = heads
    arrays[f"{path}/cells"] = cells.values


def read_columns(arrays: Arrays, path: str, rows: np.ndarray) -> dict[str, PackedRows]:
    """Return the record columns, by part name, that hold the given `rows` of the per-user field at `path`."""
    if path in arrays:
        return {"": PackedRows(arrays[path][rows], np.ones(len(rows), np.int64))}
    if f"{path}/cells" in arrays:
        return {"": read_ragged(arrays, path, rows)}
    return _read_trees(arrays, path, rows)


_TREE_NODE = create_dtype([("total", "f4"), ("unit", "f4"), ("weight", "f4"), ("counts", "u4"), ("children", "u4")])


def _read_trees(arrays: Arrays, path: str, rows: np.ndarray) -> dict[str, PackedRows]:
    """Return the count trees of `rows` in breadth-first order, in which edge n leads to the nth node after the root."""
    owners = arrays[f"{path}/owners"][rows]
    has_tree = owners["root"] != 0
    node_levels = [owners["root"][has_tree]]
    owner_levels = [np.flatnonzero(has_tree)]
    while len(node_levels[-1]):
        children = read_ragged(arrays, f"{path}/children", node_levels[-1])
        node_levels.append(children.values["node"])
        owner_levels.append(np.repeat(owner_levels[-1], children.counts))
    node_owners = np.concatenate(owner_levels)
    order = np.argsort(node_owners, kind="stable")
    node_owners = node_owners[order]
    node_ids = np.concatenate(node_levels)[order]

    counts = read_ragged(arrays, f"{path}/counts", node_ids)
    edges = read_ragged(arrays, f"{path}/children", node_ids)
    nodes = convert_records(arrays[f"{path}/nodes"][node_ids], _TREE_NODE)
    nodes["counts"] = counts.counts
    nodes["children"] = edges.counts
    # Node ids are indices into the partition's pool, and are assigned again when a record is loaded.
    owners["root"] = 0
    edges.values["node"] = 0

    def count_by_owner(cells_per_node: np.ndarray | int) -> np.ndarray:
        return np.bincount(np.repeat(node_owners, cells_per_node), minlength=len(rows))

    return {
        "/owner": PackedRows(owners[has_tree], has_tree.astype(np.int64)),
        "/nodes": PackedRows(nodes, count_by_owner(1)),
        "/counts": PackedRows(counts.values, count_by_owner(counts.counts)),
        "/edges": PackedRows(edges.values, count_by_owner(edges.counts)),
    }
