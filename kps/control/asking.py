"""How `kps status` gets an answer from any one task of a job."""

import contextlib
import functools
import itertools
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import zmq

from kps.cluster.tasks import Address
from kps.control import messages, network, status_server
from kps.control.keys import Keys, Trust
from kps.control.messages import Answer, Ask, Message, Refuse
from kps.errors import ConfigError, DeadlineError

_DEADLINE_SECONDS = 8.0
_TURN_SECONDS = 0.5  # After this long, the next task is asked.
_REPEAT_SECONDS = 0.03

_Source = Callable[[], Message | None]


def ask(signs: Sequence[status_server.Sign], addresses: Sequence[Address], keys: Keys) -> str:
    """Returns a picture of the job as JSON. Tasks on this host are asked first.

    Raises:
        ConfigError: No task listens, or the secret was refused.
        DeadlineError: None answered.
    """
    deadline = time.monotonic() + _DEADLINE_SECONDS
    found: dict[Address, str] = {}
    with zmq.Context() as context, contextlib.ExitStack() as lines:

        def sources() -> Iterator[_Source]:
            yield from (functools.partial(_ask_here, sign, keys) for sign in signs)
            with ThreadPoolExecutor(32) as pool:
                found.update(zip(addresses, pool.map(network.diagnose, addresses), strict=True))
            for address in (address for address in found if found[address] == network.RUNNING):
                line = lines.enter_context(dial(context, address, keys))
                yield functools.partial(_ask_there, line)

        for source in itertools.cycle(sources()):
            while time.monotonic() < deadline and (reply := source()):
                if isinstance(reply, Refuse):
                    raise ConfigError(f"The job does not show its status: {reply.why}.")
                if isinstance(reply, Answer) and reply.picture:
                    return reply.picture
                time.sleep(_REPEAT_SECONDS)
            if time.monotonic() >= deadline:
                raise DeadlineError(
                    f"No task of the job answered in {_DEADLINE_SECONDS:.0f} s.\n  Check that "
                    "KPS_SECRET is the job's. If it is, the tasks that were asked are frozen, or "
                    "in a call that holds the GIL."
                )
            time.sleep(_REPEAT_SECONDS)
    tried = ", ".join(f"{address} ({why})" for address, why in list(found.items())[:4])
    advice = "Either the job is not running, or that is not the address of one of its tasks."
    if keys.trust is not Trust.CHOSEN:
        advice += (
            " Or it has no KPS_SECRET, and so keeps no port open: then run `kps status` on one of "
            "its hosts, as the user who started it."
        )
    raise ConfigError(f"No task of the job listens. Tried: {tried}.\n  {advice}")


def _ask_here(sign: status_server.Sign, keys: Keys) -> Message | None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TURN_SECONDS)
        connection.connect(f"\0{sign.name}")
        if network.is_own_user(connection):
            connection.sendall(messages.encode(Ask(keys.for_status())))
            with connection.makefile("rb") as reply:
                return messages.decode(reply.read(messages.MAX_BYTES))
    return None


def dial(context: zmq.Context[zmq.Socket[bytes]], to: Address, keys: Keys) -> zmq.Socket[bytes]:
    line = context.socket(zmq.DEALER)
    line.setsockopt(zmq.LINGER, 0)
    line.setsockopt(zmq.IPV6, 1)
    line.setsockopt(zmq.MAXMSGSIZE, messages.MAX_BYTES)
    keys.protect_dialler(line)
    line.connect(f"tcp://{Address(network.resolve(to.host) or to.host, to.port)}")
    return line


def _ask_there(line: zmq.Socket[bytes]) -> Message | None:
    with contextlib.suppress(zmq.Again):
        line.send(messages.encode(Ask()), zmq.DONTWAIT)
    return messages.decode(line.recv()) if line.poll(int(1000 * _TURN_SECONDS)) else None
