"""Explicit SIMD vectors for Numba kernels.

LLVM does not vectorise a loop over a handful of channels well, but it maps a vector type onto whatever
registers the processor has. Vectors support `+`, `-`, `*`, `/`, `&`, `<<` and `>>`, with each other and with numbers.
A width is passed as a tuple of that length (see `lanes`), since Numba compiles for each length. It must be a
power of two, or LLVM breaks the vector into single numbers wherever it crosses a branch.
"""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Lanes = tuple[int, ...]

I32 = ir.IntType(32)
I64 = ir.IntType(64)


def lanes(width: int) -> Lanes:
    return (0,) * width


ONE_LANE = lanes(1)


@cache
def has_wide_registers() -> bool:
    """Whether kernels are compiled for registers of 512 bits."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return "+avx512f" in features


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(name=f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


class Emitter:
    """Writes the LLVM instructions of one call."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context = context
        self.builder = builder
        self.values = values
        self.types = signature.args
        self.result = signature.return_type
        self.result_type = context.get_value_type(self.result)
        # This code is unrolled by hand. Left to itself, LLVM unrolls every short loop again, which is slower
        # to run and far slower to compile.
        builder.function.attributes.add("optsize")

    def vector(self, argument: int, vector_type: Vector) -> Any:
        """An argument as a vector; a number fills every lane."""
        value = self.values[argument]
        value_type = self.types[argument]
        if isinstance(value_type, Vector):
            return value
        number = self.context.cast(self.builder, value, value_type, vector_type.dtype)
        return self.broadcast(number, vector_type.width)

    def broadcast(self, number: Any, width: int) -> Any:
        single = self.builder.insert_element(ir.Constant(ir.VectorType(number.type, 1), None), number, I32(0))
        return self.shuffle(single, [0] * width)

    def shuffle(self, vector: Any, order: list[int]) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(I32, len(order)), order))

    def integer(self, argument: int) -> Any:
        return self.context.cast(self.builder, self.values[argument], self.types[argument], types.int64)

    def start(self) -> Any:
        """The first element of the first argument, which is memory."""
        if isinstance(self.types[0], types.Array):
            return self.context.make_array(self.types[0])(self.context, self.builder, self.values[0]).data
        return self.values[0]

    def address(self, pointee: Any = None) -> Any:
        """The place that the first two arguments, memory and an offset, name."""
        element = self.builder.gep(self.start(), [self.integer(1)])
        if pointee is None:
            return element
        return self.builder.bitcast(element, pointee.as_pointer())

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def first_lanes(self, count: Any, width: int) -> Any:
        """A mask of the lanes below `count`."""
        order = ir.Constant(ir.VectorType(I32, width), list(range(width)))
        return self.builder.icmp_signed("<", order, self.broadcast(self.builder.trunc(count, I32), width))


def typed(result: Any, arguments: tuple[Any, ...], emit: Callable[[Emitter], Any]) -> tuple[Any, Any]:
    """The signature and the code generator that a Numba intrinsic must return."""
    return result(*arguments), lambda *call: emit(Emitter(*call))


def _is_float(vector: Vector) -> bool:
    return isinstance(vector.dtype, types.Float)


def suffix(vector: Vector) -> str:
    """The vector's type as the names of LLVM's intrinsics spell it, such as "v16f32"."""
    kind = "f" if _is_float(vector) else "i"
    return f"v{vector.width}{kind}{vector.dtype.bitwidth}"


def _vector_among(*arguments: Any) -> Any:
    for argument in arguments:
        if isinstance(argument, Vector):
            return argument
    return None


def _define_arithmetic(function: Any, on_floats: str, on_integers: str) -> None:
    """Teach Numba an operator on vectors, given the names of its LLVM instructions."""

    @type_callable(function)
    def infer_type(_: Any) -> Any:
        return lambda left, right: _vector_among(left, right)

    def lower(*call: Any) -> Any:
        code = Emitter(*call)
        builder = code.builder
        left = code.vector(0, code.result)
        right = code.vector(1, code.result)
        if _is_float(code.result):
            operate = partial(getattr(builder, on_floats), flags=["contract"])
        else:
            operate = getattr(builder, on_integers)
        return operate(left, right)

    for operand_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operand_types)(lower)


_define_arithmetic(operator.add, "fadd", "add")
_define_arithmetic(operator.sub, "fsub", "sub")
_define_arithmetic(operator.mul, "fmul", "mul")
_define_arithmetic(operator.truediv, "fdiv", "sdiv")
_define_arithmetic(operator.and_, "", "and_")
_define_arithmetic(operator.lshift, "", "shl")
_define_arithmetic(operator.rshift, "", "ashr")


@intrinsic
def zeros(_: Any, memory: Any, width: Any) -> Any:
    """A vector of zeros of the memory's dtype."""
    return typed(Vector(memory.dtype, len(width)), (memory, width), lambda code: code.result_type(None))


@intrinsic
def lane_numbers(_: Any, memory: Any, width: Any) -> Any:
    """0, 1, 2 and so on, in the memory's dtype."""
    numbers = list(range(len(width)))
    return typed(Vector(memory.dtype, len(width)), (memory, width), lambda code: code.result_type(numbers))


@intrinsic
def convert(_: Any, vector: Any, memory: Any) -> Any:
    """A vector in the dtype of `memory`. Floats become integers by truncation."""

    def emit(code: Emitter) -> Any:
        builder = code.builder
        widens = memory.dtype.bitwidth > vector.dtype.bitwidth
        if _is_float(vector) and _is_float(code.result):
            cast = builder.fpext if widens else builder.fptrunc
        elif _is_float(vector):
            cast = builder.fptosi
        elif _is_float(code.result):
            cast = builder.sitofp
        else:
            cast = builder.sext if widens else builder.trunc
        return cast(code.values[0], code.result_type)

    return typed(Vector(memory.dtype, vector.width), (vector, memory), emit)


@intrinsic
def low_bits(_: Any, vector: Any) -> Any:
    """Whole float64 numbers below 2⁵¹ as int32, wrapping round. Few processors convert them to int64 in a vector."""

    def emit(code: Emitter) -> Any:
        value = code.values[0]
        in_mantissa = code.builder.fadd(value, value.type([1.5 * 2**52] * vector.width))
        return code.builder.trunc(code.builder.bitcast(in_mantissa, ir.VectorType(I64, vector.width)), code.result_type)

    return typed(Vector(types.int32, vector.width), (vector,), emit)


@intrinsic
def where_less(_: Any, left: Any, right: Any, if_less: Any, otherwise: Any) -> Any:
    """`if_less if left < right else otherwise`, lane by lane."""
    compared = _vector_among(left, right)

    def emit(code: Emitter) -> Any:
        compare = code.builder.fcmp_ordered if _is_float(compared) else code.builder.icmp_signed
        less = compare("<", code.vector(0, compared), code.vector(1, compared))
        return code.builder.select(less, code.vector(2, code.result), code.vector(3, code.result))

    return typed(_vector_among(if_less, otherwise, compared), (left, right, if_less, otherwise), emit)


@intrinsic
def floor(_: Any, vector: Any) -> Any:
    name = f"llvm.floor.{suffix(vector)}"
    return typed(vector, (vector,), lambda code: code.call(name, code.result_type, *code.values))


@intrinsic
def nearest(_: Any, vector: Any) -> Any:
    """The nearest whole numbers, and of two the even one."""
    name = f"llvm.rint.{suffix(vector)}"
    return typed(vector, (vector,), lambda code: code.call(name, code.result_type, *code.values))


@intrinsic
def rounded_product(_: Any, vector: Any, factor: Any) -> Any:
    """A product of floats that, unlike `*`, is never fused with a later sum."""
    return typed(vector, (vector, factor), lambda code: code.builder.fmul(code.values[0], code.vector(1, vector)))


@intrinsic
def folded(_: Any, vector: Any, width: Any) -> Any:
    """A vector's halves added together, again and again, until it has this width."""

    def emit(code: Emitter) -> Any:
        value = code.values[0]
        while value.type.count // 2 >= len(width):
            half = value.type.count // 2
            lower = code.shuffle(value, list(range(half)))
            upper = code.shuffle(value, list(range(half, 2 * half)))
            value = code.builder.fadd(lower, upper)
        return value

    return typed(Vector(vector.dtype, len(width)), (vector, width), emit)


@intrinsic
def power_of_two(_: Any, exponent: Any) -> Any:
    """2 to the power of whole float32 numbers from −126 to 127, written straight into the exponent bits."""
    if exponent.dtype != types.float32:
        return None  # which Numba reports as a typing error

    def emit(code: Emitter) -> Any:
        builder = code.builder
        integers = ir.VectorType(I32, exponent.width)
        biased = builder.add(builder.fptosi(code.values[0], integers), integers([127] * exponent.width))
        return builder.bitcast(builder.shl(biased, integers([23] * exponent.width)), code.result_type)

    return typed(exponent, (exponent,), emit)


@intrinsic
def differing_lanes(_: Any, left: Any, right: Any) -> Any:
    """An int64 with a bit set for each of up to 64 integer lanes that differ, the first lane lowest."""

    def emit(code: Emitter) -> Any:
        differing = code.builder.icmp_signed("!=", code.values[0], code.vector(1, left))
        return code.builder.zext(code.builder.bitcast(differing, ir.IntType(left.width)), I64)

    return typed(types.int64, (left, right), emit)


@intrinsic
def outer_columns(_: Any, vector: Any, width: Any) -> Any:
    """The first and the last column of a matrix of this width, which a vector holds row by row."""
    columns = np.arange(vector.width).reshape(-1, len(width)).T[[0, -1]].tolist()

    def emit(code: Emitter) -> Any:
        vectors = [code.shuffle(code.values[0], column) for column in columns]
        return code.context.make_tuple(code.builder, code.result, vectors)

    return typed(types.UniTuple(Vector(vector.dtype, len(columns[0])), 2), (vector, width), emit)


@intrinsic
def bit_count(_: Any, bits: Any) -> Any:
    """The number of bits that are set in an integer, or in each lane of a vector."""
    if isinstance(bits, Vector):
        name = f"llvm.ctpop.{suffix(bits)}"
    else:
        name = f"llvm.ctpop.i{bits.bitwidth}"
    return typed(bits, (bits,), lambda code: code.call(name, code.result_type, *code.values))
