"""A GPU worker's runner on the meta device. Nothing runs, but kernel variants and memory are counted."""

import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from latentserve.config.model_spec import read_spec
from latentserve.engine.kv_cache.pool import cache_specs
from latentserve.engine.runner.graphs import Graphs
from latentserve.engine.sampling import output
from latentserve.engine.sampling.grammar import Grammars
from latentserve.engine.startup.build import runner_type
from latentserve.kernels.hopper import attention, few_tokens, grouped_matmul, nvrtc, top_k, windowed
from latentserve.models import load
from latentserve.models.dummy import DummyWeights

META = torch.device("meta")


def dry_runner(monkeypatch, folder, target, limits, **options):
    """The runner, and a set that gains every kernel variant that it would compile."""
    variants, from_numpy = set(), torch.from_numpy
    absent_gpu = SimpleNamespace(
        get_current_device=lambda: f"dry sm_{target.arch}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", target.arch, 32),
    )

    def compile_triton(kernel, key, *_):
        variants.add((f"{kernel.module}.{kernel.__name__}", key))

    def compile_cuda(name, *key, **more):
        variants.add((name, (*key, *more.items())))
        return SimpleNamespace(launch=lambda grid, arguments: None)

    def capture(graphs, function, sizes, pool):
        for size in sizes:
            pieces = graphs.pieces[size] = [piece := SimpleNamespace(replay=lambda: None)]
            function(size, partial(pieces.append, piece))
        graphs.sizes = sizes

    monkeypatch.setattr(driver, "_active", absent_gpu)
    monkeypatch.setattr(JITFunction, "_do_compile", compile_triton)
    for module in attention, windowed:
        monkeypatch.setattr(module, "load_kernel", partial(compile_cuda, attention.__name__))
    for module in few_tokens, grouped_matmul, top_k:
        monkeypatch.setattr(module, "_kernel", partial(compile_cuda, module.__name__))
    for module in few_tokens, grouped_matmul:
        monkeypatch.setattr(module, "tensor_map", lambda *box, read_ahead: nvrtc.TensorMap())
    monkeypatch.setattr(Graphs, "capture_pieces", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch, "from_numpy", lambda array: from_numpy(array).to(META))
    monkeypatch.setattr(output, "download", lambda tensor: torch.zeros_like(tensor, device="cpu"))
    spec = read_spec(folder)
    options = load.ModelOptions(
        META, torch.bfloat16, "fp8", target, limits.max_rows + 1, draft=limits.drafts > 0, **options
    )
    model, _ = load.build(DummyWeights(spec), spec, options, META)
    limits = replace(limits, cache_specs=cache_specs(load.planes_of_all_stages(folder, spec, options)))
    return runner_type(options.ranks)(model, spec, options, limits, Grammars(folder, spec)), variants


class Memory(TorchDispatchMode):
    """Stands in for the statistics of torch's CUDA allocator."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.now, self.peak, self._known = 0, 0, weakref.WeakSet()
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: setattr(self, "peak", self.now))
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: self.peak)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: self.now)

    def __torch_dispatch__(self, call, types, args=(), kwargs=None):
        self._known.update(_storages((args, kwargs)))
        result = call(*args, **kwargs or {})
        for storage in _storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


def _storages(tree):
    return [x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_meta]
