"""Serves the picture of the job to Prometheus."""

import errno
import hmac
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kps.control import network
from kps.control.keys import Keys, Trust
from kps.errors import ConfigError
from kps.status.picture import Picture

_POLL_SECONDS = 0.1
_REFUSAL = (
    "Only the job's own user on its own host needs no token. Start the job with a KPS_SECRET, and "
    "send what `kps status --metrics-token` prints as a bearer token"
)


class _Collector(Collector):
    def __init__(self, look: Callable[[], Picture]) -> None:
        self._look = look

    def collect(self) -> Iterator[Metric]:
        picture, task = self._look(), ["task", "host"]
        yield GaugeMetricFamily(
            "kps_running", "0 while the job starts or regroups.", picture.state == "running"
        )
        if picture.generation:
            yield CounterMetricFamily(
                "kps_regroupings", "Changes of membership.", picture.generation - 1
            )
        up = GaugeMetricFamily("kps_task_up", "Whether the task answers.", labels=["task"])
        steps = CounterMetricFamily("kps_steps", "Updates since the job began.", labels=task)
        rate = GaugeMetricFamily("kps_step_rate_hertz", "Recent steps a second.", labels=task)
        share = GaugeMetricFamily("kps_waiting_ratio", "Recent share of time waiting.", labels=task)
        awaited = GaugeMetricFamily(
            "kps_awaited_seconds", "For how long others have waited for the task.", labels=["task"]
        )
        waiting = GaugeMetricFamily(
            "kps_waiting_seconds", "For how long the task has waited for others.", labels=["task"]
        )
        longest: dict[str, float] = {}
        for each in picture.tasks:
            for late in each.waits_for:
                longest[late] = max(longest.get(late, 0), each.waited_seconds or 0)
        for each in picture.tasks:
            up.add_metric([each.task], each.state != "silent")
            if each.rank is not None:
                awaited.add_metric([each.task], longest.get(each.task, 0))
                waiting.add_metric([each.task], each.waited_seconds or 0)
            if each.host and each.step is not None:
                steps.add_metric([each.task, each.host], each.step)
                rate.add_metric([each.task, each.host], each.steps_per_second or 0)
                share.add_metric([each.task, each.host], each.waiting_share or 0)
        yield from (up, steps, rate, share, awaited, waiting)


class _Handler(WSGIRequestHandler):
    server: "_Server"
    timeout = 5

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        if not (is_allowed := self._is_allowed()):
            self.send_error(HTTPStatus.FORBIDDEN, explain=_REFUSAL)
        return is_allowed

    def _is_allowed(self) -> bool:
        keys, given = self.server.keys, self.headers.get("Authorization", "")
        token = keys.for_metrics()
        if token and given.isascii() and hmac.compare_digest(given, f"Bearer {token}"):
            return True
        return keys.trust is Trust.OPEN or network.comes_from_own_user(self.connection)

    def log_message(self, format: str, *args: object) -> None:
        pass


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, ip: str, port: int, keys: Keys) -> None:
        self.address_family, self.keys = network.family_of(ip), keys
        super().__init__((ip, port), _Handler)

    def handle_error(self, request: object, client_address: object) -> None:
        """A stranger's silence or junk does not belong in the job's log."""


class Exporter:
    """Of a job's processes on one host, whichever comes first serves. Another takes over later."""

    def __init__(
        self, job: str, ip: str, port: int, look: Callable[[], Picture], keys: Keys
    ) -> None:
        self._keys = keys
        self._name, self._address = f"\0kps metrics {job} {port}", (ip, port)
        self._registry = CollectorRegistry()
        self._registry.register(_Collector(look))
        self._claim = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._server: _Server | None = None

    def serve_if_nobody_does(self) -> None:
        if self._server:
            return
        try:
            if not self._claim.getsockname():
                self._claim.bind(self._name)
        except OSError:
            return
        port = self._address[1]
        try:
            self._server = _Server(*self._address, self._keys)
        except OSError as error:
            held = (
                f" It is held by {network.holder_of(port)}."
                if error.errno == errno.EADDRINUSE
                else ""
            )
            raise ConfigError(
                f"KPS_METRICS_PORT is {port}, but kps cannot listen there: {error.strerror}.{held}"
                "\n  Choose another port."
            ) from None
        self._server.set_app(make_wsgi_app(self._registry))
        threading.Thread(
            target=self._server.serve_forever, args=[_POLL_SECONDS], name="kps-metrics", daemon=True
        ).start()

    def close(self, forked: bool = False) -> None:
        if self._server and not forked:
            self._server.shutdown()
        if self._server:
            self._server.socket.close()
        self._claim.close()
