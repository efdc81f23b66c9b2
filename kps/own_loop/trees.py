"""Nested state as named leaves and an outline, which can be copied, sent and saved with no pickle.

Classes do not travel. They are taken from the state that the leaves are put back into.
"""

import copy
import enum
import sys
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kps.engine.arrays import Array
from kps.owners.state import Slot
from kps.runtime import encoding

_PLAIN = (type(None), bool, int, float, str)


@encoding.message
class Flat(NamedTuple):
    """The outline is JSON. docs/formats.md describes it."""

    outline: Any
    leaves: dict[str, Any]


class Apart(NamedTuple):
    """Stands for a slot of a torch optimizer's sharded state, in a checkpoint's tree."""

    place: int
    slot: Slot


def flattened(tree: Any) -> Flat:
    """The leaves are the tree's own. Sharded ones are only in the outline."""
    leaves: dict[str, Any] = {}
    outline = _outline(tree, "", leaves)
    return Flat(outline, {name: leaf for name, leaf in leaves.items() if not _is_sharded(leaf)})


def sharded_in(tree: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    _outline(tree, "", leaves)
    return {name: leaf for name, leaf in leaves.items() if _is_sharded(leaf)}


def rebuilt(flat: Flat, like: Any) -> Any:
    """Returns a tree with copies of the leaves, which may be as `portable` has made them."""
    return _rebuilt(flat.outline, "", flat.leaves, like)


def copied(flat: Flat, spare: Flat | None = None) -> Flat:
    """It may overwrite the leaves of `spare`, which saves asking the system for their memory."""
    old = spare.leaves if spare else {}
    return Flat(flat.outline, {name: _copy(x, old.get(name)) for name, x in flat.leaves.items()})


def portable(flat: Flat) -> Flat:
    """With NumPy's arrays, which may share the leaves' memory."""
    return Flat(flat.outline, {name: _as_numpy(leaf) for name, leaf in flat.leaves.items()})


def checksums(flat: Flat) -> dict[str, Any]:
    """Takes a portable tree."""
    return {
        name: (leaf.shape, zlib.crc32(np.ravel(leaf).view("uint8").data))
        if isinstance(leaf, np.ndarray)
        else repr(leaf)
        for name, leaf in flat.leaves.items()
    }


def as_numbers(leaf: Any) -> Array:
    """Returns a tree's own leaf in a dtype that NumPy can compute with."""
    if _is_torch(leaf):
        leaf = leaf.detach().cpu()
        return np.asarray(leaf.float() if _dtype_of(leaf) not in np.sctypeDict else leaf)
    return np.asarray(_key_data(leaf))


def _outline(value: Any, name: str, leaves: dict[str, Any]) -> Any:
    def below(key: object, item: Any) -> Any:
        return _outline(item, f"{name}/{key}".lstrip("/"), leaves)

    jax = sys.modules.get("jax")
    if _is_sharded(value):
        leaves[name], dtype = value, value.slot.dtype
        if not isinstance(value, Apart):
            return ["jax", dtype]
        return ["numpy", "int64"] if dtype == "count" else ["torch", dtype]
    if _is_torch(value) and value.is_sparse:
        merged = value.coalesce()
        return ["sparse", list(value.shape), below(0, merged.indices()), below(1, merged.values())]
    if _is_torch(value) or type(value) in _PLAIN or isinstance(value, np.ndarray | np.generic):
        leaves[name] = value
        if type(value) in _PLAIN:
            return ["plain"]
        return ["torch" if _is_torch(value) else "numpy", _dtype_of(value)]
    if jax and isinstance(value, jax.Array):
        leaves[name] = data = _key_data(value)
        return ["jax", _dtype_of(data)] if data is value else ["key"]
    if isinstance(value, dict) and all(type(key) in _PLAIN for key in value):
        return ["dict", [[key, below(key, item)] for key, item in value.items()]]
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, [below(i, item) for i, item in enumerate(value)]]
    if jax and not jax.tree_util.all_leaves([value]):
        return [
            "pytree",
            [below(i, leaf) for i, leaf in enumerate(jax.tree.leaves(value, _is_sharded))],
        ]
    is_fixed = callable(value) or isinstance(value, enum.Enum) or type(value).__module__ == "torch"
    if is_fixed and not hasattr(value, "get_state") and not hasattr(value, "state_dict"):
        return ["constant"]
    raise TypeError(
        f"The state of kps.Loop may hold only numbers, strings and arrays, but {name} is a "
        f"{type(value).__name__}."
    )


def _rebuilt(outline: Any, name: str, leaves: Mapping[str, Any], like: Any) -> Any:
    def below(key: Any, node: Any, own: Any = like) -> Any:
        is_there = key in own if isinstance(own, dict) else isinstance(own, list | tuple)
        is_there = is_there and (isinstance(own, dict) or key in range(len(own)))
        return _rebuilt(node, f"{name}/{key}".lstrip("/"), leaves, own[key] if is_there else None)

    match outline:
        case ["constant"]:
            return like
        case ["plain"]:
            return leaves[name]
        case ["dict", items]:
            made = copy.copy(like) if isinstance(like, dict) else {}
            made.clear()
            for key, node in items:
                made[key] = below(key, node)
            return made
        case ["list" | "tuple" as kind, nodes]:
            items = [below(i, node) for i, node in enumerate(nodes)]
            return items if kind == "list" else getattr(like, "_make", tuple)(items)
        case ["pytree", nodes]:
            own, structure = sys.modules["jax"].tree.flatten(like, _is_sharded)
            if len(own) != len(nodes):
                raise ValueError(f"its {name} has {len(nodes)} arrays, and not {len(own)}")
            return structure.unflatten([below(i, node, own) for i, node in enumerate(nodes)])
        case ["sparse", shape, *nodes]:
            parts = (below(i, node) for i, node in enumerate(nodes))
            return sys.modules["torch"].sparse_coo_tensor(*parts, shape, check_invariants=True)
        case ["key"]:
            jax = sys.modules["jax"]
            kind = None if like is None else jax.random.key_impl(like)
            return jax.random.wrap_key_data(jax.numpy.array(leaves[name]), impl=kind)
    if _is_sharded(like):
        return like.refilled(leaves[name]().view(outline[1])) if name in leaves else like
    if callable(leaves[name]):  # An optimizer takes its part of one at a time.
        return lambda: _array(leaves[name](), *outline)
    return _array(leaves[name], *outline)


def _array(leaf: Any, framework: str, dtype: str) -> Any:
    if framework not in sys.modules:
        raise ValueError(f"it has arrays of {framework}, which the script does not use")
    if not isinstance(leaf, np.ndarray):
        return _copy(leaf, None)
    if framework == "torch":
        torch = sys.modules["torch"]
        return torch.from_numpy(leaf.copy()).view(getattr(torch, dtype))
    return (sys.modules["jax"].numpy if framework == "jax" else np).array(leaf.view(dtype))


def _copy(leaf: Any, spare: Any) -> Any:
    if not _is_torch(leaf):
        return leaf if type(leaf) in _PLAIN else leaf.copy()
    forms = ((x.shape, x.dtype, x.device, x.is_inference()) for x in (leaf, spare) if _is_torch(x))
    if next(forms) == next(forms, None) and not spare.is_inference():
        return spare.copy_(leaf.detach())
    return leaf.detach().clone()


def _as_numpy(leaf: Any) -> Any:
    """A dtype that NumPy lacks, such as bfloat16, becomes the integers of its size."""
    if type(leaf) in _PLAIN:
        return leaf
    if _is_torch(leaf):
        leaf = leaf.detach().cpu()
        if leaf.is_floating_point() and not _dtype_of(leaf).removeprefix("float").isdecimal():
            leaf = leaf.view(getattr(sys.modules["torch"], f"int{8 * leaf.itemsize}"))
    array = encoding.to_array(leaf)
    return array if array.dtype.type.__module__ == "numpy" else array.view(f"i{array.itemsize}")


def _key_data(leaf: Any) -> Any:
    jax = sys.modules.get("jax")
    is_key = (
        jax
        and isinstance(leaf, jax.Array)
        and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    )
    return jax.random.key_data(leaf) if jax and is_key else leaf


def _dtype_of(leaf: Any) -> str:
    return str(leaf.dtype).removeprefix("torch.")


def _is_sharded(value: Any) -> bool:
    return isinstance(value, Apart) or getattr(type(value), "is_sharded", False) is True


def _is_torch(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)
