"""A fleet that can be hurt: its own Redis, a proxy before every worker's ports, and hooks inside them."""

import itertools
import secrets
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.sharedctypes import RawValue

import grpc
import tokenizers

from latentserve.client import CallFailed, join
from latentserve.config.model_spec import read_spec
from latentserve.config.settings import WorkerSettings
from latentserve.kvtransfer import records
from latentserve.proto.inference_pb2 import GenerateRequest
from latentserve.proto.inference_pb2_grpc import InferenceStub
from tests.faults import hooks
from tests.faults.proxy import Proxy
from tests.fleet import PATIENCE, Fleet, wait_until
from tests.redis_server import RedisServer, free_port
from tests.services.checks import host_hit_tokens
from tests.tiny_models import make_tiny, random_prompt

SETTINGS = {"kv_cache_dtype": "auto", "max_num_batched_tokens": 128, "max_model_len": 1024, "num_pages": 48}
SETTINGS["max_history_stall"] = WorkerSettings.max_history_stall  # its workers report fixed speeds
SLACK = 3.0
"""Added to waits, for a busy machine. The times to notice a fault and to mend the ledger get none."""


def make_model(kind, folder, **options):
    """A tiny model whose tokens are the pairs of the letters a to p."""
    pairs = map("".join, itertools.product("abcdefghijklmnop", repeat=2))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({pair: id for id, pair in enumerate(pairs)}, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(make_tiny(kind, folder, **options) / "tokenizer.json"))
    return folder


def request(length=200, number=0, **fields):
    """Seeded sampling with penalties, which any lost state would change. Its salt is new, so it is cold."""
    sampling = {"seed": number, "temperature": 0.9, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    names = {"cache_salt": secrets.token_hex(8), "request_id": secrets.token_hex(8)}
    shape = {"token_ids": random_prompt(length, number), "max_tokens": 16, "ignore_eos": True}
    return sampling | names | shape | fields


class Stream:
    """A request that is read in the background."""

    def __init__(self, gateway, fields, timeout=PATIENCE):
        self.fields, self.deltas = fields, []
        self._result = Future()
        channel = grpc.insecure_channel(gateway.target, [("grpc.use_local_subchannel_pool", 1)])
        self._call = InferenceStub(channel).Generate(GenerateRequest(**fields), timeout=timeout)
        threading.Thread(target=self._read, args=(channel,), daemon=True).start()

    @property
    def count(self):
        return sum(len(delta.token_ids) for delta in self.deltas)

    def wait_for(self, count):
        wait_until(lambda: self.count >= count, 60, f"{count} tokens")

    def cancel(self):
        self._call.cancel()

    def done(self):
        return self._result.done()

    def result(self):
        return self._result.result()

    def error(self):
        assert self._result.exception(), "The request ended with OK."
        return self._result.exception()

    def _read(self, channel):
        with channel:
            try:
                for delta in self._call:
                    self.deltas.append(delta)
                self._result.set_result(join(self.deltas))
            except grpc.RpcError as error:
                self._result.set_exception(CallFailed(error.code(), error.details()))


class Rig(Fleet):
    """Workers gain `controls` (see hooks.py), and the proxies `link` (gRPC) and `pages`."""

    def __init__(self, model, redis=None, *, awaits_any_prefix=False, **settings):
        self._awaits_any_prefix = awaits_any_prefix
        self.redis = redis or RedisServer()
        super().__init__(model, redis=self.redis.url, **SETTINGS | settings)
        self._undisturbed = {}
        self._pages_per_hash = 4 if read_spec(model).model_type == "deepseek_v4" else 1

    def __enter__(self):
        self._cleanup.enter_context(self.redis)
        return super().__enter__()

    def start(self, role, *, clock_skew=0, loading=False, impatient=False, **overrides):
        if role == "gateway":
            return super().start(role, **overrides)
        link, pages = (self._cleanup.enter_context(Proxy(free_port())) for _ in range(2))
        ports = {"grpc_port": link.target, "transfer_port": pages.target}
        addresses = {"advertise": link.address, "advertise_transfer": pages.address}
        controls = RawValue(hooks.Controls, hooks.FREELY)
        controls.loading = loading
        page_log = self.folder / "pages.log"
        setup = partial(hooks.install, controls, page_log, clock_skew, impatient, self._awaits_any_prefix)
        worker = super().start(role, setup=setup, **ports | addresses | overrides)
        worker.controls, worker.link, worker.pages = controls, link, pages
        return worker

    def add(self, role, **options):
        service = self.start(role, **options)
        self.wait_ready()
        return service

    @property
    def workers(self):
        return [*self.prefill, *self.decode]

    def id_of(self, worker):
        return self.worker_status(worker)["id"]

    def stream(self, fields, gateway=None, **options):
        return Stream(gateway or self.gateways[0], fields, **options)

    def expected(self, fields):
        """The answer when nothing goes wrong. Ask before the fault, or when the fleet is well again."""
        key = repr(
            {name: value for name, value in fields.items() if name not in ("cache_salt", "request_id")}
        )
        if key not in self._undisturbed:
            answer = self.client.generate(**fields | {"cache_salt": secrets.token_hex(8)}, timeout=PATIENCE)
            assert answer.route.attempts == 1
            self._undisturbed[key] = answer
            self.wait_idle()
        return self._undisturbed[key]

    def holdings(self, fields):
        """From Redis: the state of the request's pages, by role."""
        found = self.client.status(fields["request_id"])["holdings"]
        return {holding["worker_id"].partition("-")[0]: holding["state"] for holding in found}

    def heal(self):
        """End every fault, start again what has died, and wait until the gateways use it all."""
        if self.redis.process.poll() is not None:
            self.redis.start()
        self.redis.resume()
        for worker in self.workers:
            worker.controls.free()
            worker.link.heal()
            worker.pages.heal()
        for service in self.services:
            service.resume() if service.alive() else service.start()
        self.wait_ready()

    def leaks(self, gateway=None):
        """What is held although no request runs, on the workers or in Redis."""
        status = self.status(gateway)
        live = [worker for worker in status["workers"] if worker["state"] == "ready"]
        found = [
            f"{worker['id']} has {count} {what}"
            for worker in live
            for what, count in [
                ("pages in use", worker["pages"]["in_use"]),
                ("open hand-offs", worker["open_handoffs"]),
                ("requests", worker["requests"]),
            ]
            if count
        ]
        wanted = {records.WORKERS_KEY: len(live)} if live else {}
        for worker in live:
            wanted[records.worker_key(worker["id"])] = 2
            if hashes := (worker["pages"]["cached"] + worker["pages"]["on_host"]) // self._pages_per_hash:
                wanted[records.cached_key(worker["id"])] = hashes
        with self.redis.client() as client:
            size = {b"zset": client.zcard, b"hash": client.hlen, b"set": client.scard, b"none": lambda key: 0}
            stored = {key.decode(): size[client.type(key)](key) for key in client.scan_iter()}
        return found + ([f"Redis has {stored}, not {wanted}"] if stored != wanted else [])

    def lasting_leaks(self, seconds=records.LEASE_SECONDS + SLACK, gateway=None):
        deadline = time.monotonic() + seconds
        while (leaks := self.leaks(gateway)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return leaks

    def host_hit_tokens(self):
        """Since each worker last started."""
        return sum(map(host_hit_tokens, self.workers))

    def audit_pages(self):
        """Counts the commits, and those that were repeated or whose pages differ from the prefill's."""
        (self.folder / "pages.log").touch()
        lines = [line.split() for line in (self.folder / "pages.log").read_text().splitlines()]
        written = {}
        for kind, attempt, _, digest in sorted(lines, key=lambda line: int(line[2])):  # stage by stage
            if kind == "written":
                written[attempt] = written.get(attempt, "") + digest
        commits = [(attempt, digest) for kind, attempt, _, digest in lines if kind == "committed"]
        return len(commits), sum(written.pop(attempt, None) != digest for attempt, digest in commits)


class Load:
    """Clients that repeat requests with known answers, on all gateways. Leaving raises their errors."""

    def __init__(self, rig, clients):
        self.answered = self.retried = 0
        self.workers = set()
        self._rig, self._stopped, self._threads = rig, False, ThreadPoolExecutor(clients)
        answers = [rig.expected(request(150, number)) for number in range(clients)]
        self._clients = [self._threads.submit(self._repeat, *pair) for pair in enumerate(answers)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stopped = True
        self._threads.shutdown()
        for client in self._clients:
            client.result()

    def wait_for_more(self):
        """Until some request that began after now has been answered."""
        wanted = self.answered + len(self._clients) + 1
        wait_until(lambda: self.answered >= wanted or any(client.done() for client in self._clients))

    def _repeat(self, number, expected):
        while not self._stopped:
            gateway = self._rig.gateways[number % len(self._rig.gateways)]
            answer = self._rig.stream(request(150, number), gateway).result()
            assert same(answer, expected)
            self.answered += 1
            self.retried += answer.route.attempts > 1
            self.workers |= {answer.route.prefill_worker, answer.route.decode_worker}


def same(answer, expected):
    return (answer.token_ids, answer.text, answer.finish_reason) == (
        expected.token_ids,
        expected.text,
        expected.finish_reason,
    )
