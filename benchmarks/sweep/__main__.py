"""Time memory-bound programs over many widths, to find the shapes on which a backend is slow.

    python -m benchmarks.sweep --backends eager,inductor,fusegen --json sweep.json
    python -m benchmarks.sweep --load sweep.json --plot sweep.png

Ten families (softmax; RMS norm forward, and with its backward; a broadcast bias and ReLU; sum and argmax over the
first, a middle and the last axis) run at eight widths from 7 to 4,194,304, in bf16 or fp32, on an input of 200 MiB.
Points are checked against eager, and then timed one at a time. The speed-up is in kernel time.

The floor counts each input read once and each output written once. Softmax and RMS norm need a row again after
reducing it. Up to 512 KiB the row counts as staying on the chip; past that, the floor counts a second read. In RMS
norm's backward pass the limit is on the input's row and the gradient's row together.
"""

import os
import sys

from benchmarks import cli, report
from benchmarks.backends import CompileSettings
from benchmarks.results import Results, describe_machine
from benchmarks.sweep.points import SMALL_WIDTHS, WIDTHS, make_points
from benchmarks.sweep.run import run_points
from benchmarks.timing import DEVICE
from benchmarks.workers import start_fork_server
from benchmarks.workload import Setup

CLIFF = 0.6  # of the floor


def cliffs(results):
    """The compiled points that are far from the floor or slower than eager."""
    lines = []
    for row in results.rows:
        share, speedup = results.floor_share(row), results.ratio(row, "eager", "gpu_us")
        if row["backend"] != "eager" and share and (share < CLIFF or (speedup or 1) < 1):
            lines.append(report.row_lines(results, row))
    return "\n".join([f"\nBelow {CLIFF:.0%} of the floor, or slower than eager: {len(lines)}", *lines])


def run(args, points):
    cli.configure_environment(args.jobs)
    context = start_fork_server()
    results = Results("sweep", describe_machine(), cli.recorded_settings(args))
    print(report.banner(results), report.heading(), sep="\n", flush=True)
    with cli.scratch_folder() as scratch:
        for row in run_points(
            context,
            points,
            cli.eager_first(args.backends),
            setup=Setup(DEVICE, args.small, args.shrink),
            settings=CompileSettings(args.dynamic, args.options),
            cache=os.path.abspath(args.cache or scratch),
            jobs=args.jobs,
            patience_s=args.patience,
        ):
            results.rows.append(row)
            print(report.row_lines(results, row, args.kernels), flush=True)
            if args.json and len(results.rows) % 16 == 0:
                results.save(args.json)
    if args.json:
        results.save(args.json)
    print(f"\n{report.summary(results)}")
    return results


def widths(text):
    return [cli.positive(width) for width in cli.names(text)]


def main(argv=None):
    parser = cli.make_parser("python -m benchmarks.sweep", __doc__, backends="eager,fusegen", jobs=min(16, cli.CORES))
    cli.add_kernel_flags(parser)
    parser.add_argument("--widths", type=widths, help="other widths, separated by commas")
    parser.add_argument("--both-dtypes", action="store_true", help="run every width in bf16 and in fp32")
    parser.add_argument("--plot", metavar="FILE", help="draw the results; needs matplotlib")
    args = parser.parse_args(argv)
    if args.load:
        results = cli.load(parser, args.load, "sweep")
        print(report.table(results, args.kernels))
    else:
        points = make_points(args.widths or (SMALL_WIDTHS if args.small else WIDTHS), args.both_dtypes)
        selected = cli.select(parser, args.only, {point.name: point.family for point in points})
        results = run(args, [point for point in points if point.name in selected])
    if results.on_gpu:
        print(cliffs(results))
    if args.plot:
        from benchmarks.sweep.plot import plot

        plot(results, args.plot)
    return 0 if args.load else cli.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
