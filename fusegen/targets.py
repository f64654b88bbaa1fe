"""Finds the Target that describes each of this machine's devices."""

import functools
from dataclasses import replace

import torch

from fusegen.config import Options
from fusegen.scheduler.target import H100, INTERPRETER, MI300, TARGETS, Target


@functools.cache
def _card(index: int) -> Target:
    facts = torch.cuda.get_device_properties(index)
    like = MI300 if torch.version.hip else H100
    return replace(like, name=facts.name, processors=facts.multi_processor_count, cache_bytes=facts.L2_cache_size)


def generates_for(device: torch.device, options: Options) -> bool:
    """Ops on other devices run in ATen."""
    return device.type == "cuda" or (device.type == "cpu" and options.cpu_target != "aten")


def target_of(device: torch.device, options: Options) -> Target:
    if options.target != "auto":
        return TARGETS[options.target]
    return _card(device.index) if device.type == "cuda" else INTERPRETER


def machine_facts(options: Options) -> list[object]:
    """All about this machine that can change what a graph compiles to."""
    cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return [torch.__version__, *map(_card, cards)]
