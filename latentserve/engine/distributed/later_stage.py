"""A rank of any pipeline stage but the first. It repeats the steps that the stage before passes on."""

import threading
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from latentserve.engine.distributed.exits import exit_for_failure
from latentserve.engine.distributed.next_stage import NextStage, Notice
from latentserve.engine.distributed.packing import StageBatch, pack_output, unpack_for_stage
from latentserve.engine.distributed.stage_links import StageLinks
from latentserve.engine.runner.graphs import step_stream
from latentserve.engine.runner.model_runner import StepSize
from latentserve.engine.runner.stage_runner import EarlyStageRunner, LastStageRunner, StageRunner
from latentserve.engine.sampling.grammar import RelayedGrammars
from latentserve.engine.sampling.output import PendingOutput
from latentserve.kernels.device import select_device
from latentserve.models.ranks import Ranks


def follow_stage(runner: StageRunner, ranks: Ranks, links: StageLinks, stopping: threading.Event) -> None:
    """Be a rank of a later stage, until the first stage has no more steps."""
    next_stage = None if ranks.is_last_stage else NextStage(links, ranks, stopping)
    replies = ThreadPoolExecutor(1, "first-stage", select_device, (runner.device,))
    while True:
        notice, data = links.steps.receive(ranks.stage - 1)
        links.steps.send(ranks.stage - 1, stopping.is_set())
        if notice["kind"] == Notice.LEAVE:
            break
        if notice["kind"] == Notice.IDLE:
            runner.monitor.idle()
            if next_stage:
                next_stage.idle()
            continue
        batch = unpack_for_stage(data)
        size = StepSize(*notice["size"])
        runner.monitor.profiler.agreed = notice["profile"]
        output = _run_later_stage(runner, links, batch, size)
        if next_stage:
            next_stage.step(runner, batch, size)
        elif isinstance(runner, LastStageRunner) and not ranks.tensor_rank:
            replies.submit(_reply, links, output, runner.cursors(output))
    if next_stage:
        next_stage.leave()
    replies.shutdown()


def _run_later_stage(
    runner: StageRunner, links: StageLinks, batch: StageBatch, size: StepSize
) -> PendingOutput:
    if size.num_tokens:
        with step_stream(runner.device):
            links.states.receive(runner.states[: size.num_tokens])
    if batch.cursors and isinstance(runner, EarlyStageRunner):
        runner.resume(batch.cursors)
    assert isinstance(runner.grammars, RelayedGrammars)
    runner.grammars.relayed = batch.masks
    return runner.run(batch, size, lambda num_planes, event: None)


def _reply(links: StageLinks, pending: PendingOutput, cursors: Tensor) -> None:
    try:
        output = pending.collect(lambda: None)
        links.outputs.send(0, cursors.tolist(), pack_output(output))
    except Exception as error:  # the engine thread would wait for a step that the first stage never sends
        exit_for_failure("Sending a step's output to the first stage", error)
