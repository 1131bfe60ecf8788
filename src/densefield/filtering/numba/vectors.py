"""Explicit SIMD vectors for Numba kernels.

LLVM does not vectorise a loop over a handful of channels well, but it maps a vector type of any width
onto whatever registers the processor has. Vectors support `+`, `-`, `*` and `/`, with each other and with
numbers. A width is passed as a tuple of that length (see `lanes`), since Numba compiles for each length.
Offsets count elements of a C-contiguous array, whatever its shape.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Lanes = tuple[int, ...]

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def lanes(width: int) -> Lanes:
    return (0,) * width


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(name=f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


class _Emitter:
    """Writes the LLVM instructions of one call."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.values = context, builder, values
        self.types, self.result = signature.args, signature.return_type

    def vector(self, argument: int, wanted: Vector) -> Any:
        """An argument as a vector; a number fills every lane."""
        value, given = self.values[argument], self.types[argument]
        if isinstance(given, Vector):
            return value
        number = self.context.cast(self.builder, value, given, wanted.dtype)
        single = self.builder.insert_element(ir.Constant(ir.VectorType(number.type, 1), None), number, _I32(0))
        return self.shuffle(single, [0] * wanted.width)

    def shuffle(self, vector: Any, order: list[int]) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_I32, len(order)), order))

    def integer(self, argument: int) -> Any:
        return self.context.cast(self.builder, self.values[argument], self.types[argument], types.int64)

    def array(self) -> Any:
        return self.context.make_array(self.types[0])(self.context, self.builder, self.values[0])

    def address(self, vector_type: Any) -> Any:
        """The place that the first two arguments, an array and an offset, name."""
        element = self.builder.gep(self.array().data, [self.integer(1)])
        return self.builder.bitcast(element, vector_type.as_pointer())

    def copy(self, target: Any, source: Any, count: Any) -> None:
        cgutils.raw_memcpy(self.builder, target, source, count, _I64(self.types[0].dtype.bitwidth // 8))


def _typed(result: Any, arguments: tuple[Any, ...], emit: Callable[[_Emitter], Any]) -> tuple[Any, Any]:
    return result(*arguments), lambda *call: emit(_Emitter(*call))


def _vector_among(*arguments: Any) -> Any:
    return next((argument for argument in arguments if isinstance(argument, Vector)), None)


def _define_arithmetic(function: Any, on_floats: str, on_integers: str) -> None:
    type_callable(function)(lambda _: lambda left, right: _vector_among(left, right))

    def lower(*call: Any) -> Any:
        code = _Emitter(*call)
        operands = code.vector(0, code.result), code.vector(1, code.result)
        if isinstance(code.result.dtype, types.Float):
            return getattr(code.builder, on_floats)(*operands, flags=["contract"])
        return getattr(code.builder, on_integers)(*operands)

    for operand_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operand_types)(lower)


_define_arithmetic(operator.add, "fadd", "add")
_define_arithmetic(operator.sub, "fsub", "sub")
_define_arithmetic(operator.mul, "fmul", "mul")
_define_arithmetic(operator.truediv, "fdiv", "sdiv")


@intrinsic
def zeros(_: Any, array: Any, width: Any) -> Any:
    """A vector of zeros of the array's dtype."""
    return _typed(
        Vector(array.dtype, len(width)),
        (array, width),
        lambda code: ir.Constant(code.context.get_value_type(code.result), None),
    )


@intrinsic
def load(_: Any, array: Any, offset: Any, width: Any) -> Any:
    def emit(code: _Emitter) -> Any:
        vector_type = code.context.get_value_type(code.result)
        return code.builder.load(code.address(vector_type), align=1, typ=vector_type)

    return _typed(Vector(array.dtype, len(width)), (array, offset, width), emit)


@intrinsic
def load_clipped(_: Any, array: Any, offset: Any, width: Any) -> Any:
    """Like `load`, but lanes past the end of the array are zero."""

    def emit(code: _Emitter) -> Any:
        builder, vector_type = code.builder, code.context.get_value_type(code.result)
        address, spare = code.address(vector_type), cgutils.alloca_once(builder, vector_type)
        left = builder.sub(code.array().nitems, code.integer(1))
        short = builder.icmp_signed("<", left, _I64(len(width)))
        with builder.if_then(short, likely=False):
            builder.store(ir.Constant(vector_type, None), spare)
            code.copy(spare, address, left)
        return builder.load(builder.select(short, spare, address), align=1, typ=vector_type)

    return _typed(Vector(array.dtype, len(width)), (array, offset, width), emit)


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(code: _Emitter) -> None:
        code.builder.store(code.values[2], code.address(code.values[2].type), align=1)

    return _typed(types.void, (array, offset, vector), emit) if vector.dtype == array.dtype else None


@intrinsic
def store_first(_: Any, array: Any, offset: Any, vector: Any, count: Any) -> Any:
    """Store no more than `count` lanes."""

    def emit(code: _Emitter) -> None:
        builder, value = code.builder, code.values[2]
        address, spare = code.address(value.type), cgutils.alloca_once(builder, value.type)
        short = builder.icmp_signed("<", code.integer(3), _I64(vector.width))
        builder.store(value, builder.select(short, spare, address), align=1)
        with builder.if_then(short, likely=False):
            code.copy(address, spare, code.integer(3))

    return _typed(types.void, (array, offset, vector, count), emit) if vector.dtype == array.dtype else None


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to bring an element into the cache."""

    def emit(code: _Emitter) -> None:
        address = code.address(ir.IntType(8))
        signature = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(code.builder.module, signature, "llvm.prefetch.p0")
        code.builder.call(function, [address, _I32(0), _I32(3), _I32(1)])  # to read, keep, as data

    return _typed(types.void, (array, offset), emit)


@intrinsic
def convert(_: Any, vector: Any, array: Any) -> Any:
    """Floats as the dtype of `array`. Conversion to integers truncates."""

    def emit(code: _Emitter) -> Any:
        if isinstance(array.dtype, types.Integer):
            cast = code.builder.fptosi
        else:
            cast = code.builder.fpext if array.dtype.bitwidth > vector.dtype.bitwidth else code.builder.fptrunc
        return cast(code.values[0], code.context.get_value_type(code.result))

    return _typed(Vector(array.dtype, vector.width), (vector, array), emit)


@intrinsic
def where_less(_: Any, left: Any, right: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if left < right else otherwise`, lane by lane, on floats."""

    def emit(code: _Emitter) -> Any:
        operands = [code.vector(argument, code.result) for argument in range(4)]
        return code.builder.select(code.builder.fcmp_ordered("<", *operands[:2]), *operands[2:])

    return _typed(_vector_among(left, right), (left, right, chosen, otherwise), emit)


@intrinsic
def floor(_: Any, vector: Any) -> Any:
    def emit(code: _Emitter) -> Any:
        value, name = code.values[0], f"llvm.floor.v{vector.width}f{vector.dtype.bitwidth}"
        function = cgutils.get_or_insert_function(code.builder.module, ir.FunctionType(value.type, [value.type]), name)
        return code.builder.call(function, [value])

    return _typed(vector, (vector,), emit)


@intrinsic
def power_of_two(_: Any, exponent: Any) -> Any:
    """2 to the power of whole float32 numbers from −126 to 127, written straight into the exponent bits."""

    def emit(code: _Emitter) -> Any:
        builder, integers = code.builder, ir.VectorType(_I32, exponent.width)
        biased = builder.add(builder.fptosi(code.values[0], integers), integers([127] * exponent.width))
        return builder.bitcast(builder.shl(biased, integers([23] * exponent.width)), code.values[0].type)

    return _typed(exponent, (exponent,), emit) if exponent.dtype == types.float32 else None


@intrinsic
def all_equal(_: Any, left: Any, right: Any) -> Any:
    def emit(code: _Emitter) -> Any:
        differing = code.builder.bitcast(code.builder.icmp_signed("!=", *code.values), ir.IntType(left.width))
        return code.builder.icmp_unsigned("==", differing, differing.type(0))

    return _typed(types.boolean, (left, right), emit)


@intrinsic
def hash_bits(_: Any, key: Any) -> Any:
    """A 32-bit multiplicative hash of int64 lanes. Its high bits are the well-mixed ones."""

    def emit(code: _Emitter) -> Any:
        builder, mixed, golden = code.builder, _I64(0), _I64(0x9E3779B97F4A7C15 - 2**64)
        for lane in range(key.width):
            word = builder.extract_element(code.values[0], _I32(lane))
            mixed = builder.mul(builder.add(mixed, word), golden)
            # Multiplying alone is linear, like the keys, and on some images piles them into runs of slots.
            mixed = builder.xor(mixed, builder.lshr(mixed, _I64(32)))
        return builder.lshr(builder.mul(mixed, golden), _I64(32))

    return _typed(types.int64, (key,), emit)


@intrinsic
def transpose(_: Any, array: Any, offset: Any, rows: Any, columns: Any) -> Any:
    """The `rows` × `columns` matrix at `offset`, transposed, as one long vector. One side is a power of 2."""

    def emit(code: _Emitter) -> Any:
        vector_type = code.context.get_value_type(code.result)
        matrix = code.builder.load(code.address(vector_type), align=1, typ=vector_type)
        # Riffling 2ᵏ rows k times transposes them, as does unriffling 2ᵏ columns. Each round is one
        # instruction a register, whereas LLVM turns the whole permutation into many times more.
        side = min(side for side in (len(rows), len(columns)) if side.bit_count() == 1)
        height = 2 if side == len(rows) else vector_type.count // 2
        order = np.arange(vector_type.count).reshape(height, -1).T.ravel().tolist()
        for _ in range(side.bit_length() - 1):
            matrix = code.shuffle(matrix, order)
        return matrix

    return _typed(Vector(array.dtype, len(rows) * len(columns)), (array, offset, rows, columns), emit)
