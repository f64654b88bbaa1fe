"""Fits the cost model's rates by least squares, and measures its errors on the programs that were left out."""

import json
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.fit.records import CARDS, case_lines, decoded, timings_of
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.model import RATES, RATES_PATH, Usage, microseconds, registers_of
from fusegen.scheduler.cost.untiled import library_events, spread_out
from fusegen.scheduler.tiling.ranking import tiling_in, usages

HINTS = Hints({})
ATTENTION_WEIGHT = 2  # its kernels take long to build, so there are few timings of them
LONG, SHORT_WEIGHT = 15, 0.5  # microseconds, and the weight of a nest that takes less
INERTIA = 0.15  # keeps a rate that few timings bear on from running away
HIGHEST_ORDER = 12.5  # of a norm
SMALL_ERROR = 0.15  # beyond it, an error counts linearly
# These define a unit, or stand for a step that least squares cannot follow.
FIXED = {("lines", "lines"), ("tensor", "products"), ("memory", "bytes")}
# Set from a permutation of short axes, whose scattered stores took 3.7 times as long. A fit puts it too low for that.
FIXED |= {("cache", "partial_sectors")}
FITTED = CARDS["H200"]  # other cards only test the rates
BLUR, REGRET_WEIGHT = 0.015, 25
RANKING_WEIGHT = 1.5  # of the differences between one nest's tilings, beside its overall time
FAR_BEHIND = 1.5  # times its nest's best: for a tiling that slow, it matters little how much slower it is predicted


class Sample(NamedTuple):
    """All the timings of one card, as arrays."""

    gpu: object
    usage: Usage
    timings: list
    taken: np.ndarray
    case: np.ndarray  # a number for each
    kind: np.ndarray
    is_held_out: np.ndarray


def kind_of(case):
    nest = case.nest
    if nest.dots and any(word in case.program for word in ("convolution", "layer", "shared_window")):
        return "library convolutions" if case.call else "convolutions"
    if case.call or nest.multiplies:
        return "library products" if case.call else "attention" if nest.walks else "products"
    return "reductions and scans" if nest.combines else "pointwise"


def _joined(parts):
    def column(values):
        return np.concatenate([np.broadcast_to(v, part.programs.shape) for v, part in zip(values, parts)]).astype(float)

    phases = zip(*(part.events for part in parts))
    events = tuple({name: column(each.get(name, 0) for each in own) for name in set().union(*own)} for own in phases)
    *fields, fits = (column(vars(part)[name] for part in parts) for name in [*vars(parts[0])][:-1])
    return Usage(*fields, fits > 0, events)


def sample_of(cases, known, gpu):
    parts, rows = [], []
    for number, case in enumerate(cases):
        timed = {timing.tiling: timing for timing in known.get(case.name, ()) if 0 < timing.microseconds < np.inf}
        found = (
            [([None], spread_out(*library_events(case.nest, *case.call[:2], HINTS, gpu), gpu))]
            if None in timed
            else usages(case.nest, [*timed], HINTS, gpu)
        )
        for table, usage in found:
            parts.append(usage)
            rows += [
                (
                    timed[None if row is None else tiling_in(row)],
                    number,
                    kind_of(case),
                    case.is_held_out or gpu is not FITTED,
                )
                for row in table
            ]
    timings, *columns = zip(*rows)
    return Sample(gpu, _joined(parts), timings, np.array([t.microseconds for t in timings]), *map(np.array, columns))


def samples_in(folder):
    cases = [decoded(line) for line in case_lines(folder)]
    return {card: sample_of(cases, known, gpu) for card, gpu in CARDS.items() if (known := timings_of(folder, card))}


def _best_of_case(sample, values):
    best = np.full(sample.case.max() + 1, np.inf)
    np.minimum.at(best, sample.case, values)
    return best[sample.case]


def predicted(sample, rates):
    return microseconds(sample.usage, sample.gpu, rates)


def _time_residuals(sample, rates):
    error = np.log((times := np.minimum(predicted(sample, rates), 1e9)) / sample.taken)
    counts = (times < 1e9) & ~sample.is_held_out
    error, behind = np.where(counts, error, 0), sample.taken / _best_of_case(sample, sample.taken)
    weight = counts / behind**4
    mean = (np.bincount(sample.case, weight * error) / np.maximum(np.bincount(sample.case, weight), 1e-9))[sample.case]
    relative = np.where((behind > FAR_BEHIND) & (error > mean), 0.3, 1) * (error - mean) / behind
    overall = mean * counts * np.sqrt(8 / np.bincount(sample.case)[sample.case])
    # How far behind the first choice is likely to be, if the predictions are blurred a little.
    chance = counts * (_best_of_case(sample, times) / times) ** (1 / BLUR)
    regret = np.bincount(sample.case, chance * np.log(behind)) / np.maximum(np.bincount(sample.case, chance), 1e-9)
    weight = np.where(_best_of_case(sample, sample.taken) > LONG, 1, SHORT_WEIGHT) * counts
    weight *= np.where(sample.kind == "attention", ATTENTION_WEIGHT, 1)
    regret *= np.bincount(sample.case, weight) / np.maximum(np.bincount(sample.case), 1)
    return np.concatenate([overall, RANKING_WEIGHT * relative * weight, REGRET_WEIGHT * regret])


def _register_residuals(sample, rates):
    """ptxas stops at a limit, beyond which it spills."""
    built = np.array([timing.registers for timing in sample.timings])
    limit = np.minimum(
        sample.gpu.max_thread_registers, sample.gpu.registers // (sample.usage.warps * sample.gpu.warp_size)
    )
    counts = (built > 0) & ~sample.is_held_out
    return np.log(np.minimum(registers_of(sample.usage, rates), limit)[counts] / built[counts])


def _fitted(rates, keys, residuals, samples, steps):
    def with_values(values):
        changed = {resource: dict(own) for resource, own in rates.items()}
        for (resource, event), value in zip(keys, values):
            changed[resource][event] = float(value)
        return changed

    def every_residual(factors):
        own = (residuals(sample, with_values(factors * start)) for sample in samples.values())
        return np.concatenate([*own, INERTIA * (factors - 1)])

    start, is_order = (
        np.array([rates[r][event] for r, event in keys]),
        np.array([e.endswith("overlap") for _, e in keys]),
    )
    bounds = np.where(is_order, 1 / start, 1e-3), np.where(is_order, HIGHEST_ORDER / start, np.inf)
    settings = {"loss": "soft_l1", "f_scale": SMALL_ERROR, "diff_step": 1e-3, "x_scale": "jac", "max_nfev": steps}
    found = least_squares(every_residual, np.ones(len(keys)), bounds=bounds, **settings)
    return with_values(found.x * start), found.cost


def fitted(rates, samples, steps=30):
    """The registers first, to what ptxas took, and then the rest to the times."""
    keys = [(resource, event) for resource, own in rates.items() for event in own if (resource, event) not in FIXED]
    rates, _ = _fitted(rates, [key for key in keys if key[0] == "registers"], _register_residuals, samples, steps)
    return _fitted(rates, [key for key in keys if key[0] != "registers"], _time_residuals, samples, steps)


def errors(sample, rates, chosen):
    """Of each chosen nest's first choice: how far its predicted time is off, and how far it is behind the best."""
    times, best = predicted(sample, rates), _best_of_case(sample, sample.taken)
    order = np.lexsort((times, sample.case))
    first = order[np.unique(sample.case[order], return_index=True)[1]]
    first = first[chosen[first]]
    return np.abs(times[first] / sample.taken[first] - 1), sample.taken[first] / best[first] - 1


def report(samples, rates, is_held_out=True):
    yield "| card | kernels | nests | error: median | worst | first choice behind the best: median | mean | worst |"
    yield "|---|---|--:|--:|--:|--:|--:|--:|"
    for card, sample in samples.items():
        for kind in dict.fromkeys(sample.kind):
            off, behind = errors(sample, rates, (sample.kind == kind) & (sample.is_held_out == is_held_out))
            if len(off):
                figures = [
                    f"{n:.0%}" for n in (np.median(off), off.max(), np.median(behind), behind.mean(), behind.max())
                ]
                figures[2:] = [""] * 3 if kind.startswith("library") else figures[2:]
                yield f"| {card} | {kind} | {len(off)} | {' | '.join(figures)} |"


def _rises_without(rates, samples):
    """For each rate: how much the squared error grows if it is dropped, and the others stay."""

    def loss(changed, residuals):
        squares = np.concatenate([residuals(sample, changed) for sample in samples.values()]) ** 2
        return np.sqrt(1 + squares / SMALL_ERROR**2).sum() - len(squares)

    for resource, own in rates.items():
        residuals = _register_residuals if resource == "registers" else _time_residuals
        for event in (event for event in own if not event.endswith(("overlap", "doubt"))):
            yield loss({**rates, resource: own | {event: 0}}, residuals) / loss(rates, residuals) - 1, resource, event


def fit_and_report(folder, writes, lists_needs):
    samples = samples_in(folder)
    rates, _ = fitted(RATES, {card: sample for card, sample in samples.items() if sample.gpu is FITTED})
    rates = {resource: {event: float(f"{rate:.3g}") for event, rate in own.items()} for resource, own in rates.items()}
    if writes:
        RATES_PATH.write_text(json.dumps(rates, indent=1) + "\n")
    new, old = (np.concatenate([predicted(sample, each) for sample in samples.values()]) for each in (rates, RATES))
    moved = np.abs(np.log(new[fits := np.isfinite(new + old)] / old[fits]))
    count = sum((~sample.is_held_out).sum() for sample in samples.values())
    print(f"Fitted {sum(map(len, rates.values()))} rates to {count} timings.")
    print(f"The median prediction differs by {np.median(moved):.1%} from that of the rates in use.")
    print("On the programs and cards that were left out:", *report(samples, rates), sep="\n")
    for rise, resource, event in sorted(_rises_without(rates, samples)) if lists_needs else ():
        print(f"{rise:8.1%} more error without {resource}: {event}")
