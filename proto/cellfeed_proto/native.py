"""Compiled kernels and the raw pointers they work with.

Kernels release the GIL. They use pointers rather than arrays because rows lie in many separate buffers, and because
an array passed between compiled functions costs an atomic reference count. Nothing here checks bounds.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.registry import CPUDispatcher
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from cellfeed_proto import kernel_cache

__all__ = [
    "Array",
    "Pointer",
    "address",
    "as_element",
    "at",
    "brief_kernel",
    "copy",
    "is_float32",
    "item_size",
    "keep_alive",
    "kernel",
    "ptr",
    "start_of",
    "trailing_zeros",
]

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Pointer: TypeAlias = Any


_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Callee(CPUDispatcher):
    """A kernel as other kernels call it. numba would compile it again for each constant that it is given."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        by_name = {name: types.unliteral(kind) for name, kind in kws.items()}
        return super().get_call_template(tuple(map(types.unliteral, args)), by_name)


class _Kernel(CPUDispatcher):
    @cached_property
    def callee(self) -> _Callee:
        """It lacks the code that takes arguments from Python, which is a quarter of the time to compile."""
        callee = _Callee(self.py_func, targetoptions={**_OPTIONS, "no_cpython_wrapper": True})
        kernel_cache.attach(callee, "callee")
        return callee

    @property
    def _numba_type_(self) -> Any:
        return types.Dispatcher(self.callee)


def kernel(function: Callable[..., Any], releases_gil: bool = True) -> Callable[..., Any]:
    """Compiles `function` at first use, and keeps the machine code on disk if any cache folder is writable."""
    dispatcher = _Kernel(function, targetoptions={**_OPTIONS, "nogil": releases_gil})
    kernel_cache.attach(dispatcher, "entry")
    return dispatcher


def brief_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel of a few microseconds. It keeps the GIL, since getting that back from other threads takes longer."""
    return kernel(function, releases_gil=False)


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _element(kind: Any) -> Any:
    return kind.instance_type if isinstance(kind, types.NumberClass) else kind.dtype


def _pointer(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    return context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value


@intrinsic
def at(typing: Any, where: Any, kind: Any) -> Any:
    """A pointer to address `where`. `kind` is a NumPy scalar type, or a pointer or array of the type wanted."""
    result = types.CPointer(_element(kind))

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, kind), build


@intrinsic
def ptr(typing: Any, array: Any, index: Any) -> Any:
    """A pointer to element `index` of a contiguous array, which the caller keeps alive, or of another pointer."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(_pointer(context, builder, array, arguments[0]), [arguments[1]])

    return types.CPointer(array.dtype)(array, types.int64), build


@intrinsic
def start_of(typing: Any, array: Any) -> Any:
    """`address`, inside a kernel, of a pointer or of an array that the caller keeps alive."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(_pointer(context, builder, array, arguments[0]), cgutils.intp_t)

    return types.int64(array), build


@intrinsic
def item_size(typing: Any, pointer: Any) -> Any:
    """The bytes in one element, as a constant."""
    return types.int64(pointer), lambda *_: cgutils.intp_t(pointer.dtype.bitwidth // 8)


@intrinsic
def is_float32(typing: Any, pointer: Any) -> Any:
    """Whether the elements are float32, as a constant."""
    return types.boolean(pointer), lambda *_: cgutils.bool_t(pointer.dtype == types.float32)


@intrinsic
def keep_alive(typing: Any, arrays: Any) -> Any:
    """numba frees an array where it is last named, whatever pointers into it remain. This names it."""
    return types.void(arrays), lambda context, *_: context.get_dummy_value()


@intrinsic
def as_element(typing: Any, value: Any, like: Any) -> Any:
    """`value` cast to the element type of `like`, so that arithmetic with it is not widened to 64 bits."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[0], value, like.dtype)

    return like.dtype(value, like), build


@intrinsic
def copy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """memmove, between addresses."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, start = (builder.inttoptr(argument, cgutils.voidptr_t) for argument in arguments[:2])
        cgutils.raw_memmove(builder, to, start, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), build
