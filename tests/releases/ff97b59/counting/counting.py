"""Runs the model that torchlower built into this folder. It needs only NumPy.

    model = load()
    result = model(array)

The folder holds machine code, so trust it as you would any library.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import json
import os
import struct
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

__all__ = ["ArgumentError", "LoadError", "Model", "load"]

FORMAT, MANIFEST = 1, "manifest.json"
MAX_RANK = 16
# In the order of `torchlower_dtype`, which counts from 1. NumPy lacks some, and stores those as their bits.
DTYPES = {
    **{name: name for name in ("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")},
    **{"float16": "float16", "bfloat16": "uint16", "float32": "float32", "float64": "float64"},
    **{"complex64": "complex64", "complex128": "complex128"},
    **{f"float8_{name}": "uint8" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")},
}
_CODES = {name: code for code, name in enumerate(DTYPES, 1)}
_TYPE_STRINGS = {_CODES[name]: np.dtype(storage).str for name, storage in DTYPES.items()}
_TENSOR = struct.Struct(f"Pii{MAX_RANK}q")
_NO_SIZES = (0,) * MAX_RANK
_MESSAGE_BYTES = 1024
_MOST_VERSIONS = 512  # of one library, in one process
_POINTER, _INT, _TEXT = ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p
_API: dict[str, tuple[Any, ...]] = {
    "create": (_INT, _TEXT, _INT, _POINTER, _TEXT),
    "run": (_INT, _POINTER, _TEXT, _TEXT, _INT, _TEXT, _INT, _TEXT),
    "destroy": (None, _POINTER),
    "free": (None, _POINTER),
    "reset": (None, _POINTER),
    "seed": (None, _POINTER, ctypes.c_uint64),
    "set_threads": (None, _POINTER, _INT),
    "build_id": (_TEXT,),
}


class LoadError(ValueError):
    """The folder is damaged, or is not for this machine."""


class ArgumentError(TypeError, ValueError):
    """A call does not fit the function, or fails one of its checks."""


def checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps({**manifest, "checksum": 0}, sort_keys=True).encode())


def read_manifest(folder: str) -> dict[str, Any]:
    path = os.path.join(folder, MANIFEST)
    try:
        with open(path, "rb") as file:
            manifest = json.load(file)
        version = manifest["torchlower_build"]
    except OSError as error:
        raise LoadError(f"{folder} is not a folder that torchlower built: {MANIFEST}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise LoadError(f"{path} is truncated or damaged, or is not torchlower's ({error!r})") from error
    if version != FORMAT:
        raise LoadError(f"{path} has format {version}, and this loader reads format {FORMAT}; upgrade torchlower")
    if manifest.get("checksum") != checksum(manifest):
        raise LoadError(f"{path} is damaged: it has changed since it was built")
    return dict(manifest)


def _open_library(folder: str, manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the C functions. The file is checked first, since a truncated library would crash the dynamic linker."""
    name, machine = manifest["name"], os.uname().machine
    if manifest["architecture"] != machine:
        raise LoadError(f"{folder} was built for the cpu {manifest['architecture']}, but this processor is {machine}")
    path = os.path.join(folder, f"lib{name}.so")
    try:
        with open(path, "rb") as file:
            if zlib.crc32(file.read()) != manifest["library_checksum"]:
                raise LoadError(f"{path} is truncated or damaged, or does not match the manifest")
        # dlopen caches libraries by path, so a folder that was rebuilt must be opened by another spelling of it.
        for spelling in range(_MOST_VERSIONS):
            library = ctypes.CDLL(f"{folder}{'/.' * spelling}/lib{name}.so")
            api = {key: ctypes.CFUNCTYPE(*types)((f"{name}_{key}", library)) for key, types in _API.items()}
            if api["build_id"]().decode() == manifest["build_id"]:
                return api
    except OSError as error:
        raise LoadError(f"cannot load {path}: {error}") from error
    raise LoadError(f"this process still holds an earlier {path}; start it again")


class _Output:
    """Memory that the library allocated, for NumPy to take without a copy."""

    def __init__(self, free: Any, address: int, dtype: int, rank: int, *sizes: int) -> None:
        self._free, self._address = free, address
        data = address or id(self), False  # an empty one may have no address
        self.__array_interface__ = {"version": 3, "data": data, "typestr": _TYPE_STRINGS[dtype], "shape": sizes[:rank]}

    def __del__(self) -> None:
        self._free(self._address)


class Instance:
    """The C API, on flat lists of tensors."""

    _handle: int | None = None

    def __init__(self, folder: str | os.PathLike[str], threads: int | None = None) -> None:
        folder, self.lock = os.path.abspath(folder), threading.RLock()
        if threads is not None and not (isinstance(threads, int) and 0 <= threads < 2**31):
            raise ArgumentError(f"threads must be a count or None, not {threads!r}")
        self.manifest = read_manifest(folder)
        self._api, self._error = _open_library(folder, self.manifest), ctypes.create_string_buffer(_MESSAGE_BYTES)
        weights, handle = os.fsencode(os.path.join(folder, f"{self.manifest['name']}.weights")), _POINTER()
        self._check(self._api["create"](weights, threads or 0, ctypes.byref(handle), self._error))
        self._handle = handle.value

    def _check(self, status: int) -> None:
        if status:
            kind = (ArgumentError, ArgumentError, LoadError, LoadError, MemoryError)[status - 1]
            raise kind(self._error.value.decode(errors="replace"))

    def call(self, name: str, *arguments: Any) -> Any:
        with self.lock:
            if self._handle is None:
                raise ArgumentError("the model has been closed")
            return self._api[name](self._handle, *arguments)

    def run(self, function: bytes, inputs: Sequence[tuple[int, str, Sequence[int]]], count: int) -> list[np.ndarray]:
        """Each input is an address, a type and a shape."""
        packed = b"".join(
            [
                _TENSOR.pack(address, _CODES[dtype], len(shape), *(*shape, *_NO_SIZES)[:MAX_RANK])
                for address, dtype, shape in inputs
            ]
        )
        outputs = ctypes.create_string_buffer(_TENSOR.size * count)
        with self.lock:
            self._check(self.call("run", function, packed, len(inputs), outputs, count, self._error))
        return [np.asarray(_Output(self._api["free"], *fields)) for fields in _TENSOR.iter_unpack(outputs)]

    def close(self) -> None:
        with self.lock:
            if self._handle is not None:
                self._api["destroy"](self._handle)
                self._handle = None

    __del__ = close

    def __reduce__(self) -> Any:
        raise TypeError("a loaded model cannot be copied or pickled; load it again")


class Record(dict[Any, Any]):
    """Replaces an output of the model's own class. A field can be read as a key, as an attribute or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"no field {name!r}; the fields are {list(self)}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)


_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict, "record": Record}


@functools.cache
def _named_tuple(*fields: str) -> Any:
    return collections.namedtuple("Result", fields, rename=True)


def _collect(tree: Any, given: Any, name: str, leaves: list[Any]) -> None:
    if tree == "tensor":
        leaves.append(given)
    elif "constant" in tree:
        if repr(given) != tree["text"]:
            raise ArgumentError(f"argument '{name}' was fixed at {tree['text']} when built, but got {given!r}")
    else:
        is_in_order = isinstance(given, tuple | list) and len(given) == len(tree["keys"]) and tree["kind"] != "dict"
        items = dict(zip(tree["keys"], given, strict=True)) if is_in_order else given
        if not isinstance(items, Mapping) or items.keys() != set(tree["keys"]):
            raise ArgumentError(f"argument '{name}' must be a {tree['kind']} with the items {tree['keys']}")
        for key, child in zip(tree["keys"], tree["children"], strict=True):
            _collect(child, items[key], f"{name}[{key!r}]", leaves)


def _nested(tree: Any, leaves: Iterator[Any]) -> Any:
    if tree == "tensor":
        return next(leaves)
    if "constant" in tree:
        return float(tree["text"]) if tree["text"] in ("inf", "-inf", "nan") else tree["constant"]
    items = [_nested(child, leaves) for child in tree["children"]]
    if tree["kind"] == "named tuple":
        return _named_tuple(*tree["keys"])(*items)
    is_sequence = tree["kind"] in ("tuple", "list")
    return _CONTAINERS[tree["kind"]](items if is_sequence else zip(tree["keys"], items, strict=True))


def _to_bfloat16(x: np.ndarray) -> np.ndarray:
    bits = np.where(np.isnan(x), np.float32("nan"), x).view(np.uint32).astype(np.uint64)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)


def _from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def _as_input(given: Any, slot: Mapping[str, Any], dtype: np.dtype[Any]) -> np.ndarray:
    """An array must have exactly the dtype. Python's numbers and lists are converted if they are of the same kind."""
    name, wanted = slot["name"], slot["dtype"]
    if slot["is_written"] and not (isinstance(given, np.ndarray) and given.flags.writeable):
        raise ArgumentError(f"the function writes argument '{name}', so it must be a writeable array")
    try:
        array = np.asarray(given)
        if isinstance(given, int | float | complex | list | tuple):
            plain = np.dtype(np.float32) if wanted == "bfloat16" else dtype
            is_of_kind = np.can_cast(array.dtype, plain, "same_kind") or array.dtype.kind + plain.kind == "iu"
            array = np.asarray(given, plain) if is_of_kind or not array.size else array
    except (ValueError, OverflowError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"argument '{name}' is not an array of {wanted}: {error}") from error
    if array.dtype != dtype:
        if array.dtype.name == wanted:  # it has the other byte order, or a type of ml_dtypes
            array = array.astype(dtype) if dtype.name == wanted else array.view(dtype)
        elif wanted == "bfloat16" and array.dtype == np.float32 and not slot["is_written"]:
            array = _to_bfloat16(array)
        else:
            raise ArgumentError(f"argument '{name}' must have dtype {wanted}, but has {array.dtype}")
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


class Function:
    """Called with the arguments of the function that it was built from. Those that were fixed may be left out."""

    def __init__(self, instance: Instance, description: Mapping[str, Any]) -> None:
        self.name, self.inputs, self.outputs = description["name"], description["inputs"], description["outputs"]
        self._instance, self._trees, self._results = instance, dict(description["arguments"]), description["results"]
        self._dtypes = [np.dtype(DTYPES[slot["dtype"]]) for slot in self.inputs]
        self._optional = {slot["name"] for slot in self.inputs if slot["is_optional"]}

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self._trees, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or not given.keys() <= self._trees.keys():
            raise ArgumentError(f"got {len(args)} positional arguments and {list(kwargs)}, but this is {self!r}")
        leaves: list[Any] = []
        for name, tree in self._trees.items():
            if name in given and not (given[name] is None and name in self._optional):
                _collect(tree, given[name], name, leaves)
            elif name not in self._optional and "constant" not in tree:
                raise ArgumentError(f"argument '{name}' is missing; this is {self!r}")
        return leaves

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = self._leaves(args, kwargs)
        arrays = list(map(_as_input, leaves, self.inputs, self._dtypes))
        inputs = [(x.ctypes.data, slot["dtype"], x.shape) for x, slot in zip(arrays, self.inputs, strict=False)]
        results = self._instance.run(self.name.encode(), inputs, len(self.outputs))
        for given, array, slot in zip(leaves, arrays, self.inputs, strict=False):
            if slot["is_written"] and not np.may_share_memory(given, array):
                given[...] = array if given.dtype.name == array.dtype.name else array.view(given.dtype)
        return _nested(self._results, map(_as_output, results, self.outputs))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{x['name']}: {x['type']}" for x in each) for each in (self.inputs, self.outputs))
        return f"{self.name}({inputs}) -> ({outputs})"


def _as_output(array: np.ndarray, slot: Mapping[str, Any]) -> Any:
    return array.item() if slot["is_number"] else _from_bfloat16(array) if slot["dtype"] == "bfloat16" else array


class Model:
    """Calling it calls its only function, or `main`. Each function is an item, and an attribute too."""

    def __init__(self, instance: Instance, functions: Mapping[str, Any]) -> None:
        self._instance, self.functions = instance, dict(functions)
        self._main = next(iter(functions.values())) if len(functions) == 1 else functions.get("main")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._main is None:
            raise ArgumentError(f"the model has several functions; call one of {', '.join(self.functions)}")
        return self._main(*args, **kwargs)

    def __getitem__(self, name: str) -> Any:
        return self.functions[name]

    def __getattribute__(self, name: str) -> Any:
        """The model's own `reset` or `close` comes before ours."""
        own = object.__getattribute__(self, "__dict__")
        functions = {} if name in own else own.get("functions", {})
        return functions[name] if name in functions else object.__getattribute__(self, name)

    def reset(self) -> None:
        """Puts state back to what it was when the model was built. A generator forgets its text."""
        self._instance.call("reset")

    def seed(self, seed: int) -> None:
        self._instance.call("seed", seed % 2**64)

    def close(self) -> None:
        """Ends its threads and frees its memory, as dropping the last reference does."""
        self._instance.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self._instance.close()


def load(threads: int | None = None) -> Model:
    """A new instance, with its own state. By default it has a thread for each core."""
    instance = Instance(os.path.dirname(os.path.abspath(__file__)), threads)
    model = Model(instance, {each["name"]: Function(instance, each) for each in instance.manifest["functions"]})
    model.seed(int.from_bytes(os.urandom(8), "little"))
    return model
