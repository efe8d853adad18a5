import asyncio
import os
import sys

import pytest

from latentserve.cli import processes, supervisor
from latentserve.cli.processes import Command, Group, first_of
from latentserve.errors import ConfigError

FOR_EVER = "import time; time.sleep(600)"


def group(*scripts):
    commands = [Command([sys.executable, "-S", "-c", script], dict(os.environ)) for script in scripts]
    return Group("The child", lambda: commands)


async def test_one_failed_rank_ends_the_others_and_is_the_result():
    ranks = group(FOR_EVER, "raise SystemExit(3)", FOR_EVER)
    await ranks.start()
    assert await ranks.wait() == 3
    assert not any(os.path.exists(f"/proc/{pid}") for pid in ranks.pids)


async def test_a_child_that_ignores_sigterm_is_killed(monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "EXIT_SECONDS", 0.1)
    mark = tmp_path / "ignoring"
    stubborn = group(
        f"import signal; signal.signal(15, signal.SIG_IGN); open({str(mark)!r}, 'w'); {FOR_EVER}"
    )
    await stubborn.start()
    while not mark.exists():
        await asyncio.sleep(0.01)
    await stubborn.stop(0)
    assert await stubborn.wait() == -9


async def test_a_death_during_start_up_is_an_error():
    children = supervisor.Supervisor()
    await children.start(group("raise SystemExit(2)"))
    with pytest.raises(ConfigError, match="The child exited with code 2 while starting"):
        await children.during_start_up(asyncio.Event().wait())


async def test_restarts_back_off_up_to_a_limit(monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "FIRST_DELAY", 0.01)
    monkeypatch.setattr(supervisor, "LONGEST_DELAY", 0.04)
    children = supervisor.Supervisor()
    await children.start(group("raise SystemExit(1)"))

    async def four_restarts():
        while len(caplog.records) < 4:
            await asyncio.sleep(0.01)

    await first_of(children.keep_running(), four_restarts())
    await children.kill()
    assert [record.args[-1] for record in caplog.records[:4]] == [0.01, 0.02, 0.04, 0.04]
