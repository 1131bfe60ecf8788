"""Moves vectors to and from memory.

Memory is a C-contiguous array of any shape, or a pointer into one (see `at`). Offsets count elements.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from densefield.engine.kernels.vectors import I32, I64, Emitter, Vector, suffix, typed

Pointer = Any
# How many elements ahead to prefetch a stream. Processors follow streams themselves, but too few and too closely.
AHEAD = 1024


@intrinsic
def at(_: Any, memory: Any, offset: Any) -> Any:
    """A pointer to an element. It is indexed like a flat array, with no checks for negative indices."""
    return typed(types.CPointer(memory.dtype), (memory, offset), Emitter.address)


def _load(code: Emitter) -> Any:
    return code.builder.load(code.address(code.result_type), align=1, typ=code.result_type)


def _store(code: Emitter) -> None:
    code.builder.store(code.values[2], code.address(code.values[2].type), align=1)


@intrinsic
def load(_: Any, memory: Any, offset: Any, width: Any) -> Any:
    return typed(Vector(memory.dtype, len(width)), (memory, offset, width), _load)


@intrinsic
def load_like(_: Any, memory: Any, offset: Any, vector: Any) -> Any:
    """Read as many lanes as `vector` has."""
    return typed(Vector(memory.dtype, vector.width), (memory, offset, vector), _load)


@intrinsic
def store(_: Any, memory: Any, offset: Any, vector: Any) -> Any:
    if vector.dtype != memory.dtype:
        return None  # which Numba reports as a typing error
    return typed(types.void, (memory, offset, vector), _store)


@intrinsic
def load_first(_: Any, memory: Any, offset: Any, width: Any, count: Any) -> Any:
    """Read no more than `count` lanes. The rest are zero."""

    def emit(code: Emitter) -> Any:
        builder = code.builder
        count = code.integer(3)
        vector_type = code.result_type
        # Some processors have no masked moves, so whole vectors go without.
        with builder.if_else(builder.icmp_signed(">=", count, I64(vector_type.count)), likely=True) as (whole, part):
            with whole:
                whole_vector = _load(code)
                whole_block = builder.block
            with part:
                mask = code.first_lanes(count, vector_type.count)
                operands = code.address(vector_type), I32(1), mask, vector_type(None)
                masked_vector = code.call(f"llvm.masked.load.{suffix(code.result)}.p0", vector_type, *operands)
                masked_block = builder.block
        vector = builder.phi(vector_type)
        vector.add_incoming(whole_vector, whole_block)
        vector.add_incoming(masked_vector, masked_block)
        return vector

    return typed(Vector(memory.dtype, len(width)), (memory, offset, width, count), emit)


@intrinsic
def store_first(_: Any, memory: Any, offset: Any, vector: Any, count: Any) -> Any:
    """Write no more than `count` lanes."""
    if vector.dtype != memory.dtype:
        return None

    def emit(code: Emitter) -> None:
        builder = code.builder
        value = code.values[2]
        count = code.integer(3)
        with builder.if_else(builder.icmp_signed(">=", count, I64(vector.width)), likely=True) as (whole, part):
            with whole:
                _store(code)
            with part:
                operands = value, code.address(value.type), I32(1), code.first_lanes(count, vector.width)
                code.call(f"llvm.masked.store.{suffix(vector)}.p0", ir.VoidType(), *operands)

    return typed(types.void, (memory, offset, vector, count), emit)


@intrinsic
def prefetch(_: Any, memory: Any, offset: Any, width: Any) -> Any:
    """Start to bring some elements into the cache. They need not exist."""

    def emit(code: Emitter) -> None:
        for byte in range(0, len(width) * memory.dtype.bitwidth // 8, 64):
            line = code.builder.gep(code.address(ir.IntType(8)), [I64(byte)])
            code.call("llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))  # to read, keep, as data

    return typed(types.void, (memory, offset, width), emit)


@intrinsic
def gather(_: Any, memory: Any, offsets: Any) -> Any:
    """Read one element for each lane of `offsets`."""

    def emit(code: Emitter) -> Any:
        builder = code.builder
        start = code.start()
        vector = code.result_type(None)
        for lane in map(I32, range(offsets.width)):
            element = builder.load(builder.gep(start, [builder.extract_element(code.values[1], lane)]))
            vector = builder.insert_element(vector, element, lane)
        return vector

    return typed(Vector(memory.dtype, offsets.width), (memory, offsets), emit)


@intrinsic
def gather_rows(_: Any, memory: Any, rows: Any, count: Any, width: Any) -> Any:
    """The `count` rows that the pointer `rows` names, end to end, of memory that has `width` columns."""

    def emit(code: Emitter) -> Any:
        builder = code.builder
        row_type = code.context.get_value_type(Vector(memory.dtype, len(width)))
        table = builder.bitcast(code.start(), row_type.as_pointer())
        # A row moves as one integer, which LLVM then loads straight into its place in a register.
        row_as_integer = ir.IntType(len(width) * memory.dtype.bitwidth)
        vector = ir.VectorType(row_as_integer, len(count))(None)
        for lane in map(I32, range(len(count))):
            row = builder.gep(table, [builder.load(builder.gep(code.values[1], [lane]))])
            element = builder.load(builder.bitcast(row, row_as_integer.as_pointer()), align=1, typ=row_as_integer)
            vector = builder.insert_element(vector, element, lane)
        return builder.bitcast(vector, code.result_type)

    return typed(Vector(memory.dtype, len(count) * len(width)), (memory, rows, count, width), emit)


@intrinsic
def scatter(_: Any, memory: Any, offsets: Any, number: Any) -> Any:
    """Write one number at every lane of `offsets`."""

    def emit(code: Emitter) -> None:
        builder = code.builder
        start = code.start()
        value = code.context.cast(builder, code.values[2], number, memory.dtype)
        for lane in map(I32, range(offsets.width)):
            builder.store(value, builder.gep(start, [builder.extract_element(code.values[1], lane)]))

    return typed(types.void, (memory, offsets, number), emit)
