"""Real services as separate processes on loopback, for tests.

    with Fleet(folder, prefill=1, decode=2, kv_cache_dtype="auto") as fleet:
        fleet.client.generate(token_ids=[1, 2, 3], max_tokens=8)
        fleet.decode[0].kill()
        fleet.wait_idle()

Keywords are fields of GatewaySettings and WorkerSettings. Importing torch takes longer than all the
rest of a start, so services are forked from one warm process, and run the real command line there.
"""

import contextlib
import itertools
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from latentserve.cli import flags, processes
from latentserve.cli.local_redis import LocalRedis
from latentserve.cli.service import SERVICES
from latentserve.client import CallFailed, Client
from tests.redis_server import free_port

DEFAULTS = {"device": "cpu", "dtype": "float32", "num_pages": 128, "cluster_secret": "test-cluster-secret"}
DEFAULTS["max_history_stall"] = 0  # or a follow-up's route would depend on this machine's speed
PATIENCE = 180  # seconds; only a failing test waits this long

_WARM = multiprocessing.get_context("forkserver")
_WARM.set_forkserver_preload(["torch", __name__, *(module for module, _ in SERVICES.values())])


def wait_until(condition, seconds=PATIENCE, what="the condition", pause=0.05):
    """Returns the first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(pause)
    return result


def is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def _become_service(role, environment, log_path, setup):
    def leave_with_the_test():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=leave_with_the_test, daemon=True).start()
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(environment)
    import torch

    from latentserve.cli.main import main

    torch.set_num_threads(int(environment.get("OMP_NUM_THREADS", "1")))
    if setup:
        setup()
    sys.exit(main([role]))


class Service:
    """A gateway, or a worker's ranks. `setup`, a module-level function or a partial, runs in each first."""

    def __init__(self, role, settings, log_path, setup=None):
        self.role, self.settings, self.log_path = role, settings, log_path
        self._setup = setup
        self.ranks, self.signalled = [], False
        log_path.touch()

    def start(self):
        """Also starts it again after it has ended, with the same settings."""
        if self.role == "gateway":
            commands = [processes.service_command(self.role, self.settings)]
        else:
            commands = processes.worker_commands(self.role, self.settings, threads=1)
        self.ranks, self.signalled = [], False
        for command in commands:
            arguments = (self.role, command.environment, self.log_path, self._setup)
            self.ranks.append(_WARM.Process(target=_become_service, args=arguments, daemon=True))
            self.ranks[-1].start()
        return self

    @property
    def pid(self):
        return self.ranks[0].pid

    @property
    def target(self):
        return f"127.0.0.1:{self.settings.grpc_port}"

    @property
    def url(self):
        return f"http://127.0.0.1:{self.settings.port}"

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def alive(self):
        return any(rank.is_alive() for rank in self.ranks)

    def send(self, signum):
        self.signalled = True
        for rank in self.ranks:
            if rank.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(rank.pid, signum)

    def wait(self, seconds=PATIENCE):
        """The exit code of rank 0, once all ranks have ended."""
        wait_until(lambda: not self.alive(), seconds, f"the {self.role} to end")
        return self.ranks[0].exitcode

    def kill(self):
        self.send(signal.SIGKILL)
        self.wait()

    def terminate(self):
        self.send(signal.SIGTERM)

    def pause(self):
        self.send(signal.SIGSTOP)

    def resume(self):
        self.send(signal.SIGCONT)


class Fleet:
    """Without a `redis` URL it starts its own Redis, or fakeredis where there is none."""

    def __init__(self, model, *, prefill=1, decode=1, gateways=1, **settings):
        self.settings = DEFAULTS | {"model": str(model)} | settings
        unknown = set(self.settings).difference(*(flags.names(cls) for _, cls in SERVICES.values()))
        assert not unknown, f"No service has the settings {unknown}."
        self.gateways, self.prefill, self.decode = [], [], []
        self._roles = ["prefill"] * prefill + ["decode"] * decode + ["gateway"] * gateways
        self._cleanup = contextlib.ExitStack()
        self._log_numbers = itertools.count()

    def __enter__(self):
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="fleet-"))
            self._cleanup.callback(shutil.rmtree, self.folder)
            if "redis" not in self.settings:
                self.settings["redis"] = self._cleanup.enter_context(private_redis())
            for role in self._roles:
                self.start(role)
            if self.gateways:
                self.wait_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        print(self.logs)  # pytest shows it when the test fails
        self._cleanup.close()

    def start(self, role, *, setup=None, **overrides):
        """Adds a service without waiting for it. Overrides apply to this one only."""
        cls = SERVICES[role][1]
        shared = {name: value for name, value in self.settings.items() if name in flags.names(cls)}
        if role == "gateway":
            shared |= {"grpc_port": free_port(), "port": free_port()}
        log_path = self.folder / f"{role}-{next(self._log_numbers)}.log"
        service = Service(role, replace(cls(**shared), **overrides), log_path, setup)
        self._cleanup.callback(service.kill)
        {"gateway": self.gateways, "prefill": self.prefill, "decode": self.decode}[role].append(service)
        return service.start()

    @property
    def services(self):
        return [*self.gateways, *self.prefill, *self.decode]

    @property
    def logs(self):
        return "".join(f"--- {service.log_path.stem}\n{service.log}" for service in self.services)

    def connect(self, gateway=None):
        """A new client of `gateway`, by default the first that is alive. The caller closes it."""
        gateway = gateway or next(gateway for gateway in self.gateways if gateway.alive())
        settings = gateway.settings
        return Client(gateway.target, api_key=settings.first_api_key, ca_file=settings.ssl_certfile)

    @cached_property
    def client(self):
        """One client of the first gateway, closed with the fleet."""
        return self._cleanup.enter_context(self.connect(self.gateways[0]))

    def status(self, gateway=None):
        with self.connect(gateway) as client:
            return client.status()

    def worker_status(self, service):
        return next((w for w in self.status()["workers"] if w["pid"] == service.pid), None)

    def wait_ready(self):
        """Waits until every live gateway can use every live worker. A death meanwhile is a failure."""
        # A service that the test did not signal, and has ended, failed to start.
        expected = [s for s in self.services if s.alive() or not s.signalled]
        workers = [service for service in expected if service.role != "gateway"]
        pids = {rank.pid for worker in workers for rank in worker.ranks}
        wanted = sum(worker.settings.data_parallel_size for worker in workers)

        def sees_all(gateway):
            for service in expected:
                assert service.alive(), f"The {service.role} ended while starting:\n{service.log}"
            with contextlib.suppress(CallFailed):
                seen = self.status(gateway)["workers"]
                return sum(w["state"] == "ready" and w["pid"] in pids for w in seen) == wanted

        for gateway in (service for service in expected if service.role == "gateway"):
            wait_until(partial(sees_all, gateway), what="the workers to be ready")

    def wait_idle(self, seconds=30):
        """Waits until no request runs, no page is in use and no hand-off is open. Returns the status."""
        deadline = time.monotonic() + seconds
        while True:
            status = self.status()
            busy = any(w["requests"] or w["pages"]["in_use"] for w in status["workers"])
            if not (busy or status["open_handoffs"] or status["requests"]):
                return status
            assert time.monotonic() < deadline, f"Not idle after {seconds} s: {status}"
            time.sleep(0.05)


@contextlib.contextmanager
def private_redis():
    """Yields the URL of the Redis that `latentserve serve` would start."""
    redis = LocalRedis()
    (command,) = redis.commands()
    with subprocess.Popen(
        processes.tethered(command.argv), env=command.environment, stdin=subprocess.PIPE
    ) as process:
        try:
            process.stdin.write(command.stdin)
            process.stdin.close()
            wait_until(lambda: is_listening(redis.port), what="Redis")
            yield redis.url
        finally:
            process.kill()
