"""A block as a Python object and as a Numba value, which is its address and a counted reference to its memory.

The methods that Numba compiles into a user's function only pass their arguments on, so they compile quickly and
serve every net.
"""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    NativeValue,
    box,
    intrinsic,
    make_attribute_wrapper,
    models,
    overload_method,
    register_model,
    unbox,
)

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import WORD, word_at
from nnjit.native.block import ALIGNMENT, CLONE, KEEPER, SIZE, Block, begin_call, finish_call
from nnjit.native.faults import raise_fault
from nnjit.native.memory import set_word

REFERENCE = types.MemInfoPointer(types.voidptr)

# A user's `cache=True` function holds the methods' code. With this in the type's name, an upgrade recompiles it.
SOURCE_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py*"))))).hexdigest()


class HandleType(types.Type):
    def __init__(self, python_class: type[Handle]) -> None:
        self.python_class = python_class
        super().__init__(f"nnjit.{python_class.__name__}.{SOURCE_HASH[:12]}")


class Handle:
    _numba_type_: ClassVar[HandleType]
    _block: Block

    @classmethod
    def _of(cls, block: Block) -> Self:
        handle = cls.__new__(cls)
        handle._block = block
        return handle

    @classmethod
    def _boxed(cls, memory: object, address: int) -> Self:
        return cls._of(Block(address, memory, memory))

    @property
    def _address(self) -> int:
        return self._block.address

    def copy(self) -> Self:
        """A copy in the same state and over the same weights, with its own scratch. Use one for each thread."""
        return self._of(self._block.copy())

    __copy__ = copy

    def __reduce__(self) -> NoReturn:
        name = type(self).__name__.lower()
        raise TypeError(f"This {name} holds addresses in this process. Send the model, and call `{name}()` there.")


class HandleModel(models.StructModel):
    def __init__(self, manager: Any, handle: HandleType) -> None:
        super().__init__(manager, handle, [("memory", REFERENCE), ("address", types.int64)])


def register(handle_type: type[HandleType], python_class: type[Handle]) -> None:
    """Let `python_class` pass into and out of `@njit` code, where it has `copy`."""
    python_class._numba_type_ = handle_type(python_class)
    register_model(handle_type)(HandleModel)
    make_attribute_wrapper(handle_type, "address", "_address")
    unbox(handle_type)(_unbox)
    box(handle_type)(_box)
    overload_method(handle_type, "copy", jit_options={"_nrt": True})(_copy)


def _unbox(handle: HandleType, python_object: ir.Value, c: Any) -> NativeValue:
    native = cgutils.create_struct_proxy(handle)(c.context, c.builder)
    address = c.pyapi.object_getattr_string(python_object, "_address")
    native.address = c.pyapi.long_as_longlong(address)
    c.pyapi.decref(address)
    native.memory = c.pyapi.nrt_meminfo_new_from_pyobject(cgutils.voidptr_t(None), python_object)
    return NativeValue(native._getvalue())


def _box(handle: HandleType, value: ir.Value, c: Any) -> ir.Value:
    native = cgutils.create_struct_proxy(handle)(c.context, c.builder, value)
    python_class = c.pyapi.unserialize(c.pyapi.serialize_object(handle.python_class))
    arguments = [c.box(REFERENCE, native.memory), c.box(types.int64, native.address)]
    python_object = c.pyapi.call_method(python_class, "_boxed", arguments)
    for temporary in python_class, *arguments:
        c.pyapi.decref(temporary)
    return python_object


_raise_fault = numba.njit(raise_fault, _nrt=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def method(handle_type: type[HandleType], name: str) -> Any:
    """`overload_method` without Numba's runtime, which would count references to every argument at every call."""
    return overload_method(handle_type, name, jit_options={"_nrt": False, "forceinline": True})


@njit
def invoke(block: int, number: int, arguments: tuple[int, ...]) -> None:
    """`Block.invoke`, for compiled code."""
    record = begin_call(block, number)
    for position in range(len(arguments)):
        set_word(record + 8 * position, arguments[position])
    fault = finish_call(block, record)
    if fault[0]:
        _raise_fault(*fault)


def _copy(self: Any) -> Any:
    def copy(self: Any) -> Any:
        twin, keeper = _allocate_like(self, word_at(self._address + 8 * SIZE), word_at(self._address + 8 * KEEPER))
        invoke(self._address, CLONE, (twin._address,))
        set_word(twin._address + 8 * KEEPER, keeper)
        return twin

    return copy


@intrinsic
def _allocate_like(_: Any, handle: Any, size: Any, keeper: Any) -> Any:
    """A handle to an empty block, and its keeper: the reference that keeps the weights alive while it lives.

    That is the original's keeper if it has one, so that copies of copies form no chain, and else the original.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[Any]) -> Any:
        original = cgutils.create_struct_proxy(handle)(context, builder, values[0])
        inherited = builder.inttoptr(values[2], original.memory.type)
        keeper = builder.select(cgutils.is_null(builder, inherited), original.memory, inherited)
        twin = cgutils.create_struct_proxy(handle)(context, builder)
        nbytes = builder.add(values[1], WORD(2 * ALIGNMENT))
        twin.memory = context.nrt.meminfo_alloc_dtor(builder, nbytes, _releaser(context, builder.module))
        data = context.nrt.meminfo_data(builder, twin.memory)
        context.nrt.incref(builder, REFERENCE, keeper)
        builder.store(keeper, builder.bitcast(data, keeper.type.as_pointer()))
        twin.address = builder.and_(builder.add(builder.ptrtoint(data, WORD), WORD(ALIGNMENT + 7)), WORD(-ALIGNMENT))
        return context.make_tuple(builder, signature.return_type, [twin._getvalue(), builder.ptrtoint(keeper, WORD)])

    return types.Tuple([handle, types.int64])(handle, types.int64, types.int64), generate


def _releaser(context: Any, module: ir.Module) -> ir.Function:
    """The destructor of a block that compiled code allocated: it drops the reference in the first word."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, WORD, cgutils.voidptr_t])
    function = cgutils.get_or_insert_function(module, kind, "nnjit_release_keeper")
    if function.is_declaration:
        function.linkage = "internal"
        builder = ir.IRBuilder(function.append_basic_block())
        keeper = builder.load(builder.bitcast(function.args[0], context.get_value_type(REFERENCE).as_pointer()))
        context.nrt.decref(builder, REFERENCE, keeper)
        builder.ret_void()
    return function
