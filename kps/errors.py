"""The errors that kps raises."""


class KpsError(RuntimeError):
    """Base class of all kps errors."""


class ConfigError(KpsError):
    """The launch environment, a setting or the installation is wrong."""


class MismatchError(KpsError):
    """The workers disagree: on a tensor, a model or the order of their calls."""


class PeerLostError(KpsError):
    """Another task died, froze, was cut off or left too early."""


class DeadlineError(KpsError):
    """A task did not start, or did not reach an exchange, in time."""


class TerminatedError(KpsError):
    """The job has stopped on a SIGTERM. Users see exit status 143, and not this class."""


# Tracebacks then show the names that users import.
for _class in (KpsError, ConfigError, MismatchError, PeerLostError, DeadlineError):
    _class.__module__ = "kps"
