"""Compiling CUDA C++ at run time and launching it. NVRTC and its bindings come with torch's CUDA build."""

import ctypes
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA call failed with {status.name}.")
    return values[0] if values else None


def compile_cubin(source: Path, macros: dict[str, object]) -> tuple[bytes, str]:
    """The sm_90a machine code, and the compiler's report on registers and spills. Needs no GPU."""
    options = ["-arch=sm_90a", "-std=c++17", "--ptxas-options=-v", f"-I{source.parent}"]
    options += [f"-D{name}={value}" for name, value in macros.items()]
    program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"{source.name} did not compile ({status.name}):\n{report}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """A kernel on one device, whose only parameter is a struct."""

    def __init__(
        self, cubin: bytes, name: str, device: torch.device, threads: int, shared_bytes: int
    ) -> None:
        self._device, self._threads, self._shared_bytes = device, threads, shared_bytes
        # Torch works in the primary context, but a thread that has not called CUDA yet has no current one.
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            self._module = _checked(driver.cuModuleLoadData(cubin))
            self._function = _checked(driver.cuModuleGetFunction(self._module, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        finally:
            driver.cuCtxPopCurrent()

    def launch(self, grid: tuple[int, int], arguments: ctypes.Structure) -> None:
        """Queue it on torch's current stream, which may be capturing a graph."""
        stream = driver.CUstream(torch.cuda.current_stream(self._device).cuda_stream)
        parameters = ctypes.c_void_p(ctypes.addressof(arguments))
        shape = (*grid, 1, self._threads, 1, 1, self._shared_bytes)
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            _checked(driver.cuLaunchKernel(self._function, *shape, stream, ctypes.addressof(parameters), 0))
        finally:
            driver.cuCtxPopCurrent()
