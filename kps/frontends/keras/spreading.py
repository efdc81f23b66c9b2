"""Gives every worker the root's model: its variables, and what its layers hold besides."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras

from kps.collectives import tensors
from kps.collectives.backend import backend_for, flatten, not_rewritten
from kps.collectives.identity import ByIdentity
from kps.collectives.objects import survey
from kps.errors import MismatchError
from kps.frontends import all_layers
from kps.frontends.keras import internals, layer_state, preprocessing
from kps.frontends.keras.replica import replica_of
from kps.frontends.keras.tables import links
from kps.log import logger
from kps.runtime import encoding, session
from kps.runtime.groups import EVERYONE, Group
from kps.tables import agreement
from kps.tables.table import Identity

_FUNCTIONS = ("train_function", "test_function", "predict_function")
# By the first of some variables, and then by all: a weak reference to their layer, or None.
_owners: ByIdentity[dict[tuple[int, ...], Any]] = ByIdentity()


@encoding.message
class _Report(NamedTuple):
    digests: dict[str, str]
    is_known: bool  # Whether this model has been compared before.
    outside: preprocessing.Digests
    is_built: bool
    tables: list[Identity]


@not_rewritten
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int = 0,
    *,
    name: str | None = None,
    group: Group | None = None,
) -> None:
    """Implements `kps.broadcast_variables` for Keras and TensorFlow."""
    listed = flatten([variables if hasattr(variables, "assign") else list(variables)])[0]
    tensors.broadcast_variables(listed, root_rank, name=name, group=group)
    if (
        not backend_for(listed).is_tracing()
        and session.has_peers()
        and any(map(_is_weight, listed))
    ):
        owner = _owner_of(listed)
        spread_layer_state(owner, root_rank, name or "", group or EVERYONE)
        if owner and any(
            isinstance(x, keras.layers.Normalization) for x in internals.layers_of(owner)
        ):
            forget_traces(owner)  # They may be from before that layer read its variables.


def spread_layer_state(model: Any, root: int, name: str = "", group: Group = EVERYONE) -> bool:
    """Takes the root's state where it differs, or refuses it by name. `model` may be None.

    Returns:
        Whether some worker has layers that are not built yet, and so may come to hold more.
    """
    layers = internals.layers_of(model) if model else []
    pieces = layer_state.pieces_of(layers)
    own = {key: layer_state.digest(piece) for key, piece in pieces.items()}
    is_known = bool(model) and replica_of(model).has_spread_layers
    outsiders = preprocessing.Outsiders(layers) if model and not is_known else None
    outside = outsiders.digests() if outsiders else {}
    tables, is_built = links.tables_among(layers), all(layer.built for layer in layers)
    report = _Report(own, is_known, outside, is_built, [table.identity for table in tables])
    reports = survey("the comparison of layers", report, name, group)
    agreement.adopt_all(tables, {rank: t.tables for rank, t in reports.items()}, root, name)
    wanted = reports[root].digests
    if outsiders:
        outsiders.check(reports[root].outside, root)
    # After the first comparison, a layer's attributes may hold a worker's own notes.
    if all(theirs.is_known for theirs in reports.values()):
        wanted = {k: v for k, v in wanted.items() if not isinstance(pieces.get(k), _Attribute)}
    differing = [
        k for k in wanted if any(t.digests.get(k, wanted[k]) != wanted[k] for t in reports.values())
    ]
    values: dict[str, Any] = {}
    if differing:
        sent = {key: pieces[key].read() for key in differing} if session.rank() == root else {}
        values = survey("the root's layers", sent, name, group)[root]
    # A newcomer is told what the first workers had, so it may differ where nothing was sent.
    for key in (key for key in wanted if own.get(key, wanted[key]) != wanted[key]):
        _take(pieces[key], values.get(key), root, was_set=bool(own[key]))
        forget_traces(model)
    unbuilt = not all(theirs.is_built for theirs in reports.values())
    if model and not unbuilt:
        replica_of(model).has_spread_layers = True
    return unbuilt


def forget_traces(model: Any) -> None:
    """Has Keras trace the model's functions again, since traces hold tables and constants."""
    for layer in internals.layers_of(model):
        for name in _FUNCTIONS if isinstance(layer, keras.Model) else ():
            if getattr(layer, name) is not None:
                getattr(layer, f"make_{name}")(force=True)


_Attribute = layer_state.Attribute


def _take(piece: layer_state.Piece, value: Any, root: int, was_set: bool) -> None:
    difference = f"Rank {session.rank()} and rank {root} differ in the {piece.name}"
    if isinstance(piece, _Attribute) and piece.is_number:
        # The root's is not taken, since the layer may have used its own already.
        raise session.current().fail(MismatchError(f"{difference}.\n  {piece.advice}"))
    try:
        if value is None:
            raise ValueError("the root has none to give")
        piece.write(value)
    except (ValueError, RuntimeError) as error:
        reason = str(error).split(". ")[0].rstrip(".")
        problem = f"{difference}, and the root's cannot be taken: {reason}.\n  {piece.advice}"
        raise session.current().fail(MismatchError(problem)) from error
    if was_set:
        logger.warning("%s, so the root's is taken. %s", difference, piece.advice)


def _is_weight(variable: Any) -> bool:
    return isinstance(variable, keras.Variable)


def _owner_of(variables: Sequence[Any]) -> Any:
    """Returns the largest layer whose weights are all among these variables, or None."""
    key = tuple(map(id, variables))
    known = _owners.setdefault(next(filter(_is_weight, variables)), {})
    if key not in known:
        given = set(key)
        layers = list(all_layers.by_id.values())
        whole = [x for x in layers if vars(x).get("built") and {*map(id, x.weights)} <= given]
        sized = {(len(x.weights), len(internals.layers_of(x))): x for x in whole if x.weights}
        known[key] = weakref.ref(sized[max(sized)]) if sized else None
    return known[key] and known[key]()
