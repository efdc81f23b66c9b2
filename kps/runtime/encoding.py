"""Python objects as bytes. Plain data and arrays travel without pickle."""

import collections
import hashlib
import itertools
import json
import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kps.errors import ConfigError
from kps.runtime import framework_tensors

_MARKER = b"J"
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_LONGEST_INLINE_TEXT = 1 << 16
_MESSAGES: dict[str, Any] = {}

T = TypeVar("T")
Blob = bytes | NDArray[np.uint8]


def message(kind: type[T]) -> type[T]:
    """Lets a named tuple travel, and arrive as itself."""
    _MESSAGES[_tag(kind)] = kind
    return kind


def _tag(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


class _NotPlainError(Exception):
    pass


def dumps(value: Any, *, keeps_tensors: bool = False) -> bytes:
    return b"".join(pieces(value, keeps_tensors=keeps_tensors))


def pieces(value: Any, *, keeps_tensors: bool = False) -> list[bytes | memoryview]:
    head, blobs = split(value, keeps_tensors=keeps_tensors)
    return [head, *map(_view, blobs)]


def digest(value: Any) -> str:
    hashed = hashlib.sha256()
    for piece in pieces(value):
        hashed.update(piece)
    return hashed.hexdigest()


def loads(data: bytes, *, allow_pickle: bool = False) -> Any:
    outline, sizes, end = read_head(data)
    return join(outline, cut(data, end, sizes), allow_pickle=allow_pickle)


def split(value: Any, *, keeps_tensors: bool = False) -> tuple[bytes, list[Blob]]:
    """Returns a head, and the blobs that it refers to, which are mostly the value's own memory.

    The head is a marker, the length of the rest, and JSON: an outline and the blobs' sizes.

    Args:
        keeps_tensors: Whether a framework's tensors are to arrive as such, and not as arrays.
    """
    blobs: list[Blob] = []
    try:
        outline = _to_tree(value, blobs, keeps_tensors)
        text = json.dumps([outline, [len(blob) for blob in blobs]])
    except (_NotPlainError, RecursionError):
        blobs = _pickled(value)
        text = json.dumps([["pickle", type(value).__name__], [len(blob) for blob in blobs]])
    return _MARKER + len(text).to_bytes(8, "little") + text.encode(), blobs


def read_head(data: bytes) -> tuple[Any, list[int], int]:
    """Returns the outline, the blobs' sizes, and where the head ends."""
    end = 9 + int.from_bytes(data[1:9], "little")
    outline, sizes = json.loads(data[9:end])
    return outline, sizes, end


def cut(data: bytes, offset: int, sizes: list[int]) -> list[Blob]:
    """Returns views of the blobs that follow a head."""
    starts = itertools.accumulate(sizes, initial=offset)
    return [np.frombuffer(data, "uint8", n, at) for n, at in zip(sizes, starts, strict=False)]


def join(outline: Any, blobs: Sequence[Blob], *, allow_pickle: bool = False) -> Any:
    """Returns the value that was split. Its arrays take over the memory of writable blobs."""
    match outline:
        case ["pickle", _] if allow_pickle:
            return pickle.loads(_view(blobs[0]), buffers=map(_writable, blobs[1:]))
        case ["pickle", kind]:
            raise ConfigError(
                f"This {kind} is or holds something other than plain data and arrays. "
                "Pass allow_pickle=True if you trust every machine that can reach the job."
            )
    return _from_tree(outline, blobs)


def to_array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    # np.asarray alone fails on a scalar bfloat16 tensor.
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def _pickled(value: Any) -> list[Blob]:
    apart: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(value, 5, buffer_callback=apart.append)
    if any(buffer.raw().readonly for buffer in apart):  # It would arrive read-only too.
        return [pickle.dumps(value, 4)]
    return [rest, *(np.frombuffer(buffer.raw(), "uint8") for buffer in apart)]


def _view(blob: Blob) -> memoryview:
    return np.frombuffer(blob, "uint8").data


def _writable(blob: Blob) -> NDArray[np.uint8]:
    return np.require(np.frombuffer(blob, "uint8"), requirements="W")


def _to_tree(value: Any, blobs: list[Blob], keeps_tensors: bool) -> Any:
    def branch(tag: str, items: Any) -> list[Any]:
        return [tag, *(_to_tree(item, blobs, keeps_tensors) for item in items)]

    kind = type(value)
    if kind is str and len(value) > _LONGEST_INLINE_TEXT:
        blobs.append(value.encode(errors="surrogatepass"))
        return ["str", len(blobs) - 1]
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _COLLECTIONS.values():
        return branch(kind.__name__, value)
    if _tag(kind) in _MESSAGES:
        return branch(_tag(kind), value)
    if kind is dict:
        return branch("dict", value.items())
    if kind is collections.OrderedDict:  # A torch state dict has its versions in an attribute.
        return branch("ordered", [[*value.items()], vars(value)])
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind is bytes:
        blobs.append(value)
        return ["bytes", len(blobs) - 1]
    if keeps_tensors and (parts := framework_tensors.taken_apart(value)):
        return branch("tensor", parts)
    is_tensor = hasattr(value, "numpy") or hasattr(value, "block_until_ready")
    if kind is np.ndarray or isinstance(value, np.generic) or is_tensor:
        array = to_array(value)
        if array.dtype.hasobject or array.dtype.names:
            raise _NotPlainError
        blobs.append(np.ravel(array).view("uint8"))
        # bfloat16 and its kin have no type string of their own.
        dtype = array.dtype.str if array.dtype.type.__module__ == "numpy" else array.dtype.name
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return [tag, len(blobs) - 1, dtype, array.shape]
    raise _NotPlainError


def _from_tree(tree: Any, blobs: Sequence[Blob]) -> Any:
    match tree:
        case ["bytes", blob]:
            return bytes(blobs[blob])
        case ["str", blob]:
            return str(_view(blobs[blob]), errors="surrogatepass")
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["array" | "scalar" as tag, blob, dtype, shape]:
            array = np.frombuffer(_writable(blobs[blob]), dtype).reshape(shape)
            return array if tag == "array" else array[()]
        case ["tensor", *parts]:
            return framework_tensors.put_together(*(_from_tree(part, blobs) for part in parts))
        case ["ordered", items, attributes]:
            ordered = collections.OrderedDict(_from_tree(items, blobs))
            vars(ordered).update(_from_tree(attributes, blobs))
            return ordered
        case [tag, *items]:
            make = dict if tag == "dict" else _COLLECTIONS.get(tag) or _MESSAGES[tag]._make
            return make(_from_tree(item, blobs) for item in items)
    return tree
