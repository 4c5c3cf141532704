"""Intrinsics that slice, copy, zero and prefetch contiguous 1-D arrays in compiled code.

numba's own slices need reference counting, which kernels omit, and are slow to compile. In each definition below, the
parameters are the numba types of the intrinsic's arguments.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .dtypes import CACHE_LINE_BYTES
from .jit import primitive
from .numba_overrides import build_array_view

# The arguments of llvm.prefetch.
_PREFETCH_FOR_READING = 0
_PREFETCH_ALL_CACHE_LEVELS = 3
_PREFETCH_DATA_CACHE = 1


def _build_slice(context: Any, builder: Any, array_type: Any, array_value: Any, start: Any, size: Any) -> Any:
    parent = context.make_array(array_type)(context, builder, array_value)
    if context.enable_boundscheck:
        size_limit = builder.add(builder.sub(parent.nitems, start), size.type(1))
        cgutils.do_boundscheck(context, builder, size, size_limit)
    return build_array_view(context, builder, array_type, parent, start, size)


@primitive
def slice_view(_: Any, array: Any, start: Any, size: Any) -> Any:
    """Return `array[start : start + size]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _build_slice(context, builder, array, *arguments)

    return array(array, types.intp, types.intp), generate_code


def _load_integer_field(context: Any, builder: Any, record_type: Any, record: Any, field_name: str) -> Any:
    field_type = record_type.typeof(field_name)
    offset = record_type.offset(field_name)
    pointer = cgutils.get_record_member(builder, record, offset, context.get_value_type(field_type))
    return context.cast(builder, builder.load(pointer), field_type, types.intp)


@primitive
def row_view(_: Any, ragged_array: Any, row_index: Any) -> Any:
    """Return row `row_index` of `ragged_array`, as a view that is valid until that row next grows."""
    headers_type, values_type, _ = ragged_array

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        headers_value, values_value, _ = cgutils.unpack_tuple(builder, arguments[0])
        headers = context.make_array(headers_type)(context, builder, headers_value)
        header = cgutils.get_item_pointer(
            context, builder, headers_type, headers, [arguments[1]], boundscheck=context.enable_boundscheck
        )
        start = _load_integer_field(context, builder, headers_type.dtype, header, "start")
        size = _load_integer_field(context, builder, headers_type.dtype, header, "size")
        return _build_slice(context, builder, values_type, values_value, start, size)

    return values_type(ragged_array, types.intp), generate_code


def _get_memory_range(context: Any, builder: Any, array_type: Any, array_value: Any) -> tuple[Any, Any]:
    """Return the LLVM values of an array's data pointer and of its size in bytes."""
    array = context.make_array(array_type)(context, builder, array_value)
    item_bytes = context.get_abi_sizeof(context.get_data_type(array_type.dtype))
    return array.data, builder.mul(array.nitems, array.nitems.type(item_bytes))


@primitive
def copy_values(_: Any, target: Any, source: Any) -> Any:
    """Fill `target` from the start of `source`. The arrays may overlap."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target_pointer, byte_count = _get_memory_range(context, builder, target, arguments[0])
        source_pointer, _ = _get_memory_range(context, builder, source, arguments[1])
        cgutils.raw_memmove(builder, target_pointer, source_pointer, byte_count, 1)

    return types.none(target, source), generate_code


@primitive
def fill_zeros(_: Any, target: Any) -> Any:
    """Set every byte of `target` to zero. `target` may be a structured array."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, byte_count = _get_memory_range(context, builder, target, arguments[0])
        cgutils.memset(builder, pointer, byte_count, 0)

    return types.none(target), generate_code


@primitive
def prefetch(_: Any, array: Any) -> Any:
    """Start loading `array` into the CPU cache, without waiting for it. This changes no result."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, byte_count = _get_memory_range(context, builder, array, arguments[0])
        address_type = byte_count.type
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        hints = [int32(_PREFETCH_FOR_READING), int32(_PREFETCH_ALL_CACHE_LEVELS), int32(_PREFETCH_DATA_CACHE)]

        address = builder.ptrtoint(pointer, address_type)
        first_line = builder.and_(address, address_type(-CACHE_LINE_BYTES))
        end_address = builder.add(address, byte_count)
        with cgutils.for_range_slice(builder, first_line, end_address, address_type(CACHE_LINE_BYTES)) as (line, _):
            builder.call(function, [builder.inttoptr(line, cgutils.voidptr_t), *hints])

    return types.none(array), generate_code
