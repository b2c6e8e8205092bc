"""Intrinsics that read Python lists, strings and integers from a kernel that holds the GIL.

An object is represented by its address, as `id` returns it. Only CPython's stable ABI is used.
References are borrowed, which is safe because no Python code runs during the kernel.
"""

from typing import Any

from llvmlite import ir

from mfi_core.jit.intrinsics import I32, I64, CodeGenerator, define_intrinsic

_TYPE_OFFSET_BYTES = object.__basicsize__ - 8
_BYTE_POINTER = ir.IntType(8).as_pointer()


def _dereference(code: CodeGenerator, address: Any) -> Any:
    return code.builder.load(code.builder.inttoptr(address, I64.as_pointer()))


def _call_api(
    code: CodeGenerator, name: str, return_type: Any, address: Any, *arguments: Any
) -> Any:
    """Calls the C API function `name` on the object at `address`."""
    return code.call(name, return_type, code.builder.inttoptr(address, _BYTE_POINTER), *arguments)


def _call_pointer_api(code: CodeGenerator, name: str, address: Any, *arguments: Any) -> Any:
    """Like `_call_api`, for a function that returns a pointer. Returns it as an integer."""
    return code.builder.ptrtoint(_call_api(code, name, _BYTE_POINTER, address, *arguments), I64)


@define_intrinsic
def get_type(code: CodeGenerator, address: Any) -> Any:
    return _dereference(code, code.builder.add(address, I64(_TYPE_OFFSET_BYTES)))


@define_intrinsic
def get_list_size(code: CodeGenerator, address: Any) -> Any:
    return _call_api(code, "PyList_Size", I64, address)


@define_intrinsic
def get_list_item(code: CodeGenerator, address: Any, index: Any) -> Any:
    return _call_pointer_api(code, "PyList_GetItem", address, index)


@define_intrinsic
def get_utf8(code: CodeGenerator, address: Any, length_out: Any) -> Any:
    """Returns the address of a string's UTF-8 bytes, and stores their length in `length_out[0]`.

    On failure it returns 0 and sets the Python error indicator.
    """
    length_pointer = code.get_pointer(length_out, I64(0), I64)
    return _call_pointer_api(code, "PyUnicode_AsUTF8AndSize", address, length_pointer)


@define_intrinsic
def clear_error(code: CodeGenerator) -> None:
    code.call("PyErr_Clear", ir.VoidType())


@define_intrinsic
def get_integer(code: CodeGenerator, address: Any, overflow_out: Any) -> Any:
    """Returns the value of an int. Sets `overflow_out[0]` to 0 unless it exceeds 64 bits."""
    code.store(I64(0), overflow_out, I64(0))
    overflow_pointer = code.get_pointer(overflow_out, I64(0), I32)
    return _call_api(code, "PyLong_AsLongLongAndOverflow", I64, address, overflow_pointer)


@define_intrinsic
def copy_word(code: CodeGenerator, target: Any, index: Any, address: Any) -> None:
    """Copies 8 bytes from `address` to `target[index:]`.

    A string's data is aligned, so reading its last word does not cross a page boundary.
    """
    code.store(_dereference(code, address), target, index)
