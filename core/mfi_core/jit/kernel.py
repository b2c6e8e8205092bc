"""The decorators of all compiled code, and its cache.

numba's own cache does not detect a change in another source file, and rejects a read-only
directory. This cache's directory is named after a hash of all sources of the core, and only needs
to be readable. An unreadable or corrupt file is a cache miss.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, cast

import numba
from numba.core import caching, serialize


def _compute_cache_directory() -> Path:
    digest = hashlib.sha256(f"{numba.__version__} {numba.config.BOUNDSCHECK}".encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    root = os.environ.get("NUMBA_CACHE_DIR") or f"{cache_home}/mfi-stream"
    return Path(root, digest.hexdigest()[:16])


CACHE_DIRECTORY = _compute_cache_directory()


@functools.cache
def _hash_source_file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:8]


class _CacheLocator(caching._CacheLocator):  # type: ignore[misc]
    def get_cache_path(self) -> str:
        return str(CACHE_DIRECTORY)

    def get_source_stamp(self) -> str:
        return CACHE_DIRECTORY.name

    def get_disambiguator(self) -> str:
        return "kernel"

    @classmethod
    def from_function(cls, py_func: object, py_file: str) -> _CacheLocator:
        return cls()


class _CacheFormat(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_CacheLocator,)


class _CacheFileStore:
    """One file per compiled signature, with a checksum, because corrupt machine code crashes."""

    def __init__(self, name: str) -> None:
        self._name = name

    def load(self, key: object) -> Any:
        try:
            content = self._get_path(key).read_bytes()
        except OSError:
            return None
        checksum = content[:32]
        data = content[32:]
        return pickle.loads(data) if hashlib.sha256(data).digest() == checksum else None

    def save(self, key: object, value: object) -> None:
        data = serialize.dumps(value)
        path = self._get_path(key)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
        temporary_path.write_bytes(hashlib.sha256(data).digest() + data)
        temporary_path.replace(path)

    def _get_path(self, key: object) -> Path:
        return (
            CACHE_DIRECTORY
            / f"{self._name}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.kernel"
        )


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _CacheFormat

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # The directory's name covers only the core, and a kernel may be defined outside it.
        source_hash = _hash_source_file(function.__code__.co_filename)
        self._cache_file = _CacheFileStore(f"{self._impl.filename_base}.{source_hash}")

    def save_overload(self, sig: object, data: object) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


class _Decorator(Protocol):
    def __call__[Function: Callable[..., Any]](self, function: Function, /) -> Function: ...


def _build_decorator(
    *, is_entry_point: bool, nogil: bool = True, forceinline: bool = False, **options: bool
) -> _Decorator:
    def decorate[Function: Callable[..., Any]](function: Function) -> Function:
        compiled = numba.njit(
            nogil=nogil,
            forceinline=forceinline,
            error_model="numpy",
            no_cfunc_wrapper=True,
            no_cpython_wrapper=not is_entry_point,
            **options,
        )(function)
        if is_entry_point:
            compiled._cache = _KernelCache(function)
        return cast(Function, compiled)

    return decorate


kernel = _build_decorator(is_entry_point=True, _nrt=True)
"""An entry point: called from Python, and releases the GIL."""

kernel_with_gil = _build_decorator(is_entry_point=True, nogil=False, _nrt=True)
"""An entry point that reads Python objects, or that takes less time than reacquiring the GIL."""

allocating_routine = _build_decorator(is_entry_point=False, _nrt=True)
"""Called only from compiled code. May allocate arrays."""

routine = _build_decorator(is_entry_point=False, _nrt=False)
"""Called only from compiled code. Cannot allocate, and so has no reference-counting overhead."""

inline = _build_decorator(is_entry_point=False, _nrt=False, forceinline=True)
"""A `routine` that is always inlined, for hot loops."""
