"""Runs `latentserve serve` as a user would."""

import os
import re
import subprocess
import sys

import psutil

from latentserve.cli.processes import tethered
from latentserve.client import Client
from tests.fleet import wait_until

LATENTSERVE = [sys.executable, "-m", "latentserve"]
READY = "latentserve is ready:"
FREE_PORTS = ["--port", "0", "--grpc-port", "0"]


class Serve:
    def __init__(self, folder, *words, program=LATENTSERVE, environment=None, cwd=None):
        self._log = folder / "serve.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                tethered([*map(str, program), "serve", *map(str, words)]),
                stdout=log,
                stderr=log,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (environment or {}),
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.log)

    @property
    def log(self):
        return self._log.read_text()

    def wait_ready(self):
        wait_until(lambda: READY in self.log or self.process.poll() is not None, what="serve to start")
        line = re.search(r"ready: gRPC on (\S+), HTTP on (\S+)", self.log)
        assert line, self.log
        self.target, self.url = line.groups()
        return self

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def answer(self, **options):
        with Client(self.target, **options) as client:
            return client.generate(
                token_ids=list(range(3, 103)), max_tokens=6, temperature=0, ignore_eos=True
            )


def running(processes):
    """Orphans may stay zombies where nothing reaps them."""

    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if runs(process)]
