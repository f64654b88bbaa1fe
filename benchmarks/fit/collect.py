"""Times tilings of the saved nests on this machine's card. Processes build side by side, and take turns on the card."""

import contextlib
import functools
import multiprocessing
import operator
import os
import random
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import filelock
import numpy as np
import torch

from benchmarks.fit.records import CARDS, Timing, add_timings, case_lines, decoded, timings_of
from fusegen import runtime
from fusegen.config import resolve
from fusegen.ir.buffers import View
from fusegen.ir.sizes import Hints
from fusegen.runtime.triton.worker import usage_of
from fusegen.scheduler.cost.model import microseconds
from fusegen.scheduler.fusion.horizontal import pack
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.plans import Candidate, Nest
from fusegen.scheduler.tiling.gpu import part_of
from fusegen.scheduler.tiling.nests import usual_nest
from fusegen.scheduler.tiling.proposals import proposals
from fusegen.scheduler.tiling.ranking import tiling_in, usages
from fusegen.scheduler.tiling.split_reductions import split_as_ranked
from fusegen.tuning.autotune import built, scratch_tensors, time_runs

HINTS = Hints({})
PLAUSIBLE = 1.4  # times the best predicted time: the range from which further tilings are drawn


def tilings_to_time(case, gpu, best, drawn, is_new=True):
    """The model's best, and for a new case others at random, so that the fit also sees what it now misjudges."""
    found = usages(case.nest, proposals(case.nest, HINTS, gpu), HINTS, gpu, may_split=True)
    table, times = map(np.concatenate, zip(*((table, microseconds(usage, gpu)) for table, usage in found)))
    times, order = np.unique(times.round(6), return_index=True)
    others = [n for n, taken in zip(order[best:], times[best:]) if is_new and taken < PLAUSIBLE * times[0]]
    return [
        tiling_in(table[n]) for n in (*order[:best], *random.Random(case.name).sample(others, min(drawn, len(others))))
    ]


def launches_for(nest, tiling, gpu):
    """With those that a split adds."""
    nest = replace(nest, candidates=(Candidate(0, tiling),))
    first, *later = split_as_ranked(nest, "partial", HINTS)
    later = [loop if isinstance(loop, Nest) else usual_nest(normalize(loop, HINTS), HINTS) for loop in later]
    own, *others = (next(pack([each], resolve(None, None), HINTS, gpu)) for each in (first, *later))
    return [replace(own, parts=(part_of(first, tiling, HINTS, gpu),)), *others]


def _library_call(call, tensor):
    def real(arg):
        return (
            tensor(arg.buffer.storage).as_strided(arg.shape, arg.strides, arg.offset) if isinstance(arg, View) else arg
        )

    (root, _, path), args, keywords = call[0].partition("."), call[1], call[2]
    function = operator.attrgetter(path)({"torch": torch, "runtime": runtime}[root])
    return functools.partial(function, *map(real, args), **{name: real(arg) for name, arg in keywords})


def _times(case, kernels, calls_library, gpu):
    tensor = scratch_tensors([case.nest], HINTS)
    is_tf32 = any(dot.data == "tf32" for dot in case.nest.dots)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_tf32
    runs = {tiling: lambda own=own: [each.launch(tensor, HINTS) for each in own] for tiling, own in kernels.items()}
    runs |= {None: _library_call(case.call, tensor)} if calls_library else {}
    nothing, *times = time_runs([lambda: None, *runs.values()], gpu)  # the events take some time themselves
    return {tiling: taken - nothing for tiling, taken in zip(runs, times)}


def _timed(job):
    line, card, done, choose = job
    case, gpu = decoded(line, "cuda:0"), CARDS[card]
    tilings = [t for t in dict.fromkeys([None] if case.call else choose(case, gpu, is_new=not done)) if t not in done]
    kernels = {t: [built(launch, HINTS, gpu.card) for launch in launches_for(case.nest, t, gpu)] for t in tilings if t}
    kernels = {tiling: own for tiling, own in kernels.items() if not any(each.binary.exception() for each in own)}
    binaries = {tiling: own[0].binary.result() for tiling, own in kernels.items()}
    sizes = {tiling: (usage_of(binary.image)[0], binary.shared_bytes) for tiling, binary in binaries.items()}
    with _turn:
        times = _times(case, kernels, None in tilings, gpu)
        torch.cuda.empty_cache()
    return [Timing(case.name, tiling, taken, *sizes.get(tiling, ())) for tiling, taken in times.items()]


def _attempted(job):
    try:
        return _timed(job)
    except Exception as error:
        print(f"{decoded(job[0]).name}: {error!r}", flush=True)
        if "CUDA" in str(error):  # this process has lost the card, and the pool starts another
            os._exit(1)
        return []


def _start(turn):
    global _turn
    _turn = filelock.FileLock(turn)  # a process that dies lets go of it


def collect(folder, card, choose, jobs, seconds, only):
    """Adds to the card's timings those that it lacks. `choose` gives the tilings of a case; `only` matches its name."""
    known, lines, context = timings_of(folder, card), case_lines(folder), multiprocessing.get_context("fork")
    named = ((decoded(line).name, line) for line in lines)
    work = [(line, card, {t.tiling for t in known.get(n, ())}, choose) for n, line in named if re.search(only, n)]
    random.Random(0).shuffle(work)  # so that a run that is cut short has some of every kind
    deadline, count = time.monotonic() + seconds, 0
    with context.Pool(jobs, _start, [Path(tempfile.mkdtemp(), "turn")]) as pool:
        results = pool.imap_unordered(_attempted, work)
        with contextlib.suppress(multiprocessing.TimeoutError):
            for _ in work:
                add_timings(folder, card, results.next(max(deadline - time.monotonic(), 0)))
                count += 1
    print(f"timed {count} of {len(work)} cases")
