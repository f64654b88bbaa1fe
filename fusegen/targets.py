"""Finds the Target that describes each of this machine's devices."""

import functools
import warnings
from dataclasses import replace

import torch

from fusegen.capture.attention.matching import Readiness
from fusegen.config import Options
from fusegen.runtime.cpp import toolchain
from fusegen.runtime.triton.building import card_of
from fusegen.scheduler.target import H100, INTERPRETER, MI300, TARGETS, TINY_CPU, Gpu, Target, cpu_with


@functools.cache
def _card(index: int) -> Gpu:
    facts = torch.cuda.get_device_properties(index)
    like = MI300 if torch.version.hip else H100
    clock, memory_clock = (getattr(facts, name, 0) / 1e3 for name in ("clock_rate", "memory_clock_rate"))  # from kHz
    bandwidth = memory_clock * 2 * getattr(facts, "memory_bus_width", 0) / 8  # memory transfers twice in a cycle
    return replace(
        like,
        name=facts.name,
        card=card_of(index),
        processors=facts.multi_processor_count,
        cache_bytes=facts.L2_cache_size,
        cycles_per_microsecond=clock or like.cycles_per_microsecond,
        bytes_per_microsecond=bandwidth or like.bytes_per_microsecond,
        has_descriptors=like.has_descriptors and facts.major >= 9,
        has_product_rates=like.has_product_rates and facts.major == 9,
        warp_size=facts.warp_size,
        max_threads=facts.max_threads_per_multi_processor,
        registers=getattr(facts, "regs_per_multiprocessor", like.registers),
        shared_bytes=getattr(facts, "shared_memory_per_block_optin", like.shared_bytes),
    )


@functools.cache
def _warn_of_no_compiler() -> None:
    warnings.warn(
        f"fusegen found no C++ compiler, so ops on CPU tensors run in ATen. {toolchain.ADVICE}.", stacklevel=2
    )


def _cpu_choice(options: Options) -> str:
    """What "auto" comes to on this machine."""
    if options.cpu_target != "auto":
        return options.cpu_target
    if options.target != "auto":  # whoever names a GPU wants to see its kernels
        return "interpreter"
    return "cpp" if toolchain.compiler() else "aten"


def generates_for(device: torch.device, dtype: torch.dtype, options: Options) -> bool:
    """Ops on other tensors run in ATen."""
    if device.type == "cpu" and _cpu_choice(options) == "aten":
        if options.cpu_target == "auto":
            _warn_of_no_compiler()
        return False
    return device.type in ("cpu", "cuda") and target_of(device, options).supports(dtype)


def target_of(device: torch.device, options: Options) -> Target:
    if device.type == "cpu" and _cpu_choice(options) == "cpp":
        return TINY_CPU if options.target == "tiny" else cpu_with(torch.get_num_threads())
    gpu = TARGETS.get(options.target) or (_card(device.index) if device.type == "cuda" else INTERPRETER)
    # Without CUDA graphs the host is slower than the gaps that this closes, and a profile would count waits as work.
    return gpu.with_overlap() if options.cuda_graphs else gpu


def plans_for_gpu(device: torch.device, options: Options) -> bool:
    named = TARGETS.get(options.target)
    return device.type == "cuda" or bool(named and named.card and _cpu_choice(options) == "interpreter")


def attention_readiness(device: torch.device, options: Options) -> Readiness:
    target = target_of(device, options) if generates_for(device, torch.float32, options) else None
    if not target or options.attention == "library":
        return Readiness.NEVER
    if options.attention == "generated":
        return Readiness.ALWAYS
    if not isinstance(target, Gpu):
        return Readiness.IF_TALL
    return Readiness.IF_FASTER if target.has_product_rates else Readiness.IF_NEEDED


def machine_facts(options: Options) -> list[object]:
    """All about this machine that can change what a graph compiles to."""
    cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return [torch.__version__, _cpu_choice(options), torch.get_num_threads(), *map(_card, cards)]
