"""SIMD vectors for kernels: `load` one from an array, compute with it as with a scalar, and `store` it.

LLVM maps each operation to the instructions that the CPU has. Unlike auto-vectorisation, explicit vectors fix the
order of every sum, so that all machines round identically.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from .jit import inline, primitive
from .numba_overrides import is_bounds_checking_enabled

VECTOR_WIDTH = 16
"""The number of lanes in a float32 vector."""
# LLVM is slow with widths that are not powers of two.
_WIDTH_BY_DTYPE = {types.float32: VECTOR_WIDTH, types.float64: 32, types.uint8: 32}
_INT32 = ir.IntType(32)
_INT32_VECTOR = ir.VectorType(_INT32, VECTOR_WIDTH)

Vector = Any
"""16 float32 values, or 32 float64 or uint8 values. It exists only in compiled code."""


class _VectorType(types.Type):
    """The numba type of a `Vector` with elements of `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.width = _WIDTH_BY_DTYPE[dtype]
        super().__init__(f"Vector({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a `Vector` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.width))


_FLOAT_VECTOR = _VectorType(types.float32)


def _emit_shuffle(builder: Any, first: Any, second: Any, lane_indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(lane_indices)), lane_indices))


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: _VectorType) -> Any:
    """Return `value` if it is a vector already, or else a vector with `value` in every lane."""
    if value_type == vector_type:
        return value
    zeros = ir.Constant(context.get_value_type(vector_type), None)
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    return _emit_shuffle(builder, builder.insert_element(zeros, scalar, _INT32(0)), zeros, [0] * vector_type.width)


def _broadcast_arguments(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Broadcast each of `arguments` to the vector type that `signature` returns."""
    return [
        _emit_broadcast(context, builder, value, value_type, signature.return_type)
        for value, value_type in zip(arguments, signature.args, strict=True)
    ]


def _emit_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any, width: int | None = None) -> Any:
    """Return a pointer to `width` elements at `array[index]`, where `arguments` starts with `array` and `index`."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    if isinstance(index_type, types.BaseTuple):
        typed_indices = zip(cgutils.unpack_tuple(builder, arguments[1]), signature.args[1], strict=True)
    else:
        typed_indices = [(arguments[1], index_type)]
    indices = [context.cast(builder, value, value_type, types.intp) for value, value_type in typed_indices]
    width = width or _WIDTH_BY_DTYPE[array_type.dtype]
    if is_bounds_checking_enabled():
        last_lane_indices = [*indices[:-1], builder.add(indices[-1], indices[-1].type(width - 1))]
        cgutils.get_item_pointer(context, builder, array_type, array, last_lane_indices, boundscheck=True)
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    return builder.bitcast(pointer, ir.VectorType(context.get_value_type(array_type.dtype), width).as_pointer())


@primitive
def load(_: Any, array: Any, index: Any) -> Any:
    """Return the vector that starts at `array[index]` and runs along the last axis of the contiguous `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_vector_pointer(context, builder, signature, arguments), align=1)

    return _VectorType(array.dtype)(array, index), generate_code


@primitive
def store(_: Any, array: Any, index: Any, values: Any) -> Any:
    """Write the vector `values` starting at `array[index]`. A scalar is broadcast to every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = _emit_broadcast(context, builder, arguments[2], values, _VectorType(array.dtype))
        builder.store(vector, _emit_vector_pointer(context, builder, signature, arguments), align=1)

    return types.none(array, index, values), generate_code


@primitive
def load_bytes(_: Any, array: Any, index: Any) -> Any:
    """Return the 16 uint8 values that start at `array[index]`, as a float32 vector."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_vector_pointer(context, builder, signature, arguments, VECTOR_WIDTH)
        return builder.uitofp(builder.load(pointer, align=1), context.get_value_type(_FLOAT_VECTOR))

    return _FLOAT_VECTOR(array, index), generate_code


@primitive
def store_bytes(_: Any, array: Any, index: Any, values: Any) -> Any:
    """Write the float32 vector `values`, from 0 to 255, as uint8 values starting at `array[index]`, rounding down."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        integers = builder.fptosi(arguments[2], _INT32_VECTOR)
        byte_vector = builder.trunc(integers, ir.VectorType(ir.IntType(8), VECTOR_WIDTH))
        builder.store(byte_vector, _emit_vector_pointer(context, builder, signature, arguments, VECTOR_WIDTH), align=1)

    return types.none(array, index, values), generate_code


@primitive
def multiply_add(_: Any, addend: Any, left: Any, right: Any) -> Any:
    """Return `addend + left * right` with a single rounding. `left` and `right` may be scalars."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addend_value, *factors = _broadcast_arguments(context, builder, signature, arguments)
        return _create_llvm_call("fma")(builder, *factors, addend_value)

    return addend(addend, left, right), generate_code


def _define_unary(emit: Callable[[Any, Any], Any], return_type: Any = None) -> Callable[..., Any]:
    """Define an intrinsic whose code is `emit(builder, operand)`. By default, it returns its operand's type."""

    def define_intrinsic(_: Any, operand: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit(builder, *arguments)

        result_type = operand if return_type is None else return_type
        return result_type(operand), generate_code

    return primitive(define_intrinsic)


def _overload_binary(function: Callable[..., Any], emit: Callable[[Any, Any, Any], Any]) -> None:
    """Overload `function` for vectors with the code `emit(builder, left, right)`. A scalar operand is broadcast."""

    def infer_return_type(left: Any, right: Any) -> Any:
        return next((operand for operand in (left, right) if isinstance(operand, _VectorType)), None)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *_broadcast_arguments(context, builder, signature, arguments))

    type_callable(function)(lambda context: infer_return_type)
    for operand_types in (_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType):
        lower_builtin(function, *operand_types)(generate_code)


def _create_llvm_call(name: str) -> Callable[..., Any]:
    """Return an emitter that calls the LLVM intrinsic `name` on float32 vectors."""

    def emit_call(builder: Any, *operands: Any) -> Any:
        function_type = ir.FunctionType(operands[0].type, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{VECTOR_WIDTH}f32")
        return builder.call(function, operands)

    return emit_call


def _emit_pairwise_sum(builder: Any, vector: Any) -> Any:
    for half_width in 8, 4, 2, 1:
        low_half = _emit_shuffle(builder, vector, vector, list(range(half_width)))
        high_half = _emit_shuffle(builder, vector, vector, list(range(half_width, 2 * half_width)))
        vector = builder.fadd(low_half, high_half)
    return builder.extract_element(vector, _INT32(0))


def _emit_zero_mask(builder: Any, vector: Any) -> Any:
    compare = builder.icmp_unsigned if isinstance(vector.type.element, ir.IntType) else builder.fcmp_ordered
    is_zero = compare("==", vector, ir.Constant(vector.type, None))
    return builder.zext(builder.bitcast(is_zero, ir.IntType(vector.type.count)), ir.IntType(64))


def _emit_lane_shift(builder: Any, vector: Any) -> Any:
    width = vector.type.count
    infinities = ir.Constant(vector.type, [float("inf")] * width)
    return _emit_shuffle(builder, vector, infinities, [width, *range(width - 1)])


_overload_binary(operator.add, lambda builder, a, b: builder.fadd(a, b))
_overload_binary(operator.sub, lambda builder, a, b: builder.fsub(a, b))
_overload_binary(operator.mul, lambda builder, a, b: builder.fmul(a, b))
_overload_binary(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_overload_binary(operator.xor, lambda builder, a, b: builder.xor(a, b))
# A comparison gives 1.0 or 0.0 in each lane.
_overload_binary(operator.gt, lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(">", a, b), a.type))
_overload_binary(operator.lt, lambda builder, a, b: builder.uitofp(builder.fcmp_ordered("<", a, b), a.type))
_overload_binary(max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
_overload_binary(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))

sqrt = _define_unary(_create_llvm_call("sqrt"))
"""Return the square root of each lane of a float32 vector."""
reduce_sum = _define_unary(_emit_pairwise_sum, types.float32)
"""Return the sum of the lanes of a float32 vector."""
shift_lanes = _define_unary(_emit_lane_shift)
"""Return a vector with each value moved up by one lane, and infinity in lane 0."""
get_zero_mask = _define_unary(_emit_zero_mask, types.int64)
"""Return a bit mask of the lanes that hold zero."""
count_bits = _define_unary(lambda builder, bits: builder.ctpop(bits))
"""Return the number of set bits in an integer."""
_floor = _define_unary(_create_llvm_call("floor"))
# These convert between a float32 and its bit pattern, read as an integer and held in a float32.
_to_bit_pattern = _define_unary(lambda builder, x: builder.sitofp(builder.bitcast(x, _INT32_VECTOR), x.type))
_from_bit_pattern = _define_unary(lambda builder, x: builder.bitcast(builder.fptosi(x, _INT32_VECTOR), x.type))


@inline
def find_lowest_bit(bits: int) -> int:
    """Return the index of the lowest set bit of `bits`."""
    return count_bits((bits & -bits) - 1)


@inline
def approximate_log2(x: Vector) -> Vector:
    """Return log2(`x`), exact at powers of two and linear between them, which is accurate enough for a feature."""
    return _to_bit_pattern(x) * np.float32(2.0**-23) - 127.0


@inline
def exp2(x: Vector) -> Vector:
    """Return 2 ** `x` to five significant digits, with `x` clamped to [-60, 60]."""
    x = min(max(x, -60.0), 60.0)
    exponent = _floor(x)
    fraction = x - exponent
    mantissa = 1.0 + fraction * (0.69304401 + fraction * (0.24128269 + fraction * (0.05224090 + fraction * 0.01342655)))
    return _from_bit_pattern((exponent + 127.0) * 2.0**23) * mantissa
