"""`import kps.compat.horovod as hvd` replaces `horovod.tensorflow` and its `keras`."""

from typing import TYPE_CHECKING, NoReturn

from kps.compat._shared import lazy_names
from kps.errors import ConfigError

if TYPE_CHECKING:
    from kps.compat.horovod._tensorflow import *  # noqa: F403
else:
    __getattr__, __dir__ = lazy_names(f"{__name__}._tensorflow")


def run(*_: object, **__: object) -> NoReturn:
    raise ConfigError(
        "kps has no horovod.run. Use kps.launch(function, workers=N), or start the script with "
        "`kps run -n N`."
    )
