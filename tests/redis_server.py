"""A real Redis on a free loopback port, which a test can pause, kill, restart and empty."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import time
from urllib.parse import quote, urlencode

import pytest
import redis

# A port is not bound until its server starts, so none is handed out twice, here or by another xdist worker.
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
OWN_PORTS = range(12_000 + WORKER, 29_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
PORTS = itertools.cycle(random.SystemRandom().sample(OWN_PORTS, len(OWN_PORTS)))


def free_port():
    """From below the ports that connections are given, so that it stays free while a server restarts."""
    while True:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", next(PORTS)))
            return probe.getsockname()[1]


@contextlib.contextmanager
def closed_port():
    """A port that refuses connections, and that nobody else can take."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class RedisServer:
    """Use as a context manager. `tls` is the paths (CA, certificate, key) of a TLS-only server."""

    def __init__(self, password="", tls=None):
        self.password, self.tls = password, tls
        self.port = free_port()
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    @property
    def url(self):
        login = f":{quote(self.password, safe='')}@" if self.password else ""
        if self.tls:
            return f"rediss://{login}127.0.0.1:{self.port}/0?{urlencode({'ssl_ca_certs': self.tls[0]})}"
        return f"redis://{login}127.0.0.1:{self.port}/0"

    def client(self):
        return redis.Redis.from_url(self.url, socket_timeout=10)

    def start(self):
        """Start empty, on the same port as before."""
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if not program:
            pytest.skip("needs redis-server or valkey-server on PATH")
        options = {"bind": "127.0.0.1", "port": self.port, "save": "", "requirepass": self.password}
        if self.tls:
            options |= dict(zip(("tls-ca-cert-file", "tls-cert-file", "tls-key-file"), self.tls, strict=True))
            options |= {"port": 0, "tls-port": self.port, "tls-auth-clients": "no"}
        arguments = [str(part) for name, value in options.items() for part in (f"--{name}", value)]
        self.process = subprocess.Popen(
            [program, *arguments], stdout=subprocess.DEVNULL, env=os.environ | {"LC_ALL": "C"}
        )
        deadline = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                socket.create_connection(("127.0.0.1", self.port), timeout=1).close()
                return self
            except OSError:
                time.sleep(0.01)
        self.kill()
        raise RuntimeError(f"{program} did not start on port {self.port}.")

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def flush(self):
        with self.client() as client:
            client.flushall()

    def keys(self):
        with self.client() as client:
            return sorted(key.decode() for key in client.scan_iter())
