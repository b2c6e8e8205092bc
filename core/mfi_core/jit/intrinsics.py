"""Bit and vector operations that numba does not provide. LLVM lowers them for any CPU.

A vector operation takes an array and an index, and may access elements past the end of a row.
Arrays that are passed to one therefore end in `PADDING` unused elements.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

PADDING = 16
"""The number of 32-bit values in one vector."""
VECTOR_WORDS = 4
"""The number of 64-bit words in one vector. The length of every bitmap is a multiple of it."""

I32 = ir.IntType(32)
I64 = ir.IntType(64)
_WORD_VECTOR = ir.VectorType(I64, VECTOR_WORDS)
_ITEM_VECTOR = ir.VectorType(I32, PADDING)


class CodeGenerator:
    """The IR builder and the arguments of one intrinsic call, with integers widened to 64 bits."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context = context
        self.builder = builder
        self.arguments = [
            context.cast(builder, value, numba_type, types.int64)
            if isinstance(numba_type, types.Integer)
            else context.make_array(numba_type)(context, builder, value)
            for numba_type, value in zip(signature.args, values, strict=True)
        ]

    def get_pointer(self, array: Any, index: Any, ir_type: Any) -> Any:
        """Returns the address of `array[index]` as a pointer to `ir_type`."""
        if self.context.enable_boundscheck:
            cgutils.do_boundscheck(self.context, self.builder, index, array.nitems)
        return self.builder.bitcast(self.builder.gep(array.data, [index]), ir_type.as_pointer())

    def load(self, array: Any, index: Any, ir_type: Any) -> Any:
        return self.builder.load(self.get_pointer(array, index, ir_type), align=1)

    def store(self, value: Any, array: Any, index: Any) -> None:
        self.builder.store(value, self.get_pointer(array, index, value.type), align=1)

    def call(self, name: str, return_type: Any, *arguments: Any) -> Any:
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, arguments)

    def broadcast(self, value: Any) -> Any:
        """Returns a vector of `PADDING` copies of the low 32 bits of `value`."""
        element = self.builder.trunc(value, I32)
        vector = self.builder.insert_element(_ITEM_VECTOR(None), element, I32(0))
        return self.builder.shuffle_vector(vector, vector, _ITEM_VECTOR(None))


def define_intrinsic(emit: Callable[..., Any]) -> Callable[..., int]:
    """Turns `emit(code, *arguments)` into a function of `arguments` that kernels can call.

    The function returns an int64: the value that `emit` returns, or 0 for None.
    """

    def infer_signature(typing_context: Any, *argument_types: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = cgutils.unpack_tuple(builder, values[0])
            code = CodeGenerator(context, builder, types.int64(*argument_types), arguments)
            result = emit(code, *code.arguments)
            return I64(0) if result is None else result

        return types.int64(types.StarArgTuple.from_types(argument_types)), generate_code

    infer_signature.__name__ = emit.__name__
    return cast(Callable[..., int], intrinsic(infer_signature))


@define_intrinsic
def popcount(code: CodeGenerator, word: Any) -> Any:
    return code.builder.ctpop(word)


@define_intrinsic
def count_trailing_zeros(code: CodeGenerator, word: Any) -> Any:
    """Returns the index of the lowest set bit."""
    return code.builder.cttz(word, ir.IntType(1)(0))


@define_intrinsic
def find_highest_bit(code: CodeGenerator, word: Any) -> Any:
    """Returns the index of the highest set bit."""
    return code.builder.sub(I64(63), code.builder.ctlz(word, ir.IntType(1)(0)))


@define_intrinsic
def clear_lowest_bit(code: CodeGenerator, word: Any) -> Any:
    """Returns `word & (word - 1)`. In numba's own signed arithmetic, overflow is undefined."""
    return code.builder.and_(word, code.builder.sub(word, I64(1)))


@define_intrinsic
def wrapping_multiply(code: CodeGenerator, left: Any, right: Any) -> Any:
    return code.builder.mul(left, right)


@define_intrinsic
def load_word(code: CodeGenerator, data: Any, index: Any) -> Any:
    """Returns the bytes `data[index : index + 8]` as a little-endian word."""
    return code.load(data, index, I64)


@define_intrinsic
def prefetch(code: CodeGenerator, array: Any, index: Any) -> None:
    address = code.get_pointer(array, index, ir.IntType(8))
    code.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@define_intrinsic
def copy_vector(
    code: CodeGenerator, target: Any, target_index: Any, source: Any, source_index: Any
) -> None:
    """Copies `PADDING` 32-bit values."""
    code.store(code.load(source, source_index, _ITEM_VECTOR), target, target_index)


@define_intrinsic
def count_greater(code: CodeGenerator, values: Any, start: Any, value: Any) -> Any:
    """Counts the signed 32-bit `values[start : start + PADDING]` that exceed `value`."""
    builder = code.builder
    threshold = code.broadcast(value)
    is_greater = builder.icmp_signed(">", code.load(values, start, _ITEM_VECTOR), threshold)
    return builder.zext(builder.ctpop(builder.bitcast(is_greater, ir.IntType(PADDING))), I64)


@define_intrinsic
def count_less(code: CodeGenerator, values: Any, start: Any, size: Any, value: Any) -> Any:
    """Counts the unsigned 32-bit `values[start : start + min(size, PADDING)]` below `value`."""
    builder = code.builder
    threshold = code.broadcast(value)
    is_less = builder.icmp_unsigned("<", code.load(values, start, _ITEM_VECTOR), threshold)
    size = builder.select(builder.icmp_signed("<", size, I64(PADDING)), size, I64(PADDING))
    size_mask = builder.sub(builder.shl(I64(1), size), I64(1))
    less_mask = builder.zext(builder.bitcast(is_less, ir.IntType(PADDING)), I64)
    return builder.ctpop(builder.and_(less_mask, size_mask))


@define_intrinsic
def weighted_popcount_and(
    code: CodeGenerator, arena: Any, left: Any, right: Any, planes: Any, word_count: Any
) -> Any:
    """Returns `sum(popcount(left_word & right_word) << plane)` over `word_count` words.

    `left`, `right` and `planes` are offsets in `arena`: of two bitmaps, and of each word's shift.
    """
    builder = code.builder
    total = cgutils.alloca_once_value(builder, _WORD_VECTOR(None))
    with cgutils.for_range_slice(builder, I64(0), word_count, I64(VECTOR_WORDS)) as (word, _):
        left_words = code.load(arena, builder.add(left, word), _WORD_VECTOR)
        right_words = code.load(arena, builder.add(right, word), _WORD_VECTOR)
        shifts = code.load(arena, builder.add(planes, word), _WORD_VECTOR)
        intersection = builder.and_(left_words, right_words)
        bit_counts = code.call(f"llvm.ctpop.v{VECTOR_WORDS}i64", _WORD_VECTOR, intersection)
        builder.store(builder.add(builder.load(total), builder.shl(bit_counts, shifts)), total)
    return code.call(f"llvm.vector.reduce.add.v{VECTOR_WORDS}i64", I64, builder.load(total))


@define_intrinsic
def intersect_bitmaps(
    code: CodeGenerator, arena: Any, target: Any, left: Any, right: Any, word_count: Any
) -> None:
    """Writes `left & right` to `target`. All three are offsets of bitmaps in `arena`."""
    builder = code.builder
    with cgutils.for_range_slice(builder, I64(0), word_count, I64(VECTOR_WORDS)) as (word, _):
        left_words = code.load(arena, builder.add(left, word), _WORD_VECTOR)
        right_words = code.load(arena, builder.add(right, word), _WORD_VECTOR)
        code.store(builder.and_(left_words, right_words), arena, builder.add(target, word))


@define_intrinsic
def atomic_decrement(code: CodeGenerator, counters: Any, index: Any) -> Any:
    """Atomically subtracts 1 from `counters[index]`, and returns the new value."""
    pointer = code.get_pointer(counters, index, I64)
    previous = code.builder.atomic_rmw("sub", pointer, I64(1), "monotonic")
    return code.builder.sub(previous, I64(1))
