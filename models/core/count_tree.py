"""A tree of exponentially decaying item counts for each model row. A node counts items and has children by item.

It stores a context tree directly, and rules as a tree of depth one.

Decay is lazy. Instead of multiplying all counts, each event increases `count_unit`, the stored value of a new count
of one. A pruning pass rescales the counts and resets the unit.
"""

from collections.abc import Mapping
from typing import Annotated, NamedTuple, Self

import numpy as np

from .batch import InputBatch
from .dtypes import Record, Records, grow_array, stored_record
from .intrinsics import fill_zeros, prefetch, row_view, slice_view
from .jit import inline, kernel
from .prefetching import PREFETCH_GROUP_SIZE, get_prefetch_count
from .ragged_array import PackedRows, RaggedArray, has_capacity, insert_value, remove_value, resize_row, search_sorted
from .stored_names import SCRATCH, Stored

_OWNER_DTYPE = stored_record(
    root=("root", "i4"),
    size_bytes=("bytes", "i4"),
    count_unit=("unit", "f8"),  # for the decay per event
)
_NODE_DTYPE = stored_record(
    total_count=("total", "f4"),
    count_unit=("unit", "f4"),  # for the decay per visit of this node
    weight=("weight", "f4"),  # for the model's use
    next_node=("next", "i4"),  # the link in the free list, or in the stack of a traversal
)
_COUNT_DTYPE = stored_record(key=("key", "u4"), count=("count", "f4"))
_EDGE_DTYPE = stored_record(key=("key", "u4"), node=("node", "i4"))
_POOL_DTYPE = stored_record(
    allocated_count=("used", "i8"),
    first_free_node=("free", "i8"),
    max_nodes_per_input=("per_step", "i8"),
)
_EXPORTED_NODE_DTYPE = stored_record(
    total_count=("total", "f4"),
    count_unit=("unit", "f4"),
    weight=("weight", "f4"),
    item_count=("counts", "u4"),
    child_count=("children", "u4"),
)

_BYTES_PER_COUNT = 8
_BYTES_PER_NODE = 48
_SPARE_NODE_COUNT = 256
_MAX_NODE_COUNT_UNIT = 1e9  # Above this, a node is rescaled so that its float32 counts cannot overflow.
_MIN_RESCALED_COUNT = 1e-9
_MARKED_FOR_DELETION = -1.0  # a value of `total_count`
_NO_REMAPPING = np.zeros(0, np.uint32)
_BUCKET_SHIFT = 20  # A count's histogram bucket is its float32 bits shifted by this: eight buckets per doubling.


class CountTree(NamedTuple):
    """The trees of all model rows, which share one pool of nodes."""

    owners: Annotated[Records, Stored("owners")]  # [model row]
    nodes: Annotated[Records, Stored("nodes")]  # Node 0 means "no node", and stays empty.
    counts: Annotated[RaggedArray, Stored("counts")]  # [node]: sorted by item id
    children: Annotated[RaggedArray, Stored("children")]  # [node]: sorted by item id
    pool: Annotated[Records, Stored("pool")]
    scratch_bytes_by_bucket: Annotated[np.ndarray, SCRATCH]
    scratch_prefetch_nodes: Annotated[np.ndarray, SCRATCH]

    @classmethod
    def create(cls, max_nodes_per_input: int) -> Self:
        """Create an empty container, in which one input adds or extends at most `max_nodes_per_input` nodes."""
        return cls(
            owners=np.zeros(1, _OWNER_DTYPE),
            nodes=np.zeros(1, _NODE_DTYPE),
            counts=RaggedArray.create(_COUNT_DTYPE, max_nodes_per_input),
            children=RaggedArray.create(_EDGE_DTYPE, max_nodes_per_input),
            pool=np.array([(1, 0, max_nodes_per_input)], _POOL_DTYPE),
            scratch_bytes_by_bucket=np.zeros(2**31 >> _BUCKET_SHIFT, np.int32),
            scratch_prefetch_nodes=np.zeros(PREFETCH_GROUP_SIZE, np.int32),
        )

    def get_used_bytes(self) -> int:
        """Return the size of the trees in bytes. Each node but a root has one incoming edge, so edges count nodes."""
        bytes_per_node = self.nodes.itemsize + 2 * self.counts.headers.itemsize
        edge_and_node_bytes = self.children.get_used_bytes() * (1 + bytes_per_node // _EDGE_DTYPE.itemsize)
        return self.counts.get_used_bytes() + edge_and_node_bytes

    def export_rows(self, model_rows: np.ndarray) -> dict[str, PackedRows]:
        """Return a copy of the trees of `model_rows` as columns.

        Nodes are in breadth-first order, so a tree's nth edge leads to its nth node after the root.
        """
        owners = self.owners.take(model_rows)
        node_counts = np.zeros(len(model_rows), np.int64)
        node_ids = np.empty(owners["size_bytes"].sum() // _BYTES_PER_NODE, np.int64)
        node_ids = node_ids[: _list_nodes_breadth_first(self, model_rows, node_ids, node_counts)]
        counts = self.counts.export_rows(node_ids)[""]
        edges = self.children.export_rows(node_ids)[""]

        nodes = self.nodes.take(node_ids)
        exported_nodes = np.empty(len(node_ids), _EXPORTED_NODE_DTYPE)
        for field_name in "total_count", "count_unit", "weight":
            exported_nodes[field_name] = nodes[field_name]
        exported_nodes["item_count"] = counts.counts
        exported_nodes["child_count"] = edges.counts

        # Node ids are meaningless outside this pool.
        owners["root"] = 0
        edges.values["node"] = 0
        count_end_offsets = np.concatenate([[0], counts.counts.cumsum()])[node_counts.cumsum()]
        return {
            "/owner": PackedRows(owners[node_counts > 0], np.minimum(node_counts, 1)),
            "/nodes": PackedRows(exported_nodes, node_counts),
            "/counts": PackedRows(counts.values, np.diff(count_end_offsets, prepend=0)),
            "/edges": PackedRows(edges.values, np.maximum(node_counts - 1, 0)),
        }

    def import_rows(self, model_rows: np.ndarray, columns: Mapping[str, PackedRows], should_sort: bool = False) -> Self:
        """Fill the empty `model_rows` from `columns`, a result of `export_rows`, and return the container.

        Set `should_sort` if the item ids have changed since the export.
        """
        nodes, node_counts = columns["/nodes"]
        if not len(nodes):
            return self
        tree = self.reserve_capacity(len(nodes))
        node_ids = np.empty(len(nodes), np.int64)
        edges = columns["/edges"].values
        _import_nodes(tree, model_rows, node_counts.astype(np.int64), columns["/owner"].values, nodes, edges, node_ids)
        count_rows = PackedRows(columns["/counts"].values, nodes["item_count"])
        edge_rows = PackedRows(edges, nodes["child_count"])
        return tree._replace(
            counts=tree.counts.import_rows(node_ids, {"": count_rows}, should_sort),
            children=tree.children.import_rows(node_ids, {"": edge_rows}, should_sort),
        )

    def reserve_rows(self, row_count: int) -> Self:
        """Return this container with at least `row_count` model rows."""
        return self._replace(owners=grow_array(self.owners, row_count))

    def reserve_capacity(self, extra_node_count: int = 0) -> Self:
        """Return this container with capacity for `extra_node_count` nodes and one more input."""
        allocated_count, _, max_nodes_per_input = self.pool[0].tolist()
        nodes = grow_array(self.nodes, allocated_count + extra_node_count + max_nodes_per_input + _SPARE_NODE_COUNT)
        return self._replace(
            nodes=nodes,
            counts=self.counts.reserve_rows(len(nodes)).reserve_capacity(),
            children=self.children.reserve_rows(len(nodes)).reserve_capacity(),
        )

    def clear_rows(self, model_rows: np.ndarray) -> None:
        """Delete the trees of `model_rows`."""
        _prune_trees(self, model_rows, np.zeros(len(model_rows), np.int64), _NO_REMAPPING, np.inf)
        self.owners[model_rows] = 0

    def remap_item_ids(self, model_rows: np.ndarray, starts: np.ndarray, new_ids: np.ndarray) -> None:
        """Change item id `i` in `model_rows[n]` to `new_ids[starts[n] + i]`, and drop the items whose new id is 0."""
        _prune_trees(self, model_rows, starts, new_ids, 0.0)


@inline
def tree_has_capacity(tree: CountTree) -> bool:
    """Return whether `tree` has capacity for one more input."""
    pool = tree.pool[0]
    has_free_nodes = pool.allocated_count + pool.max_nodes_per_input < len(tree.nodes)
    return has_free_nodes and has_capacity(tree.counts) and has_capacity(tree.children)


@inline
def _allocate_node(tree: CountTree, model_row: int) -> int:
    pool = tree.pool[0]
    node_id = pool.first_free_node
    if node_id:
        pool.first_free_node = tree.nodes[node_id].next_node
    else:
        node_id = pool.allocated_count
        pool.allocated_count += 1
    tree.nodes[node_id].count_unit = 1.0
    tree.owners[model_row].size_bytes += _BYTES_PER_NODE
    return node_id


@inline
def _free_node(tree: CountTree, node_id: int) -> None:
    node = tree.nodes[node_id]
    node.total_count = 0.0
    node.count_unit = 0.0
    node.weight = 0.0
    node.next_node = tree.pool[0].first_free_node
    tree.pool[0].first_free_node = node_id


@kernel
def _list_nodes_breadth_first(
    tree: CountTree, model_rows: np.ndarray, node_ids: np.ndarray, node_counts: np.ndarray
) -> int:
    """Write the nodes of each tree to `node_ids` and their number to `node_counts`, and return the total number."""
    total_count = 0
    for index in range(len(model_rows)):
        tree_start = total_count
        root = get_root(tree, model_rows[index])
        if root:
            node_ids[total_count] = root
            total_count += 1
        queue_position = tree_start
        while queue_position < total_count:
            for edge in row_view(tree.children, node_ids[queue_position]):
                node_ids[total_count] = edge.node
                total_count += 1
            queue_position += 1
        node_counts[index] = total_count - tree_start
    return total_count


@kernel
def _import_nodes(
    tree: CountTree,
    model_rows: np.ndarray,
    node_counts: np.ndarray,
    exported_owners: Records,
    exported_nodes: Records,
    edges: Records,
    node_ids: np.ndarray,
) -> None:
    """Allocate a node for each of `exported_nodes`, and write its id to `node_ids` and to its entry in `edges`."""
    imported_count = 0
    root_count = 0
    for index in range(len(model_rows)):
        model_row = model_rows[index]
        for position in range(node_counts[index]):
            node_id = _allocate_node(tree, model_row)
            node_ids[imported_count] = node_id
            node = tree.nodes[node_id]
            exported_node = exported_nodes[imported_count]
            node.total_count = exported_node.total_count
            node.count_unit = exported_node.count_unit
            node.weight = exported_node.weight
            if position == 0:
                root_count += 1
            else:
                edges[imported_count - root_count].node = node_id
            imported_count += 1
        if node_counts[index]:
            tree.owners[model_row] = exported_owners[root_count - 1]
            tree.owners[model_row].root = node_ids[imported_count - node_counts[index]]


@inline
def get_root(tree: CountTree, model_row: int) -> int:
    """Return the root node of `model_row`, or 0 if it has no tree."""
    return tree.owners[model_row].root


@inline
def ensure_root(tree: CountTree, model_row: int) -> int:
    """Return the root node of `model_row`, creating it if necessary."""
    owner = tree.owners[model_row]
    if not owner.root:
        owner.root = _allocate_node(tree, model_row)
        owner.count_unit = 1.0
    return owner.root


@inline
def find_child(tree: CountTree, node_id: int, item_id: int) -> int:
    """Return the child of `node_id` for `item_id`, or 0 if there is none."""
    edges = row_view(tree.children, node_id)
    position = search_sorted(edges, item_id)
    return edges[position].node if position < len(edges) and edges[position].key == item_id else 0


@inline
def ensure_child(tree: CountTree, model_row: int, node_id: int, item_id: int) -> int:
    """Return the child of `node_id` for `item_id`, creating it in the tree of `model_row` if necessary."""
    edges = row_view(tree.children, node_id)
    position = search_sorted(edges, item_id)
    if position == len(edges) or edges[position].key != item_id:
        edge = insert_value(tree.children, node_id, position)
        edge.key = item_id
        edge.node = _allocate_node(tree, model_row)
    return row_view(tree.children, node_id)[position].node


@inline
def prefetch_paths(tree: CountTree, batch: InputBatch, input_index: int, path_count: int, max_depth: int) -> None:
    """Prefetch `path_count` paths, down to `max_depth`, for each input of the group that starts at `input_index`.

    Path `n` follows the items of the input's `history[n:]`.
    """
    node_ids = slice_view(tree.scratch_prefetch_nodes, 0, get_prefetch_count(batch, input_index, tree.nodes))
    if not len(node_ids):
        return
    for path_index in range(path_count):
        for offset in range(len(node_ids)):
            node_ids[offset] = get_root(tree, batch.inputs[input_index + offset].model_row)
        for depth in range(max_depth + 1):
            for node_id in node_ids:
                prefetch(slice_view(tree.nodes, node_id, 1))
                prefetch(slice_view(tree.counts.headers, node_id, 1))
                prefetch(slice_view(tree.children.headers, node_id, 1))
            for node_id in node_ids:
                prefetch(row_view(tree.counts, node_id))
                prefetch(row_view(tree.children, node_id))
            if depth < max_depth:
                for offset in range(len(node_ids)):
                    item_id = batch.history[input_index + offset, path_index + depth]
                    node_ids[offset] = find_child(tree, node_ids[offset], item_id)


@inline
def get_decay_scale(tree: CountTree, model_row: int, node_id: int) -> float:
    """Return the factor that converts the stored counts of `node_id` to decayed counts, or 0 for node 0."""
    return 1.0 / (tree.owners[model_row].count_unit * tree.nodes[node_id].count_unit) if node_id else 0.0


@inline
def get_stored_count(tree: CountTree, node_id: int, item_id: int) -> float:
    """Return the count of `item_id` at `node_id`, before multiplication by `get_decay_scale`."""
    entries = row_view(tree.counts, node_id)
    position = search_sorted(entries, item_id)
    return entries[position].count if position < len(entries) and entries[position].key == item_id else 0.0


@inline
def add_count(tree: CountTree, model_row: int, node_id: int, item_id: int, weight: float, options: Record) -> None:
    """Add `weight` to the count of `item_id` at `node_id`.

    The node's existing counts decay by `options.visit_decay`, or proportionally less if `weight` is below 1. If the
    node already has `options.width` items, a new one replaces the item with the lowest count.
    """
    node = tree.nodes[node_id]
    entries = row_view(tree.counts, node_id)
    if node.count_unit > _MAX_NODE_COUNT_UNIT:
        for entry in entries:
            entry.count = max(entry.count / node.count_unit, _MIN_RESCALED_COUNT)
        node.total_count /= node.count_unit
        node.count_unit = 1.0
    node.count_unit *= 1.0 + (1.0 / options.visit_decay - 1.0) * min(weight, 1.0)
    increment = weight * node.count_unit * tree.owners[model_row].count_unit
    node.total_count += increment

    position = search_sorted(entries, item_id)
    if position == len(entries) or entries[position].key != item_id:
        if len(entries) >= options.width:
            evicted_position = _find_lowest_count(entries)
            remove_value(tree.counts, node_id, evicted_position)
            if evicted_position < position:
                position -= 1
        else:
            tree.owners[model_row].size_bytes += _BYTES_PER_COUNT
        insert_value(tree.counts, node_id, position).key = item_id
    row_view(tree.counts, node_id)[position].count += increment


@inline
def _find_lowest_count(entries: Records) -> int:
    """Return the position of the lowest count in `entries`, and the last such position in a tie."""
    lowest_position = 0
    lowest_count = np.float32(np.inf)
    for position in range(len(entries)):
        if entries[position].count <= lowest_count:
            lowest_position = position
            lowest_count = entries[position].count
    return lowest_position


@inline
def decay_and_prune(tree: CountTree, model_row: int, options: Record) -> None:
    """Decay the tree of `model_row` by one event. Prune it once per `options.half_life`, and above `options.max_kb`."""
    owner = tree.owners[model_row]
    owner.count_unit *= 1.0 + np.log(2.0) / options.half_life
    budget_bytes = options.max_kb * 1000
    is_over_budget = owner.size_bytes > budget_bytes
    if owner.count_unit >= 2.0 or is_over_budget:
        min_count = _find_pruning_threshold(tree, model_row, budget_bytes * 3 // 4) if is_over_budget else 0.0
        _prune_tree(tree, model_row, 0, _NO_REMAPPING, max(min_count, options.prune_below))


@inline
def _get_bucket(count: float) -> int:
    return int(np.float32(count).view(np.int32)) >> _BUCKET_SHIFT


@inline
def _find_pruning_threshold(tree: CountTree, model_row: int, max_bytes: int) -> float:
    """Return the lowest count to retain so that the tree of `model_row` takes at most `max_bytes`."""
    bytes_by_bucket = tree.scratch_bytes_by_bucket
    fill_zeros(bytes_by_bucket)
    stack_top = get_root(tree, model_row)
    tree.nodes[stack_top].next_node = 0
    while stack_top:
        node_id = stack_top
        node = tree.nodes[node_id]
        stack_top = node.next_node
        scale = get_decay_scale(tree, model_row, node_id)
        bytes_by_bucket[_get_bucket(node.total_count * scale)] += _BYTES_PER_NODE
        for entry in row_view(tree.counts, node_id):
            bytes_by_bucket[_get_bucket(entry.count * scale)] += _BYTES_PER_COUNT
        for edge in row_view(tree.children, node_id):
            tree.nodes[edge.node].next_node = stack_top
            stack_top = edge.node

    bucket = len(bytes_by_bucket) - 1
    retained_bytes = _BYTES_PER_NODE  # The root is never pruned.
    while bucket and retained_bytes + bytes_by_bucket[bucket - 1] <= max_bytes:
        bucket -= 1
        retained_bytes += bytes_by_bucket[bucket]
    return float(np.int32(bucket << _BUCKET_SHIFT).view(np.float32))


@kernel
def _prune_trees(
    tree: CountTree, model_rows: np.ndarray, starts: np.ndarray, new_ids: np.ndarray, min_count: float
) -> None:
    for index in range(len(model_rows)):
        if get_root(tree, model_rows[index]):
            _prune_tree(tree, model_rows[index], starts[index], new_ids, min_count)


@inline
def _prune_tree(tree: CountTree, model_row: int, start: int, new_ids: np.ndarray, min_count: float) -> None:
    """Delete the counts and nodes that have decayed below `min_count`, and rescale the others to a unit of 1.

    Unless `new_ids` is empty, item id `i` becomes `new_ids[start + i]`. An infinite `min_count` deletes the root too.
    """
    owner = tree.owners[model_row]
    owner.size_bytes = 0
    stack_top = owner.root
    tree.nodes[stack_top].next_node = 0
    if min_count == np.inf:
        tree.nodes[stack_top].total_count = _MARKED_FOR_DELETION
    while stack_top:
        node_id = stack_top
        node = tree.nodes[node_id]
        stack_top = node.next_node
        is_deleted = node.total_count == _MARKED_FOR_DELETION
        scale = get_decay_scale(tree, model_row, node_id)

        entries = row_view(tree.counts, node_id)
        item_count = 0
        for entry in entries:
            item_id = new_ids[start + entry.key] if len(new_ids) else entry.key
            if item_id and not is_deleted and entry.count * scale >= min_count:
                entries[item_count].key = item_id
                entries[item_count].count = entry.count * scale
                item_count += 1
        resize_row(tree.counts, node_id, item_count)

        edges = row_view(tree.children, node_id)
        child_count = 0
        for edge in edges:
            item_id = new_ids[start + edge.key] if len(new_ids) else edge.key
            child = tree.nodes[edge.node]
            child.next_node = stack_top
            stack_top = edge.node
            if is_deleted or not item_id or child.total_count * get_decay_scale(tree, model_row, edge.node) < min_count:
                child.total_count = _MARKED_FOR_DELETION
            else:
                edges[child_count].key = item_id
                edges[child_count].node = edge.node
                child_count += 1
        resize_row(tree.children, node_id, child_count)

        if is_deleted:
            _free_node(tree, node_id)
        else:
            node.total_count = node.total_count * scale
            node.count_unit = 1.0
            owner.size_bytes += _BYTES_PER_NODE + item_count * _BYTES_PER_COUNT
    owner.count_unit = 1.0
