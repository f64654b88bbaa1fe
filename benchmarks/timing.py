"""Clocks: wall time, kernel time, and the device's copy bandwidth."""

import statistics
import time

import torch

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
ON_GPU = DEVICE == "cuda"

LOOP_SECONDS = 0.04
LOOPS, LEAST_CALLS = 7, 3 if ON_GPU else 1  # on a CPU, one call can take a second

# A GPU that is shared goes to each process for a millisecond or two at a time.
HELD_UP_SECONDS, QUIET_SECONDS = 0.0005, 0.005


def synchronize():
    if ON_GPU:
        torch.cuda.synchronize()


def wall_us(step):
    """Microseconds a call: the median of several timed loops."""

    def loop(calls):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize()
        return (time.perf_counter() - start) / calls

    calls = max(LEAST_CALLS, min(1000, int(LOOP_SECONDS / loop(LEAST_CALLS))))
    return statistics.median(loop(calls) for _ in range(LOOPS)) * 1e6


def kernel_profile(step, calls=5):
    """The kernel time and launches of one call, and its slowest kernels. Needs a GPU.

    The profiler stays attached and slows later launches, so take wall times first.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            step()
        synchronize()
    kernels = [
        {"name": event.key[:90], "us": event.device_time_total / calls, "launches": event.count / calls}
        for event in profile.key_averages()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    if not kernels:
        raise RuntimeError("the profiler saw no kernel")
    kernels.sort(key=lambda kernel: -kernel["us"])
    return {
        "gpu_us": sum(kernel["us"] for kernel in kernels),
        "launches": sum(kernel["launches"] for kernel in kernels),
        "kernels": kernels[:25],
    }


def start_profiler():
    """Pay for the profiler's slow first use, which processes can do side by side."""
    kernel_profile(lambda: torch.zeros(1, device=DEVICE), calls=1)


def device_falls_quiet(round_trip, patience_s=3):
    """Wait out other processes' kernels, which show as delays in `round_trip`, a tiny launch that is waited for."""
    start = now = last_delay = time.perf_counter()
    while now - last_delay < QUIET_SECONDS:
        if now - start > patience_s:
            return False
        round_trip()
        before, now = now, time.perf_counter()
        if now - before > HELD_UP_SECONDS:
            last_delay = now
    return True


def copy_bandwidth():
    """Bytes read and written in a microsecond by a large copy."""
    source = torch.rand(2**28 if ON_GPU else 2**20, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / wall_us(lambda: target.copy_(source))
