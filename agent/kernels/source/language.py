"""What the kernels need beyond plain Numba: pointers that move, and vectors of a fixed size.

This is the only module that speaks to LLVM. LLVM splits or joins the vectors to fit the processor.
"""

import functools
import operator
import os
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = int(os.environ["GLUEQ_LANES"])
"""The floats in one of the processor's vectors."""

Floats = Annotated[Any, types.CPointer(types.float32)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]
Table = Annotated[Any, types.CPointer(types.int32)]  # of offsets, in floats
Words = Annotated[Any, types.CPointer(types.int64)]
Int = Annotated[int, types.int64]

OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_compiled: Any = functools.partial(numba.njit, no_cpython_wrapper=True, **OPTIONS)
KERNELS: dict[str, Callable[..., Any]] = {}
"""Those that a program can call, by name."""

_Function = TypeVar("_Function", bound=Callable[..., Any])
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def helper(function: _Function) -> _Function:
    """Compile a function that only kernels call. It becomes part of each."""
    return _compiled(forceinline=True)(function)


def kernel(function: _Function) -> _Function:
    """Make it a function that programs can call, with its annotated types."""
    KERNELS[function.__name__] = function
    return function


def subroutine(function: _Function) -> _Function:
    """Compile a function that several kernels call, once and with its annotated types."""
    return _compiled(argument_types(function))(function)


def argument_types(function: Callable[..., Any]) -> tuple[Any, ...]:
    annotations = function.__annotations__.items()
    return tuple(kind.__metadata__[0] for name, kind in annotations if name != "return")


def _primitive(define: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(prefer_literal=True)(define)


class Vector(types.Type):
    """The Numba type of `size` numbers that are computed on together."""

    def __init__(self, dtype: Any, size: int) -> None:
        self.dtype, self.size = dtype, size
        super().__init__(f"{dtype}x{size}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.size))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call one of LLVM's own functions. LLVM completes the name from the types."""
    kind = ir.FunctionType(result, [each.type for each in arguments])
    suffix = f"{abs(hash(str(kind)))}" if name.endswith(".") else ""
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, name + suffix), arguments
    )


def _spread(builder: Any, value: Any, size: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, size)(None), value, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, size)(None))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, wanted: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    return _spread(builder, context.cast(builder, value, kind, wanted.dtype), wanted.size)


def _define_operator(function: Any, generate: Callable[..., Any], result: Any = None) -> None:
    """Define it between vectors, and between a vector and a number."""

    def typer(left: Any, right: Any) -> Vector | None:
        kind = next((each for each in (left, right) if isinstance(each, Vector)), None)
        return kind and Vector(result or kind.dtype, kind.size)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = next(each for each in signature.args if isinstance(each, Vector))
        pairs = zip(values, signature.args, strict=True)
        return generate(builder, *(_as_vector(context, builder, *pair, kind) for pair in pairs))

    type_callable(function)(lambda context: typer)
    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *kinds)(lower)


def _arithmetic(name: str) -> Callable[..., Any]:
    """A product and a sum may be fused, but no sum is ever reordered."""
    return lambda builder, left, right: getattr(builder, name)(left, right, flags=["contract"])


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(sign, left, right)


for _operator, _name in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _operator), _arithmetic(_name))
_define_operator(operator.iadd, _arithmetic("fadd"))
_define_operator(operator.xor, ir.IRBuilder.xor)
_define_operator(operator.or_, ir.IRBuilder.or_)
for _operator, _name in {"lt": "<", "gt": ">", "le": "<=", "eq": "=="}.items():
    _define_operator(getattr(operator, _operator), _comparison(_name), types.boolean)


@type_callable(operator.add)
def _type_moved(context: Any) -> Any:
    def typer(pointer: Any, steps: Any) -> Any:
        is_move = isinstance(pointer, types.CPointer) and isinstance(steps, types.Integer)
        return pointer if is_move else None

    return typer


def _moved(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


lower_builtin(operator.add, types.CPointer, types.Integer)(_moved)


@_primitive
def cast(_: Any, address: Any, dtype: Any) -> Any:
    """Return a pointer to numbers of that NumPy type, from another pointer or an address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convert = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return convert(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(address, dtype), generate


@_primitive
def splat(_: Any, value: Any, size: Any) -> Any:
    """Return a vector of `size` floats that all have that value."""
    kind = Vector(types.float32, size.literal_value)
    return kind(value, size), lambda c, builder, _, x: _as_vector(c, builder, x[0], value, kind)


def _first_lanes(builder: Any, count: Any, size: int) -> Any:
    lanes = ir.VectorType(_I32, size)(list(range(size)))
    return builder.icmp_signed("<", lanes, _spread(builder, builder.trunc(count, _I32), size))


@_primitive
def load(_: Any, pointer: Any, size: Any, count: Any) -> Any:
    """Return a vector of `size` numbers. Past the first `count`, it reads nothing and has zeros."""
    kind = Vector(pointer.dtype, size.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(kind)
        place = builder.bitcast(values[0], vector.as_pointer())
        result = cgutils.alloca_once(builder, vector)
        is_whole = builder.icmp_signed(">=", values[2], _I64(kind.size))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(place, align=1), result)
            with part:
                arguments = place, _I32(1), _first_lanes(builder, values[2], kind.size)
                some = _call(builder, "llvm.masked.load.", vector, *arguments, vector(None))
                builder.store(some, result)
        return builder.load(result)

    return kind(pointer, size, types.int64), generate


@_primitive
def store(_: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Write the vector's first `count` numbers, or all of them if it has fewer."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        place = builder.bitcast(values[0], values[1].type.as_pointer())
        is_whole = builder.icmp_signed(">=", values[2], _I64(vector.size))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(values[1], place, align=1)
            with part:
                arguments = values[1], place, _I32(1), _first_lanes(builder, values[2], vector.size)
                _call(builder, "llvm.masked.store.", ir.VoidType(), *arguments)

    return types.void(pointer, vector, types.int64), generate


@_primitive
def where(_: Any, flags: Any, chosen: Any, other: Any) -> Any:
    """Return `chosen` in the lanes whose flag is set, and `other` in the rest."""
    kind = Vector(types.float32, flags.size)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(values[0], *(_as_vector(context, builder, *x, kind) for x in pairs))

    return kind(flags, chosen, other), generate


@_primitive
def to_floats(_: Any, vector: Any) -> Any:
    """Return a vector of bytes as one of floats."""
    kind = Vector(types.float32, vector.size)
    return kind(vector), lambda c, builder, _, x: builder.uitofp(x[0], c.get_value_type(kind))


@_primitive
def square_root(_: Any, vector: Any) -> Any:
    return vector(vector), lambda _, builder, s, x: _call(builder, "llvm.sqrt.", x[0].type, x[0])


@_primitive
def total(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes, whose halves are added until one is left."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (sums,), size = values, vector.size
        while size := size // 2:
            halves = (_shuffled(builder, sums, sums, range(x, x + size)) for x in (0, size))
            sums = builder.fadd(*halves)
        return builder.extract_element(sums, _I32(0))

    return vector.dtype(vector), generate


@_primitive
def nonzero_bits(_: Any, vector: Any) -> Any:
    """Return a number with a bit for each of up to 64 lanes, set where the lane is not zero."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compare = builder.fcmp_unordered if vector.dtype == types.float32 else builder.icmp_signed
        flags = compare("!=", values[0], values[0].type(None))
        return builder.zext(builder.bitcast(flags, ir.IntType(vector.size)), _I64)

    return types.int64(vector), generate


@_primitive
def lowest_bit(_: Any, bits: Any) -> Any:
    """Return the place of the lowest bit that is set."""
    return bits(bits), lambda _, builder, s, x: builder.cttz(x[0], cgutils.true_bit)


def _shuffled(builder: Any, left: Any, right: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _vector_at(builder: Any, pointer: Any, offset: Any, size: int = LANES) -> Any:
    vector = ir.VectorType(ir.FloatType(), size)
    return builder.bitcast(builder.gep(pointer, [offset]), vector.as_pointer())


@_primitive
def transpose_square(_: Any, to: Any, to_pitch: Any, source: Any, pitch: Any) -> Any:
    """Copy 8 × 8 floats, with rows for columns. A pitch is the distance between rows."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def row(matrix: int, number: int, column: int, size: int) -> Any:
            start = builder.add(builder.mul(values[matrix + 1], _I64(number)), _I64(column))
            return _vector_at(builder, values[matrix], start, size)

        # Two squares of 4 × 4 side by side need only the shuffles that every processor does fast.
        zipped = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
        for left in (0, 4):
            quads = [builder.load(row(2, number, left, 4), align=1) for number in range(8)]
            rows = [_shuffled(builder, quads[i], quads[i + 4], range(8)) for i in range(4)]
            for _ in range(2):
                rows = [
                    _shuffled(builder, rows[i], rows[i + 2], lanes)
                    for i in (0, 1)
                    for lanes in zipped
                ]
            for number, vector in enumerate(rows, left):
                builder.store(vector, row(0, number, 0, 8), align=1)

    return types.void(to, types.int64, source, types.int64), generate


def unrolled(count: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of some arguments that gives `function(i, *arguments)` for each i.

    The results are a tuple, so they can stay in registers.
    """

    @_primitive
    def each(typing: Any, *arguments: Any) -> Any:
        kind = typing.resolve_value_type(function)
        inner = kind.get_call_type(typing, (types.int64, *map(types.unliteral, arguments)), {})

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            call, rest = context.get_function(kind, inner), cgutils.unpack_tuple(builder, values[0])
            results = [call(builder, (_I64(i), *rest)) for i in range(count)]
            return context.make_tuple(builder, signature.return_type, results)

        packed = types.StarArgTuple.from_types(inner.args[1:])
        return types.UniTuple(inner.return_type, count)(packed), generate

    return each


def times_matrix(matrix: list[list[float]]) -> Callable[..., Any]:
    """Return a function from X to M X Mᵀ, where X and the result are flat tuples of vectors.

    The matrix is compiled in, so its zeros and ones cost nothing.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def combined(factors: list[float], terms: Any) -> Any:
            sums = terms[0].type([-0.0] * LANES)  # adding to −0 changes nothing
            for factor, term in zip(factors, terms, strict=True):
                if factor:
                    product = _arithmetic("fmul")(builder, term.type([factor] * LANES), term)
                    sums = _arithmetic("fadd")(builder, sums, product)
            return sums

        square, side = cgutils.unpack_tuple(builder, values[0]), len(matrix[0])
        halfway = [[combined(row, square[j::side]) for j in range(side)] for row in matrix]
        results = [combined(row, line) for line in halfway for row in matrix]
        return context.make_tuple(builder, signature.return_type, results)

    return _primitive(lambda _, x: (types.UniTuple(x.dtype, len(matrix) ** 2)(x), generate))


@_primitive
def prefetch(_: Any, pointer: Any) -> Any:
    """Ask for that place to be brought into the second-level cache. It need not exist."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _call(builder, "llvm.prefetch.", ir.VoidType(), values[0], _I32(0), _I32(2), _I32(1))

    return types.void(pointer), generate


@_primitive
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at that address with a tuple of whole numbers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_I64] * len(arguments))
        function = builder.inttoptr(values[0], kind.as_pointer())
        builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, arguments), generate


@_primitive
def read_shared(_: Any, place: Any) -> Any:
    """Read a word that other threads write, and see all that they wrote before it."""
    return types.int64(place), lambda _, builder, s, x: builder.load_atomic(x[0], "seq_cst", 8)


@_primitive
def swap_shared(_: Any, place: Any, expected: Any, new: Any) -> Any:
    """Write `new` there if the word is still `expected`, and return whether it was."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "seq_cst"), 1)

    return types.boolean(place, types.int64, types.int64), generate


@_primitive
def add_shared(_: Any, place: Any, amount: Any) -> Any:
    """Add to a word that other threads use, and return what it was."""
    signature = types.int64(place, types.int64)
    return signature, lambda _, builder, s, x: builder.atomic_rmw("add", *x, "seq_cst")


@_primitive
def flush_denormals(_: Any, flushes: Any) -> Any:
    """Say whether this thread takes denormals for zero, and return whether it did.

    Only x86 processors are slow on them.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not binding.get_process_triple().startswith("x86"):
            return values[0]
        place, bits = cgutils.alloca_once(builder, _I32), _I32(0x8040)
        _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), place)
        before = builder.load(place)
        on, off = builder.or_(before, bits), builder.and_(before, builder.not_(bits))
        builder.store(builder.select(values[0], on, off), place)
        _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), place)
        return builder.icmp_signed("==", before, on)

    return types.boolean(types.boolean), generate
