"""Turns counts of events into a time. Every choice between kernels, tilings, splits and library calls ranks by it.

`rates.json` says what each event costs of each resource. `python -m benchmarks.fit` fits it to timings.
The programs that are resident on a processor share its memory bandwidth and its pipelines, and each also waits for its
own loads and barriers. A wave of programs takes as long as the slowest of those three, and somewhat longer where they
are close.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy import maximum, minimum

from fusegen.scheduler.target import Gpu

Numbers: TypeAlias = Any  # an array with an element for each tiling, or one number for all
Rates: TypeAlias = Mapping[str, Mapping[str, float]]

RATES_PATH = Path(__file__).with_name("rates.json")
RATES: Rates = json.loads(RATES_PATH.read_text())
REGISTER_UNIT, RESERVED_SHARED_BYTES = 8, 1024
REGISTER_DOUBT = 1.2  # ptxas may take so many times the estimate. A tiling on the edge of an occupancy then ranks lower
MOST_SPILLED = 1.1  # times the limit on registers. A kernel that needs more is not worth building


@dataclass
class Usage:
    programs: Numbers
    warps: Numbers
    is_uneven: Numbers = False  # its programs differ in length, so they do not run in waves
    shared_bytes: Numbers = 0
    fits: Numbers = True
    # Of one program, by event: outside of software pipelines, and inside, where loads go on while it computes.
    events: tuple[dict[str, Numbers], dict[str, Numbers]] = field(default_factory=lambda: ({}, {}))

    def add(self, events: Mapping[str, Numbers], times: Numbers = 1, is_pipelined: Numbers = 0) -> "Usage":
        """Registers are reused from turn to turn, so of those only the most counts."""
        shares = [(phase, times * n) for phase, n in zip(self.events, (1 - is_pipelined, is_pipelined)) if np.any(n)]
        for name, count in events.items():
            if name in RATES["registers"]:
                self.events[0][name] = maximum(self.events[0].get(name, 0), count)
            else:
                for phase, share in shares:
                    phase[name] = phase.get(name, 0) + count * share
        return self


def _cost(events: Mapping[str, Numbers], rates: Mapping[str, float]) -> Numbers:
    return sum(rate * events[name] for name, rate in rates.items() if name in events)


def registers_of(usage: Usage, rates: Rates = RATES) -> Numbers:
    return _cost(usage.events[0], rates["registers"])


def _slowest(order: Numbers, *cycles: Numbers) -> Numbers:
    """A norm, whose order would be 1 if they did not overlap at all, and infinite if they did perfectly."""
    most = functools.reduce(maximum, cycles) + 1e-9
    return most * sum((n / most) ** order for n in cycles) ** (1 / order)


def _resident(usage: Usage, gpu: Gpu, rates: Rates) -> tuple[Numbers, Numbers]:
    """The programs on a processor, and the share of their registers that spills.

    Each has two rows: for the estimate of the registers, and for a pessimistic one.
    """
    registers, threads = registers_of(usage, rates) * np.array([[1], [REGISTER_DOUBT]]), usage.warps * gpu.warp_size
    limit = minimum(gpu.max_thread_registers, gpu.registers // threads)
    allocated = threads * np.clip(np.ceil(registers / REGISTER_UNIT) * REGISTER_UNIT, REGISTER_UNIT, limit)
    by_shared_memory = (gpu.shared_bytes + RESERVED_SHARED_BYTES) // (usage.shared_bytes + RESERVED_SHARED_BYTES)
    by_threads = minimum(minimum(gpu.max_programs, gpu.max_threads // threads), gpu.registers // allocated)
    has_registers = maximum(usage.events[0].get("live_words", 0), registers[0] / MOST_SPILLED) < limit
    return minimum(by_threads, by_shared_memory) * (usage.fits & has_registers), maximum(registers / limit - 1, 0)


def _alone(usage: Usage, gpu: Gpu, rates: Rates) -> tuple[Numbers, Numbers]:
    """The cycles for which a program keeps its processor's busiest unit, and those that it takes with its waits."""
    shape, warps, busy, lifetime = rates["shape"], usage.warps, 0.0, 0.0
    for is_pipelined, events in enumerate(usage.events):
        cost = {resource: _cost(events, own) for resource, own in rates.items()}
        issuing, tensor = warps * cost["instructions"] / gpu.schedulers, cost["tensor"] / gpu.tensor_products
        first_level, alternating = warps * cost["lines"] + cost["shared"], minimum(issuing, tensor)
        units = _slowest(shape["unit_overlap"], issuing, tensor, first_level, cost["cache"], cost["dispatch"])
        units = units + shape["tensor_lockstep"] * alternating
        chain = (
            cost["latency"] + shape["instruction_cycles"] * cost["instructions"] + shape["tensor_wait"] * alternating
        )
        computing = _slowest(shape["unit_overlap"], units, chain)
        overlap = shape["prefetch_overlap"] if is_pipelined else 1
        busy, lifetime = busy + units, lifetime + _slowest(overlap, cost["waiting"], computing)
    return busy, lifetime


def microseconds(usage: Usage, gpu: Gpu, rates: Rates = RATES) -> Numbers:
    """Infinite where a program does not fit on a processor."""

    def total(resource: str) -> Numbers:
        return sum(_cost(events, rates[resource]) for events in usage.events)

    shape, (room, spilled), each = rates["shape"], _resident(usage, gpu, rates), usage.programs / gpu.processors
    resident, cycles_per_byte = maximum(room, 1), gpu.cycles_per_microsecond / gpu.bytes_per_microsecond
    reread = sum(events.get("reread_bytes", 0) for events in usage.events)
    in_use = minimum(resident, each) * gpu.processors * reread
    misses = 1 - minimum(shape["usable_cache"] * gpu.cache_bytes / maximum(in_use, 1), 1)
    memory = (total("memory") + shape["missed_bytes"] * misses * reread) * gpu.processors * cycles_per_byte
    busy, lifetime = _alone(usage, gpu, rates)
    queueing = np.where(usage.events[0].get("prefetches", 0), shape["prefetched_queueing"], shape["queueing"])

    def wave(count: Numbers) -> Numbers:
        """The more programs there are, the better one's waits are filled by another's work."""
        whole = np.ceil(count)
        order, alone = shape["overlap"], lifetime + queueing * count * memory
        others = busy * (whole**order - 1) ** (1 / order)  # its own share is in its lifetime
        return _slowest(shape["memory_overlap"], count * memory, _slowest(order, others, alone))

    waves, rest = np.divmod(each, resident)
    full, last = wave(resident), wave(maximum(rest, 1e-9)) * (rest > 0)
    uneven = maximum(each / resident * full, last) + shape["tail"] * lifetime
    cycles = (np.where(usage.is_uneven, uneven, waves * full + last) * (1 + shape["spilling"] * spilled)).mean(0)
    cycles = cycles + total("launches") * gpu.launch_cycles + total("serial_bytes") * cycles_per_byte
    cycles = cycles + usage.events[0].get("queued_atomics", 0) * gpu.atomic_cycles  # on one line, so one by one
    return np.where(room[0] >= 1, cycles / gpu.cycles_per_microsecond, np.inf)
