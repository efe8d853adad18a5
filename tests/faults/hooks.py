"""What a test can do to a worker from inside its process."""

import ctypes
import hashlib
import os
import time
from types import SimpleNamespace

from latentserve.engine.distributed.pipeline import FirstStage
from latentserve.engine.kv_cache import manager, pool
from latentserve.engine.runner import model_runner
from latentserve.engine.runner.model_runner import ModelRunner
from latentserve.engine.scheduler.scheduler import Scheduler
from latentserve.engine.startup.warmup import Speeds, Warmup
from latentserve.kernels.compilation import compiling
from latentserve.kvtransfer import copier
from latentserve.kvtransfer.offer import Offer
from latentserve.kvtransfer.receiver import Receiver
from latentserve.kvtransfer.sender import Sender
from latentserve.worker import engine_thread, lifecycle
from latentserve.worker.pace import Pace

POISON_SEED = 666
"""A request with this seed kills every worker that computes it."""

FREELY = -1
IMPATIENT_SECONDS = 2.0


class Controls(ctypes.Structure):
    """In memory shared with the test."""

    _fields_ = (
        ("steps", ctypes.c_int),  # the engine stops before a step when this has counted down to 0
        ("held", ctypes.c_bool),  # whether it is stopped there now
        ("compiling", ctypes.c_bool),  # its stops count as a kernel's compile
        ("computing", ctypes.c_bool),  # it spends its stops computing, as in a slow layer
        ("loading", ctypes.c_bool),  # the model's load waits while this is set
        ("copies_hang", ctypes.c_bool),  # a copy of pages does not end while this is set
        ("fails", ctypes.c_bool),  # the next step raises, as on a device's error
        ("timed", ctypes.c_bool),  # its steps change the speeds that it reports
        ("layer_seconds", ctypes.c_double),  # added to each layer of a prefill
        ("step_seconds", ctypes.c_double),
        ("queued_seconds", ctypes.c_double),  # as on a GPU, each layer ends this late and the host goes on
        ("second_rank_seconds", ctypes.c_double),  # rank 1 stops once, for this long, before a step
    )

    def free(self):
        self.steps, self.compiling, self.loading, self.copies_hang = FREELY, False, False, False
        self.computing = self.timed = False
        self.layer_seconds = self.step_seconds = self.queued_seconds = self.second_rank_seconds = (
            self.fails
        ) = 0


def wrap(owner, name):
    """Replaces `owner.name` by the decorated function, which gets the original first."""

    def replace(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **keywords: function(original, *arguments, **keywords))

    return replace


def install(controls, page_log, clock_skew=0, impatient=False, awaits_any_prefix=False):
    """An `impatient` worker finds itself stuck, and gives up, within seconds."""
    controls.held = False
    if os.environ.get("LATENTSERVE_PIPELINE_PARALLEL_SIZE", "1") != "1" and os.environ["RANK"] != "0":
        # Only the first stage has a proxy, and the port after that one may be anybody's.
        os.environ.update(LATENTSERVE_TRANSFER_PORT="0", LATENTSERVE_ADVERTISE_TRANSFER="127.0.0.1")
    if impatient:
        engine_thread.STUCK_SECONDS = lifecycle.STUCK_SECONDS = lifecycle.GIVE_UP_SECONDS = IMPATIENT_SECONDS
    if awaits_any_prefix:
        manager.ALWAYS_AWAITED_TOKENS = 0
    _control_steps(controls)
    _queue_layers(controls)
    _log_page_digests(page_log)
    for clock in ("time", "monotonic") if clock_skew else ():
        wrap(time, clock)(lambda real: real() + clock_skew)

    # A busy moment would otherwise keep requests away from a worker.
    Warmup.speeds = lambda warmup: Speeds(1000, 100)
    wrap(Pace, "record")(lambda record, *arguments: controls.timed and record(*arguments))

    @wrap(pool, "allocate")
    def allocate_poisoned(allocate, *arguments):
        return [plane.fill_(0xFF) for plane in allocate(*arguments)]  # NaN in every type

    @wrap(copier, "copy_runs")
    def copy_late(copy, *arguments):
        while controls.copies_hang:
            time.sleep(0.02)
        copy(*arguments)

    @wrap(engine_thread, "build")
    def build_late(build, *arguments, **keywords):
        while controls.loading:
            time.sleep(0.02)
        return build(*arguments, **keywords)


def _control_steps(controls):
    def pass_time():
        if controls.computing:
            hashlib.sha256(bytes(1 << 22))  # releases the GIL, as torch does
        else:
            time.sleep(0.01)

    def wait():
        while controls.steps == 0:
            controls.held = True
            pass_time()
        controls.held = False

    @compiling()
    def compile_kernel(stop):
        stop()

    def pause_once():
        end = time.monotonic() + controls.second_rank_seconds
        while time.monotonic() < end:
            pass_time()
        controls.second_rank_seconds = 0

    @wrap(ModelRunner, "run")
    def run(run, *arguments):
        if controls.second_rank_seconds and os.environ.get("RANK") == "1":
            compile_kernel(pause_once) if controls.compiling else pause_once()
        return run(*arguments)

    def launch(launch, self, batch, written):
        def written_slowly(*arguments):
            time.sleep(controls.layer_seconds)
            written(*arguments)

        if controls.fails:
            raise RuntimeError("the device failed")
        if batch.decodes or batch.chunks:
            if any(request.sampling.seed == POISON_SEED for request in batch.new_requests):
                os._exit(1)
            compile_kernel(wait) if controls.compiling else wait()
            if controls.steps > 0:
                controls.steps -= 1
            time.sleep(controls.step_seconds)
        return launch(self, batch, written_slowly)

    wrap(ModelRunner, "launch")(launch)
    wrap(FirstStage, "launch")(launch)


def _queue_layers(controls):
    last = 0.0

    @wrap(model_runner, "mark")
    def mark(mark, device):
        nonlocal last
        if not controls.queued_seconds:
            return mark(device)
        end = last = max(last, time.monotonic()) + controls.queued_seconds
        return SimpleNamespace(
            query=lambda: time.monotonic() >= end,
            synchronize=lambda: time.sleep(max(0, end - time.monotonic())),
        )


def _log_page_digests(path):
    """A line with each plane's SHA-256 when a stage's prefill ends, and when an engine takes over pages."""
    planes, pages_of = [], {}  # (plane, its cache group); and by attempt, each group's pages

    def log(kind, attempt):
        pages = pages_of.pop(attempt)
        parts = (plane[list(pages[group])].numpy().tobytes() for plane, group in planes)
        digests = "".join(hashlib.sha256(part).hexdigest() for part in parts)
        with open(path, "a") as file:
            file.write(f"{kind} {attempt} {os.environ.get('RANK', 0)} {digests}\n")

    def init(init, side, given, groups, **options):
        planes[:] = zip(given, groups, strict=True)
        init(side, given, groups, **options)

    wrap(Sender, "__init__")(init)
    wrap(Receiver, "__init__")(init)

    @wrap(Sender, "offer")
    def offer(offer, sender, attempt, pages, address, *others):
        pages_of[attempt] = pages, *others
        return offer(sender, attempt, pages, address, *others)

    @wrap(Offer, "publish_other_groups")
    def publish_last(publish, offer, event):
        log("written", offer.attempt)
        publish(offer, event)

    @wrap(Receiver, "fetch")
    def fetch(fetch, receiver, attempt, ticket, pages, on_progress, *others):
        pages_of[attempt] = pages, *others
        return fetch(receiver, attempt, ticket, pages, on_progress, *others)

    @wrap(Receiver, "fetch_stages")
    def fetch_stages(fetch, receiver, attempt, ticket, later_stages, pages, on_progress):
        pages_of[attempt] = pages
        return fetch(receiver, attempt, ticket, later_stages, pages, on_progress)

    @wrap(Scheduler, "start")
    def start(start, scheduler, attempt, token):
        log("committed", attempt)
        start(scheduler, attempt, token)
