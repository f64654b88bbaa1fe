"""Compile a chain of N and of 10 N pointwise ops, and a cat of M and of 10 M tensors.

    python -m benchmarks.scaling --chain 500 --cat 200

Each compile has a process and empty caches of its own, and follows a tiny one that pays for imports.

  first      seconds for the whole first call: Dynamo, the backend, building kernels and running them
  backend    seconds inside the backend, and the peak of the Python memory that it allocates
  own        the same, less what aot_eager takes to trace that graph
  growth     the larger graph's figure over the smaller one's; 10 is linear

An own figure is a difference of two measurements, so it is noisy where it is small beside the backend figure.
"""

import os
import sys

from benchmarks import cli, report
from benchmarks.results import Results, describe_machine
from benchmarks.scaling.measure import GRAPHS, Compile
from benchmarks.workers import call_together, start_fork_server, workers_for

TRACING = "aot_eager"
FACTOR = 10
COLUMNS = ("first s", "backend s", "own s", "backend MB", "own MB")


def figures(results, row):
    tracing = results.find(row["workload"], TRACING) if row["backend"] != TRACING else None

    def own(figure):
        return row[figure] - tracing[figure] if tracing and figure in row else None

    return row["first_s"], row["backend_s"], own("backend_s"), row.get("backend_mb"), own("backend_mb")


def growth(small, large):
    return large / small if small and large and min(small, large) > 0 else None


def table(results):
    def line(name, backend, values):
        return f"{name:16}{backend:12}" + "".join(report.cell(value, ".2f", 12) for value in values)

    machine = results.machine
    lines = [f"{machine['name']}, torch {machine['torch']}", " " * 28 + "".join(f"{name:>12}" for name in COLUMNS)]
    for graph in results.groups:
        for backend in results.backends:
            measured = []
            for row in (row for row in results.rows if (row["group"], row["backend"]) == (graph, backend)):
                if "failed" in row:
                    lines.append(f"{line(row['workload'], backend, [])}FAILED {report.reason(row)}")
                else:
                    measured.append(figures(results, row))
                    lines.append(line(row["workload"], backend, measured[-1]))
            if len(measured) == 2:
                lines.append(line("  growth", backend, map(growth, *measured)))
    return "\n".join(lines)


def run(args, graphs):
    cli.configure_environment(args.jobs)
    context = start_fork_server()
    results = Results("scaling", describe_machine(), cli.recorded_settings(args))
    results.rows = [
        {"workload": f"{graph}_{size}", "group": graph, "size": size, "backend": backend}
        for graph in graphs
        for size in (vars(args)[graph], vars(args)[graph] * FACTOR)
        for backend in dict.fromkeys([TRACING, *args.backends])
    ]
    tasks = [(row, memory) for memory in ([False] if args.no_memory else [False, True]) for row in results.rows]
    for start in range(0, len(tasks), args.jobs):
        batch = tasks[start : start + args.jobs]
        with cli.scratch_folder() as scratch:
            compiles = [
                Compile(
                    row["group"],
                    row["size"],
                    row["backend"],
                    args.options,
                    os.path.join(scratch, str(i)),
                    trace_memory=memory,
                )
                for i, (row, memory) in enumerate(batch)
            ]
            with workers_for(context, compiles) as workers:
                for (row, _), fields in zip(batch, call_together(workers, "measure", args.patience)):
                    row.update(fields)
    return results


def main(argv=None):
    jobs = max(1, min(8, cli.CORES // 2))
    parser = cli.make_parser("python -m benchmarks.scaling", __doc__, backends="fusegen", jobs=jobs)
    parser.add_argument("--chain", type=cli.positive, default=500, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--cat", type=cli.positive, default=200, metavar="M", help="(default: %(default)s)")
    parser.add_argument("--no-memory", action="store_true", help="skip the slow compiles that measure memory")
    args = parser.parse_args(argv)
    if args.load:
        print(table(cli.load(parser, args.load, "scaling")))
        return 0
    results = run(args, cli.select(parser, args.only, {graph: graph for graph in GRAPHS}))
    print(table(results))
    if args.json:
        results.save(args.json)
    return cli.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
