"""A Keras model as one worker's replica."""

from collections.abc import Iterable
from typing import Any

import keras

from kps.collectives.tensors import SEED_STATE
from kps.dealing import setting
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.keras import internals, local_variables
from kps.frontends.keras.backends import native
from kps.frontends.keras.merge_rules import MergeRules
from kps.frontends.keras.normalization import SyncBatchNormalization
from kps.frontends.keras.optimizer import (
    Distributor,
    distributor_of,
    innermost,
    steps_gathered_alone,
)
from kps.frontends.keras.sharded.slots import KerasShards, part_of
from kps.frontends.keras.tables import links
from kps.replica import sync
from kps.replica.interface import History, Layout
from kps.replica.mode import Mode
from kps.runtime import session
from kps.tables import table as tables
from kps.training.strategies import Strategy, mode_of

# A stateful RNN's memory belongs to this worker's sequences.
RNN_STATE = "rnn_state"
_LOCAL_STATE = (SEED_STATE, RNN_STATE)
_NOT_BUILT = (
    "With shard_state, a worker that has no batch still updates its part of each optimizer, but "
    "this one has not built the optimizer that the others use.\n  Call optimizer.build before fit."
)


def replica_of(model: Any) -> "KerasReplica":
    found = hooks.linked(model)
    is_its_own = isinstance(found, KerasReplica) and found.model is model
    return found if is_its_own else hooks.link(model, KerasReplica(model))


class KerasReplica:
    """The `Replica` of `kps.replica.interface`, and the owner of all that kps keeps for a model.

    Attributes:
        loss_logs: By the name of the step.
        has_spread_layers: Whether the workers have compared what its layers hold.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.history, self.merge_rules = model, History(), MergeRules()
        self.runner = native.Runner(model)
        self.loss_logs: dict[str, Any] = {}
        self.has_spread_layers = False
        self._buffers: Any = None

    @property
    def stop(self) -> bool:
        return bool(self.model.stop_training)

    @stop.setter
    def stop(self, value: bool) -> None:
        self.model.stop_training = value

    def layers(self) -> list[Any]:
        return internals.layers_of(self.model)

    def optimizers(self) -> list[Any]:
        """Returns the compiled optimizer, and any that the model or a part holds, as in a GAN."""
        found = []
        for layer in self.layers():
            for held in vars(layer).values():
                items = held.values() if isinstance(held, dict) else held
                for item in items if isinstance(held, dict | list | tuple) else [held]:
                    # A part that was once trained alone keeps an optimizer that is not in use.
                    idle = layer is not self.model and item is getattr(layer, "optimizer", None)
                    if isinstance(item, keras.optimizers.Optimizer) and (
                        not idle or distributor_of(item)
                    ):
                        found.append(item)
        return _unique(found)

    def distributors(self) -> list[Distributor]:
        return [found for each in self.optimizers() if (found := distributor_of(each))]

    def strategies(self) -> list[Strategy]:
        return [distributor.strategy for distributor in self.distributors()]

    def mode(self) -> Mode:
        return mode_of(self)

    def finish_update(self) -> None:
        if found := distributor_of(self.model.optimizer):
            found.strategy.finish()
        if links.any_exists():
            tables.flush()

    def tables(self) -> list[links.KerasTable]:
        return links.tables_in(self.model)

    def trainable_weights(self) -> list[Any]:
        return list(self.model.trainable_weights)

    def weights(self) -> list[Any]:
        weights = (weight for weight in self.model.weights if weight.name not in _LOCAL_STATE)
        shared = [weight for weight in weights if not local_variables.is_apart(weight)]
        return shared + self.buffers()

    def buffers(self) -> list[Any]:
        """Returns the buffers of the torch modules inside the model."""
        if keras.backend.backend() != "torch":
            return []
        from kps.frontends.torch.buffers import Buffers

        self._buffers = self._buffers or Buffers()
        return list(self._buffers.of(self.layers()))

    def optimizer_state(self) -> list[Any]:
        listed = [variable for each in self.optimizers() for variable in each.variables]
        whole = [
            variable
            for variable in _unique(listed + self.unlisted_state())
            if not part_of(variable)
        ]
        return sync.without(whole, self._slots_apart())

    def sharded(self) -> dict[int, KerasShards]:
        found = map(distributor_of, self.optimizers() if session.has_peers() else ())
        return {i: each.updater.shards for i, each in enumerate(found) if each and each.updater}

    def stand_in(self, number: int) -> None:
        for optimizer in self.optimizers():
            updater = getattr(distributor_of(optimizer), "updater", None)
            if updater and updater.shards.is_divided and updater.shards.number == number:
                return updater.stand_in(optimizer)  # type: ignore[no-any-return]
        raise session.current().fail(ConfigError(_NOT_BUILT))

    def retrace(self) -> None:
        self.model.make_train_function(force=True)

    def unlisted_state(self) -> list[Any]:
        """Returns what Keras neither lists nor saves, as with Nadam under loss scaling."""
        optimizers = self.optimizers()
        held = (value for each in optimizers for value in vars(innermost(each)).values())
        listed = [variable for each in optimizers for variable in each.variables]
        return sync.without([value for value in held if isinstance(value, keras.Variable)], listed)

    def _slots_apart(self) -> list[Any]:
        return [s for o in self.optimizers() for s in local_variables.slots_apart(innermost(o))]

    def statistics(self) -> list[Any]:
        """Returns batch normalisation's moving statistics, which each worker gathers alone."""
        if setting.is_on():  # There they are of the whole batch.
            return []
        # Nobody can tell a wrapped model how its state combines, and that is mostly statistics.
        wrappers = keras.layers.JaxLayer, keras.layers.TFSMLayer
        layers = (layer for layer in self.layers() if isinstance(layer, wrappers))
        wrapped = [w for x in layers for w in x.non_trainable_weights if "float" in w.dtype]
        wrapped += [buffer for buffer in self.buffers() if buffer.is_statistic]
        return wrapped + [
            weight
            for layer in self.layers()
            if isinstance(layer, keras.layers.BatchNormalization)
            and not isinstance(layer, SyncBatchNormalization)
            for weight in layer.weights
            if weight is not getattr(layer, "gamma", None)
            and weight is not getattr(layer, "beta", None)
            and not local_variables.is_apart(weight)
        ]

    def synchronize_batch_normalization(self) -> None:
        """Makes `synchronized=True` work, which in Keras needs a distribution strategy."""
        for layer in self.layers():
            if type(layer) is keras.layers.BatchNormalization and layer.synchronized:
                layer.__class__ = SyncBatchNormalization

    def aggregated(self) -> list[Any]:
        """Returns the non-trainable weights that say how the workers' values combine."""
        kinds = ("mean", "sum", "only_first_replica")
        return [w for w in self.weights() if not w.trainable and w.aggregation in kinds]

    def accumulated_batches(self) -> list[int]:
        return [
            int(internals.batches_applied(optimizer).numpy()) % period
            for optimizer in map(innermost, self.optimizers())
            if (period := steps_gathered_alone(optimizer))
            and (found := distributor_of(optimizer))
            and found.strategy.in_step
        ]

    def accumulators(self) -> list[Any]:
        inner = map(innermost, self.optimizers())
        gathering = (each for each in inner if steps_gathered_alone(each) and each.built)
        stores = [store for optimizer in gathering for store in internals.accumulators(optimizer)]
        return sync.without(stores, self._slots_apart())

    def metric_state(self) -> list[Any]:
        return list(self.model.metrics_variables)

    def seeds(self) -> list[Any]:
        own = [variable for variable in self.model.variables if variable.name == SEED_STATE]
        return [*own, *native.seeds(), internals.global_seed()]

    def updates(self) -> int:
        return sum(int(internals.batches_applied(innermost(o)).numpy()) for o in self.optimizers())

    def optimizer_layout(self) -> Layout:
        position = {id(weight): i for i, weight in enumerate(self.model.weights)}
        layout = [
            [position.get(id(v), -1) for v in internals.built_for(innermost(o))]
            for o in self.optimizers()
        ]
        return [known if known and -1 not in known else None for known in layout]

    def build_optimizers(self, layouts: Iterable[Layout]) -> None:
        weights = self.model.weights
        for layout in layouts:
            for optimizer, positions in zip(self.optimizers(), layout, strict=False):
                if positions and not optimizer.built and max(positions) < len(weights):
                    optimizer.build([weights[i] for i in positions])


def has_plain_step(model: Any, name: str = "train_step") -> bool:
    return getattr(getattr(model, name), "__func__", None) is getattr(keras.Model, name)


def _unique(items: Iterable[Any]) -> list[Any]:
    return list({id(item): item for item in items}.values())
