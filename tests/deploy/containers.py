"""Runs the services of compose files as processes, with no Docker engine.

Each gets its own command, environment and secrets, in namespaces that stand in for its container.
The network has a bridge of its own and no route out.
"""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from latentserve.cli.processes import tethered
from tests.fleet import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
ENTER = (
    'mount --bind "$0/hosts" /etc/hosts && mount -t tmpfs tmpfs /run && cp -r "$0/secrets" /run && exec "$@"'
)


def compose_config(path, variables=None, env_file=None):
    """The file as Compose reads it, with the values of its secrets under "secret_values"."""
    program = [shutil.which("docker-compose")] if shutil.which("docker-compose") else ["docker", "compose"]
    # The exit code says nothing: a docker without the plugin answers --help with its own.
    if (
        not shutil.which(program[0])
        or b"--environment" not in subprocess.run([*program, "config", "--help"], capture_output=True).stdout
    ):
        pytest.skip("needs a Docker Compose that has `config --environment` (no engine)")
    words = [*program, "-f", path, *(["--env-file", env_file] if env_file else []), "config"]
    environment = {name: os.environ[name] for name in ("PATH", "HOME")} | (variables or {})

    def ask(*more):
        result = subprocess.run([*words, *more], env=environment, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    config = json.loads(ask("--format", "json").replace("$$", "$"))
    values = dict(line.partition("=")[::2] for line in ask("--environment").splitlines())
    config["secret_values"] = {
        name: values[s["environment"]] for name, s in config.get("secrets", {}).items()
    }
    return config


class Network(contextlib.ExitStack):
    def __init__(self, folder, hosts):
        super().__init__()
        self.addresses = {host: f"10.77.0.{number}" for number, host in enumerate(hosts, 1)}
        self._folder, self._prefix = folder, f"latentserve-{secrets.token_hex(3)}-"

    def __enter__(self):
        if os.geteuid() or not all(map(shutil.which, ("ip", "unshare", "curl", "redis-server"))):
            pytest.skip("needs root, iproute2, curl and redis-server")
        try:
            self._add("switch")
        except subprocess.CalledProcessError:
            pytest.skip("cannot make a network namespace here")
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self._ip("switch", "link add bridge0 up type bridge")
            for number, (host, address) in enumerate(self.addresses.items()):
                self._add(host)
                self._ip(
                    "switch", f"link add port{number} type veth peer name eth0 netns {self._prefix}{host}"
                )
                self._ip("switch", f"link set port{number} master bridge0 up")
                for command in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                    self._ip(host, command)
            undo.pop_all()
        return self

    def _add(self, host):
        subprocess.run(["ip", "netns", "add", self._prefix + host], check=True)
        self.callback(subprocess.run, ["ip", "netns", "delete", self._prefix + host])

    def _ip(self, host, command):
        subprocess.run(["ip", "-n", self._prefix + host, *command.split()], check=True)

    def popen(self, host, command, environment=None, secret_files=None, **options):
        """With its own process ids, so that all it starts ends with it."""
        root = self._folder / secrets.token_hex(4)
        (root / "secrets").mkdir(parents=True)
        for name, value in (secret_files or {}).items():
            (root / "secrets" / name).write_text(value)
        names = {**self.addresses, "localhost": "127.0.0.1", socket.gethostname(): self.addresses[host]}
        (root / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        words = [
            "ip",
            "netns",
            "exec",
            self._prefix + host,
            "unshare",
            "--pid",
            "--kill-child",
            "--mount-proc",
        ]
        base = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(root)}
        base |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        argv = tethered([*words, "sh", "-c", ENTER, str(root), *map(str, command)])
        process = subprocess.Popen(argv, env=base | (environment or {}), cwd=root, text=True, **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def up(self, host, config, name):
        return Container(self, host, config, name, self._folder / f"{host}-{name}.log")


class Container:
    def __init__(self, network, host, config, name, log):
        service = config["services"][name]
        files = {
            secret["source"]: config["secret_values"][secret["source"]]
            for secret in service.get("secrets", [])
        }
        self._run = partial(network.popen, host, environment=service.get("environment"), secret_files=files)
        self._check, self._log = service.get("healthcheck", {}).get("test"), log
        network.callback(lambda: print(f"--- {log.name}\n{log.read_text()}"))
        with log.open("w") as file:
            self.process = self._run(service["command"], stdout=file, stderr=file)

    def healthy(self):
        assert self.process.poll() is None, self._log.read_text()
        if self._check is None:
            return True
        assert self._check[0] == "CMD-SHELL"
        return self._run(["sh", "-c", self._check[1]], stderr=subprocess.DEVNULL).wait() == 0

    def wait_healthy(self):
        wait_until(self.healthy, what=self._log.name, pause=0.5)
        return self
