"""Launches binaries through NVIDIA's driver, which is quicker than Triton's launcher and needs no C compiler.

A launch that a CUDA graph has captured can be given other addresses.
"""

import contextlib
import ctypes
import functools
import re
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

_INVALID_CONTEXT = 201
_MAX_DYNAMIC_SHARED_BYTES, _DEFAULT_SHARED_LIMIT = 8, 48 * 1024
_LOCAL_BYTES = 3
_RELAXED_CAPTURE = 2
_CONFIG = "7I4xQQQ"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their number
_SCRATCH_POINTERS = 2  # that Triton appends to every kernel's parameters. The second, for profiling, stays null
_DEPENDENT_LAUNCH = (ctypes.c_uint64 * 9)(6, 1)  # a CUlaunchAttribute: programmatic stream serialization, on
_COOPERATIVE_LAUNCH = (ctypes.c_uint64 * 9)(2, 1)  # and one that makes all programs resident at once, or else fails
_CAPTURES_DEPENDENT_LAUNCH = 12030  # the first driver whose graphs do
_SLOTS = {"i32": "i4x", "i64": "q", "fp32": "f4x", "fp64": "d"}
_KERNEL_NODE = 0

_parameter_types: dict[int | None, Sequence[str]] = {}  # by the handle of each function. No function is ever unloaded


class Binary(NamedTuple):
    name: str
    image: bytes
    shared_bytes: int
    scratch_bytes: int  # of each program, in which it makes its tensor descriptors
    threads: int

    @property
    def likely_spilled_bytes(self) -> int:
        """Of each thread, from the cubin's record of its stack. Only the driver can tell for sure, by loading it."""
        found = re.search(rb"\x04\x12\x08\x00.{4}(.{4})", self.image, re.DOTALL)  # EIATTR_MIN_STACK_SIZE, a symbol
        return int.from_bytes(found[1], "little") if found else 0


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        message = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(message))
        raise RuntimeError(f"CUDA error: {(message.value or b'unknown').decode()}")


def _enter_context(device_index: int) -> None:
    """A thread that has not yet used CUDA's runtime has no current context."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_driver().cuCtxGetCurrent(ctypes.byref(context)))
    if not context:
        _check(_driver().cuDeviceGet(ctypes.byref(device), device_index))
        _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
        _check(_driver().cuCtxSetCurrent(context))


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Allows set-up work on other streams while this thread captures a CUDA graph."""
    if torch.version.hip:
        exchange = ctypes.CDLL("libamdhip64.so").hipThreadExchangeStreamCaptureMode
    else:
        exchange = _driver().cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    if status := exchange(ctypes.byref(mode)):
        raise RuntimeError(f"GPU error {status} while leaving a capture")
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def _has_dependent_launch(device_index: int) -> bool:
    version = ctypes.c_int()
    _check(_driver().cuDriverGetVersion(ctypes.byref(version)))
    return torch.cuda.get_device_capability(device_index) >= (9, 0) and version.value >= _CAPTURES_DEPENDENT_LAUNCH


def _resident_programs(function: ctypes.c_void_p, binary: Binary, device_index: int) -> int:
    """How many the whole card holds at once."""
    each, shared_bytes = ctypes.c_int(), ctypes.c_size_t(binary.shared_bytes)
    _check(
        _driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(
            ctypes.byref(each), function, binary.threads, shared_bytes
        )
    )
    return max(each.value, 1) * torch.cuda.get_device_properties(device_index).multi_processor_count


def load(
    binary: Binary,
    types: Sequence[str],
    device_index: int,
    is_persistent: bool = False,
    starts_early: bool = False,
    is_cooperative: bool = False,
) -> tuple[Callable[..., None], int]:
    """A function of (stream, x, y, *arguments) that launches the binary, and the bytes that each thread spills.

    Pointers are passed as addresses.
    """
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    _enter_context(device_index)
    with outside_capture():
        _check(_driver().cuModuleLoadData(ctypes.byref(module), binary.image))
        _check(_driver().cuModuleGetFunction(ctypes.byref(function), module, binary.name.encode()))
    needs_more = binary.shared_bytes > _DEFAULT_SHARED_LIMIT
    if needs_more and _driver().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes):
        raise RuntimeError(
            f"fusegen: this GPU lacks the {binary.shared_bytes} bytes of shared memory for {binary.name}"
        )
    _parameter_types[function.value] = types
    spilled = ctypes.c_int()
    _check(_driver().cuFuncGetAttribute(ctypes.byref(spilled), _LOCAL_BYTES, function))
    layout = struct.Struct(f"={_CONFIG}{''.join(_SLOTS.get(kind, 'Q') for kind in types)}")
    pack, launch_kernel = layout.pack_into, _driver().cuLaunchKernelEx
    threads, shared_bytes = binary.threads, binary.shared_bytes
    attributes, count = ctypes.addressof(_DEPENDENT_LAUNCH), int(starts_early and _has_dependent_launch(device_index))
    if is_cooperative:
        attributes, count, is_persistent = ctypes.addressof(_COOPERATIVE_LAUNCH), 1, True

    class Scratch(threading.local):
        """The launch's configuration followed by its arguments, and a pointer to each argument."""

        def __init__(self) -> None:
            memory = (ctypes.c_uint64 * (layout.size // 8 + _SCRATCH_POINTERS))()
            first = ctypes.addressof(memory) + struct.calcsize(f"={_CONFIG}")
            count = len(types) + _SCRATCH_POINTERS
            self.parts = memory, (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))

    scratch = Scratch()

    def launch(stream: int, x: int, y: int, *arguments: float) -> None:
        memory, pointers = scratch.parts
        pack(memory, 0, x, y, 1, threads, 1, 1, shared_bytes, stream, attributes, count, *arguments)
        if status := launch_kernel(memory, function, pointers, None):
            if status == _INVALID_CONTEXT:
                _enter_context(device_index)
                status = launch_kernel(memory, function, pointers, None)
            _check(status)

    if not (is_persistent or binary.scratch_bytes):
        return launch, spilled.value
    most = _resident_programs(function, binary, device_index) if is_persistent else 2**31

    def launch_product(stream: int, x: int, y: int, *arguments: float) -> None:
        x = min(x, most)
        if binary.scratch_bytes:
            descriptors = torch.empty(x * y * binary.scratch_bytes, dtype=torch.uint8, device=device_index)
            scratch.parts[0][-_SCRATCH_POINTERS] = descriptors.data_ptr()
        launch(stream, x, y, *arguments)

    return launch_product, spilled.value


class _NodeParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid_block_and_shared_bytes", ctypes.c_uint * 7),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("extra", ctypes.c_void_p),
        ("kernel", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
    )


class KernelNode:
    """A captured launch of a loaded binary. `addresses` are its pointer arguments, as they were captured."""

    def __init__(self, executable: int, node: ctypes.c_void_p, parameters: _NodeParameters, device_index: int) -> None:
        if not parameters.arguments:
            raise RuntimeError("The driver does not list a kernel's arguments")
        types = _parameter_types[parameters.function]
        sizes = [4 if kind in ("i32", "fp32") else 8 for kind in types] + [8] * _SCRATCH_POINTERS
        self.values = (ctypes.c_uint64 * len(sizes))()  # a copy, since the node owns its arguments
        first = ctypes.addressof(self.values)
        self.pointers = (ctypes.c_void_p * len(sizes))(*range(first, first + 8 * len(sizes), 8))
        for position, size in enumerate(sizes):
            ctypes.memmove(first + 8 * position, parameters.arguments[position], size)
        parameters.arguments, parameters.extra = self.pointers, None
        self.call = ctypes.c_void_p(executable), node, ctypes.byref(parameters)
        self.device_index = device_index
        self.positions = [position for position, kind in enumerate(types) if kind[0] == "*"]
        self.addresses: list[int] = [self.values[position] for position in self.positions]

    def update(self, addresses: Sequence[int]) -> None:
        """For later replays. Those in flight are not affected, nor are the node's edges."""
        for position, address in zip(self.positions, addresses, strict=True):
            self.values[position] = address
        _enter_context(self.device_index)
        _check(_driver().cuGraphExecKernelNodeSetParams_v2(*self.call))


def updates_graphs() -> bool:
    return not torch.version.hip and hasattr(_driver(), "cuGraphExecKernelNodeSetParams_v2")


def kernel_nodes(graph: torch.cuda.CUDAGraph, device_index: int) -> Iterator[KernelNode]:
    """Those that launch a loaded binary. The graph must have been made with `keep_graph`, and be instantiated."""
    _enter_context(device_index)
    template, count, kind = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t(), ctypes.c_int()
    _check(_driver().cuGraphGetNodes(template, None, ctypes.byref(count)))
    if nodes := (ctypes.c_void_p * count.value)():
        _check(_driver().cuGraphGetNodes(template, nodes, ctypes.byref(count)))
    for node in map(ctypes.c_void_p, nodes):
        _check(_driver().cuGraphNodeGetType(node, ctypes.byref(kind)))
        if kind.value == _KERNEL_NODE:
            _check(_driver().cuGraphKernelNodeGetParams_v2(node, ctypes.byref(parameters := _NodeParameters())))
            if parameters.function in _parameter_types:
                yield KernelNode(graph.raw_cuda_graph_exec(), node, parameters, device_index)
