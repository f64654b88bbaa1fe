"""What the scheduler knows of the hardware."""

import math
from dataclasses import dataclass, replace

import torch

from fusegen.runtime.triton.worker import Card

# NVIDIA's first architecture on which Triton converts to each type, and rounds to nearest as it does.
_CONVERTS_FROM = {torch.float8_e4m3fn: 89, torch.float8_e5m2: 90}
GROUP_ROWS, GROUP_WARPS = 64, 4  # of a warp group's asynchronous multiply; smaller tiles take the older instruction
WIDEST_TILE = 256  # of a product; descriptors take no more

VECTOR_BYTES = 16  # of a GPU's widest access


@dataclass(frozen=True)
class Target:
    name: str
    language: str
    processors: int
    cache_bytes: int  # that all of them share
    vector_bytes: int = VECTOR_BYTES
    card: Card | None = None  # what Triton builds for
    # For weighing work against communication. The defaults are those of a few CPU cores, and of gloo between them.
    bytes_per_microsecond: float = 1e4  # the peak of the whole memory
    link_bytes_per_microsecond: float = 1e3
    link_microseconds: float = 100  # for a collective of no bytes

    def supports(self, dtype: torch.dtype) -> bool:
        return not self.card or self.card.backend != "cuda" or int(self.card.arch) >= _CONVERTS_FROM.get(dtype, 0)

    @property
    def has_tf32(self) -> bool:
        card = self.card
        return card is not None and (int(card.arch) >= 80 if card.backend == "cuda" else card.arch == "gfx942")


@dataclass(frozen=True)
class Gpu(Target):
    """The defaults are those of NVIDIA's Hopper. Unless it says otherwise, a figure is for one processor (SM)."""

    # Read from the device.
    cycles_per_microsecond: float = 1980
    bytes_per_microsecond: float = 3.35e6
    warp_size: int = 32
    max_threads: int = 2048
    registers: int = 65536
    shared_bytes: int = 227 * 2**10  # for one program
    # Of NCCL over NVLink between eight cards.
    link_bytes_per_microsecond: float = 3e5
    link_microseconds: float = 15
    # Limits.
    max_warps: int = 32  # in one program
    max_product_warps: int = 2 * GROUP_WARPS
    max_programs: int = 32
    max_thread_registers: int = 255
    has_descriptors: bool = True  # a copy engine (TMA) moves tiles to and from shared memory
    has_product_rates: bool = True  # the figures for products hold for it, so that they can be weighed against cuBLAS
    # Rates, in each cycle.
    tensor_products: float = 1800  # multiply-adds of 16-bit operands, at the clock that the tensor cores sustain
    schedulers: int = 4  # each issues one instruction of a warp
    # Latencies, in cycles.
    atomic_cycles: float = 19  # between two atomics on one line
    launch_cycles: float = 4000  # of a whole kernel
    meeting_cycles: float = 2500  # for all of a kernel's programs to wait for each other
    host_cycles: float = 50000  # that a loop on the host takes for each launch
    overlapped_cycles: float = 0  # that programmatic dependent launch takes off those, where it is used

    def with_overlap(self) -> "Gpu":
        """A kernel's programs start as those of the one before it end, and wait on the GPU. No kernel lets the next
        start sooner: its programs would crowd on the processors that are free first, which costs more than it gains.
        Nor does it pay to prefetch the next kernel's weights into the cache.
        """
        if self.card and (self.card.backend != "cuda" or int(self.card.arch) < 90):
            return self
        return replace(self, launch_cycles=0.8 * self.launch_cycles, overlapped_cycles=0.2 * self.launch_cycles)


@dataclass(frozen=True)
class Cpu(Target):
    """A program is a task for a thread, and holds a row in its core's own cache. Sizes are in elements."""

    instructions_per_microsecond: float = 5e4  # on single elements, over all of its cores
    tile: int = 16384  # what one task takes on
    held: int = 2**18  # 32-bit values that stay in a core's cache
    chunk: int = 16384  # the least that is worth a task of its own in a split reduction
    looped_tile: int = 4096
    tasks_per_thread: int = 16  # so many keep each chunk of a split reduction in the cache
    row_bytes: int = 4096  # of one tile row, where a reduction runs across memory


H100 = Gpu("sm_90", "triton", 132, 50 * 2**20, card=Card("cuda", 90, 32))
MI300 = Gpu(
    "gfx942", "triton", 304, 32 * 2**20, card=Card("hip", "gfx942", 64), cycles_per_microsecond=2100,
    bytes_per_microsecond=5.3e6, warp_size=64, registers=2**17, shared_bytes=2**16, max_warps=16,
    has_descriptors=False, has_product_rates=False,
)  # fmt: skip
# The interpreter takes about as long for an instruction on any number of lanes, so it is described with wide warps.
INTERPRETER = Gpu(
    "interpreter", "triton", 1, 2**40, warp_size=256, max_threads=1024, max_warps=4, registers=2**18,
    shared_bytes=2**30, has_product_rates=False,
)  # fmt: skip
# Small tensors reach the multi-block, looped, split and tiled paths on this one.
TINY = Gpu(
    "tiny", "triton", 2, 8192, bytes_per_microsecond=4e3, warp_size=2, max_threads=32, registers=512, max_warps=4,
    max_thread_registers=64, launch_cycles=100, host_cycles=math.inf, has_product_rates=False,
)  # fmt: skip
TINY_CPU = Cpu("tiny", "cpp", 2, 8192, tile=64, held=128, chunk=64, looped_tile=64, tasks_per_thread=4, row_bytes=256)
TARGETS = {target.name: target for target in (H100, MI300, INTERPRETER, TINY)}


def cpu_with(threads: int) -> Cpu:
    return Cpu("cpu", "cpp", threads, threads * 2**20, vector_bytes=32)


def with_smaller_tiles(target: Target) -> Target:
    """To plan again for a card on which Triton has taken more shared memory than was expected."""
    return replace(target, shared_bytes=target.shared_bytes // 4) if isinstance(target, Gpu) else target
