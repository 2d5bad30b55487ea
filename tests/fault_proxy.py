"""A loopback proxy that adds latency, a bandwidth cap and faults. It forwards requests unchanged, Host
header included, so those signed for its address stay valid."""

import contextlib
import http.client
import multiprocessing
import random
import select
import socket
import struct
import threading
import time
from collections import Counter, deque
from multiprocessing.managers import BaseManager
from urllib.parse import urlsplit

from tests.http_server import Handler, Server

CHUNK = 1 << 16
RANDOM_FAULTS = (503, 500, 429, "reset", "stall", "drop at 40%", "stall at 40%")


class FaultProxy:
    """A fault is an HTTP status (200 passes the request on), "reset", "stall", "drop at N%" or "stall at N%".

    A stall lasts until the client hangs up.
    """

    def __init__(self, upstream, **settings):
        self.upstream = urlsplit(upstream).netloc
        self._lock = threading.Lock()
        self._script = deque()
        self._link_free_at = 0.0
        self.configure(**settings)
        self.reset_counts()
        self._server = Server(ProxyHandler)
        self._server.proxy = self

    def address(self):
        return self._server.url

    def stop(self):
        self._server.stop()

    def configure(self, *, latency=0.0, bandwidth=None, fault_rate=0.0, faults=RANDOM_FAULTS, seed=0):
        """Replace all settings: seconds added to each request, and bytes a second across connections."""
        self.latency, self._bandwidth = latency, bandwidth
        self._fault_rate, self._faults, self._random = fault_rate, faults, random.Random(seed)

    def script(self, *faults):
        """What the next requests meet, one each."""
        self._script = deque(faults)

    def reset_counts(self):
        self._requests, self._bytes, self._injected = Counter(), Counter(), 0

    def requests(self, suffix=""):
        """Requests for paths that end in `suffix`."""
        return self._total(self._requests, suffix)

    def bytes_sent(self, suffix=""):
        """Body bytes sent to clients for paths that end in `suffix`."""
        return self._total(self._bytes, suffix)

    def faults_injected(self):
        return self._injected

    def _total(self, counts, suffix):
        with self._lock:
            return sum(count for path, count in counts.items() if path.endswith(suffix))

    def _admit(self, path):
        with self._lock:
            self._requests[path] += 1
            if self._script:
                fault = self._script.popleft()
            else:
                fault = self._random.choice(self._faults) if self._random.random() < self._fault_rate else 200
            self._injected += fault != 200
            return fault

    def _carry(self, path, size):
        with self._lock:
            self._bytes[path] += size
            if not self._bandwidth:
                return
            # A little credit makes up for sleeps that overrun.
            self._link_free_at = max(self._link_free_at, time.monotonic() - 0.005) + size / self._bandwidth
            due = self._link_free_at
        time.sleep(max(due - time.monotonic(), 0))


class ProxyHandler(Handler):
    def handle(self):
        with contextlib.closing(http.client.HTTPConnection(self.server.proxy.upstream)) as self.upstream:
            super().handle()

    def forward(self):
        proxy, path = self.server.proxy, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        fault = proxy._admit(path)
        time.sleep(proxy.latency)
        if fault in ("reset", "stall"):
            return self.break_off(fault)
        if isinstance(fault, int) and fault != 200:
            return self.send_error(fault)

        reply = self.ask_upstream(body)
        pieces, length = iter(lambda: reply.read(CHUNK), b""), reply.length
        headers = [header for header in reply.getheaders() if header[0].lower() != "transfer-encoding"]
        if length is None:
            pieces = [reply.read()]
            length = len(pieces[0])
            headers.append(("Content-Length", length))
        self.send_response_only(reply.status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()

        left = length if fault == 200 else length * int(fault.split()[-1].rstrip("%")) // 100
        for piece in pieces:
            piece = piece[:left]
            proxy._carry(path, len(piece))
            self.wfile.write(piece)
            left -= len(piece)
            if fault != 200 and not left:
                break
        if fault != 200:
            self.break_off(fault.split()[0])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def ask_upstream(self, body):
        if self.upstream.sock and select.select([self.upstream.sock], [], [], 0)[0]:
            self.upstream.close()  # the server has closed this idle connection
        self.upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for header in self.headers.items():
            self.upstream.putheader(*header)
        self.upstream.endheaders(body)
        return self.upstream.getresponse()

    def break_off(self, how):
        self.close_connection = True
        if how == "stall":
            self.rfile.read(1)
        elif how == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()


class Manager(BaseManager):
    pass


Manager.register("FaultProxy", FaultProxy)


@contextlib.contextmanager
def fault_proxy(upstream, *, own_process=False, **settings):
    """Yield a FaultProxy with its `url`. In its own process, it adds nothing to the caller's CPU time."""
    with contextlib.ExitStack() as stack:
        make = FaultProxy
        if own_process:
            make = stack.enter_context(Manager(ctx=multiprocessing.get_context("spawn"))).FaultProxy
        proxy = make(upstream, **settings)
        stack.callback(proxy.stop)
        proxy.url = proxy.address()
        yield proxy
