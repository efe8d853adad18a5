"""The private Redis of `latentserve serve`: a real one if PATH has it, else fakeredis."""

import os
import secrets
import shutil
import sys
from dataclasses import dataclass, field
from subprocess import DEVNULL

from latentserve.cli.processes import LOOPBACK, Command, free_port, module_command


@dataclass(frozen=True)
class LocalRedis:
    program: str | None = field(
        default_factory=lambda: shutil.which("redis-server") or shutil.which("valkey-server")
    )
    port: int = field(default_factory=free_port)
    # Other users of this machine can reach the port. The password goes by stdin, unseen by `ps`.
    password: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)

    @property
    def url(self) -> str:
        login = f":{self.password}@" if self.program else ""  # fakeredis would not enforce one
        return f"redis://{login}{LOOPBACK}:{self.port}/0"

    def commands(self) -> list[Command]:
        if self.program is None:
            return [module_command(__name__, str(self.port), environment=dict(os.environ))]
        config = [
            f"bind {LOOPBACK}",
            f"port {self.port}",
            f"requirepass {self.password}",
            'save ""',
            f"dbfilename unused-{self.port}.rdb",  # or it would load a dump.rdb from the current folder
            "logfile /dev/null",
        ]
        environment = os.environ | {"LC_ALL": "C"}
        return [Command([self.program, "-"], environment, "\n".join(config).encode(), stdout=DEVNULL)]


def _run_fakeredis(port: int) -> None:
    from fakeredis import TcpFakeServer

    TcpFakeServer.request_queue_size = 128  # the default of 5 drops connections as a fleet starts
    TcpFakeServer((LOOPBACK, port)).serve_forever()


if __name__ == "__main__":
    _run_fakeredis(int(sys.argv[1]))
