"""Race torch.compile backends against eager.

    python -m benchmarks --backends eager,inductor,fusegen --only reduction,adamw_gpt2 --json out.json

A backend is `eager`, `native` (PyTorch's fused optimizer, where there is one), or NAME[:MODE] as torch.compile takes
them; `aot_eager` shows what tracing alone costs. Each (workload, backend) pair gets a process and empty caches of its
own. A batch of pairs compiles side by side and is checked; then each is timed alone, while the others sleep.

  wall      microseconds a call, the median of seven timed loops
  gpu       microseconds of kernel time a call, from the profiler
  speed-up  eager's wall time over this row's
  floor     the share of the copy bandwidth: the time of the workload's least traffic, over gpu
  launches  kernels and copies a call
  first     seconds that the first call took, compiling included; fair only with --jobs 1
  peak      the most memory allocated while timing, inputs included. It may miss the pools of CUDA graphs;
            the JSON's reserved_mb has all that PyTorch holds
  error     the worst relative L2 distance from eager, over outputs, gradients and changes of state;
            past 0.1 (0.3 with dropout, or the workload's own) the row fails, and so does the run

    python -m benchmarks --survey --only drawn,matmul --seed 401-410 --backends inductor,fusegen

A survey is for hundreds of rows. Its workers are reused, and each is timed while the others are paused. It gives no
wall and no first, and its speed-up is in kernel time. With several seeds, a drawn workload has a row for each.

Without a GPU the workloads run on the CPU, and by default they are the pointwise and reduction ones, an eighth as tall.

See also `python -m benchmarks.sweep` and `python -m benchmarks.scaling`.
"""

import itertools
import os
import signal
import sys
from contextlib import closing

from benchmarks import cli, report
from benchmarks.backends import CompileSettings
from benchmarks.race import Trial, run_race
from benchmarks.results import Results, describe_machine
from benchmarks.survey import run_survey
from benchmarks.timing import DEVICE, ON_GPU
from benchmarks.workers import start_fork_server, usable_context
from benchmarks.workload import SEEDED_GROUPS, Setup
from benchmarks.workloads import WORKLOADS


def draws(name, seeds):
    """The label and the seed of each run of a workload. Only some groups depend on the seed."""
    if len(seeds) > 1 and WORKLOADS[name].group in SEEDED_GROUPS:
        return [(f"{name}@{seed}", seed) for seed in seeds]
    return [(name, seeds[0])]


def make_trials(args, pairs, scratch):
    settings = CompileSettings(args.dynamic or None, args.options)
    trials = []
    for name, its_pairs in itertools.groupby(pairs, key=lambda pair: pair[0]):
        for (label, seed), (_, backend) in itertools.product(draws(name, args.seeds), its_pairs):
            # Compilers remember their folders, so a worker that is reused cannot move to another.
            folder = "survey" if args.survey else os.path.join(label, backend.replace(":", "-"))
            cache = os.path.abspath(os.path.join(args.cache or scratch, folder))
            trials.append(Trial(name, backend, Setup(DEVICE, args.small, args.shrink, seed), settings, cache, label))
    return trials


def record(args, results, rows):
    """Print rows as they come. A run that is cut short still saves those that it printed."""
    try:
        for row in rows:
            results.rows.append(row)
            print(report.row_lines(results, row, args.kernels), flush=True)
            if args.json and len(results.rows) % args.jobs == 0:
                results.save(args.json)
    finally:
        if args.json and results.rows:
            results.save(args.json)


def run(args, pairs):
    cli.configure_environment(args.jobs, args.survey)
    libraries = list(dict.fromkeys(module for name, _ in pairs for module in WORKLOADS[name].imports))
    context = start_fork_server(libraries)
    results = Results("race", describe_machine(), cli.recorded_settings(args))
    if libraries:
        context = usable_context(context)
    print(report.banner(results), report.heading(), sep="\n", flush=True)
    run_trials = run_survey if args.survey else run_race
    with (
        cli.scratch_folder() as scratch,
        closing(run_trials(context, make_trials(args, pairs, scratch), args.jobs, args.patience)) as rows,
    ):
        record(args, results, rows)
    print(f"\n{report.summary(results)}")
    return results


def main(argv=None):
    parser = cli.make_parser(
        "python -m benchmarks", __doc__, backends="eager,inductor,fusegen", jobs=min(12, cli.CORES)
    )
    cli.add_kernel_flags(parser)
    add = parser.add_argument
    add("--seed", dest="seeds", type=cli.seeds, default="0", help="for the drawn groups, as in 7,41-50 (default: 0)")
    add("--survey", action="store_true", help="reuse the workers: far quicker, but no wall times or first calls")
    add("--list", action="store_true", help="name the workloads and run nothing")
    args = parser.parse_args(argv)
    if args.load:
        print(report.table(cli.load(parser, args.load, "race"), args.kernels))
        return 0
    only = args.only or ([] if ON_GPU or args.small or args.list else report.KERNEL_GROUPS)
    selected = cli.select(parser, only, {name: entry.group for name, entry in WORKLOADS.items()})
    if args.list:
        print("\n".join(f"{WORKLOADS[name].group:11}{name}" for name in selected))
        return 0
    pairs = [
        (name, backend)
        for name in selected
        for backend in cli.eager_first(args.backends)
        if backend != "native" or WORKLOADS[name].has_native
    ]
    if not pairs:
        parser.error("none of these backends runs on these workloads")
    return cli.exit_status(run(args, pairs))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwind, or paused workers would stay so
    sys.exit(main())
