"""`mode="local"`: a step involves only its host. `kps.local` does the rest, between steps."""

import dataclasses
from collections.abc import Sequence

from kps.collectives.backend import Backend
from kps.collectives.gradients import scaled
from kps.engine.codecs import UNCOMPRESSED
from kps.errors import ConfigError
from kps.local import host
from kps.local.rounds import Method, Rounds
from kps.replica.interface import Variable
from kps.runtime import session
from kps.runtime.groups import THIS_HOST
from kps.training.strategies.base import Update
from kps.training.strategies.synchronous import Synchronous

_NO_OVERLAP = 'overlap="forward" is off: in local mode, all steps run beside the exchanges already.'
UNATTENDED = (
    'mode="local" acts between the steps, so in Keras it needs fit with '
    "kps.callbacks.BroadcastGlobalVariablesCallback.\n  Pass that, or use the default mode."
)


class Local(Synchronous):
    in_step = False
    method: Method

    def __init__(self, backend: Backend, method: Method, wants_overlap: bool) -> None:
        within = dataclasses.replace(method.options, group=THIS_HOST, codec=UNCOMPRESSED)
        super().__init__(backend, within)
        self.method, self._wants_overlap = method, wants_overlap
        self._rounds: Rounds | None = None
        self._is_attended = False

    @property
    def is_synchronous(self) -> bool:
        return host.may_be_shared()

    def attend(self, attends: bool = True) -> None:
        self._is_attended = attends
        if self._wants_overlap:
            session.warn_once(_NO_OVERLAP)

    def rounds(self, variables: Sequence[Variable]) -> Rounds:
        """The outer optimizer's state lasts for as long as the same variables are trained."""
        if not self._rounds or list(map(id, variables)) != list(map(id, self._rounds.variables)):
            self._rounds = Rounds(self.backend, variables, self.method)
        return self._rounds

    def apply(self, update: Update) -> None:
        if not self._is_attended:
            raise ConfigError(UNATTENDED)
        if self.is_synchronous:
            return super().apply(update)
        update.apply(scaled(self.backend, update.gradients, self.options.scale))
