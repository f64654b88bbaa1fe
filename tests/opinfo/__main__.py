"""Compares fusegen with eager on a seeded draw of OpInfo samples. A second run resumes where the first stopped."""

import argparse
import fnmatch
import json
import math
import os
import sys
import time
from pathlib import Path

STARTED = time.monotonic()
# Both must be set before torch is imported: workers are forked, so this process may start neither CUDA nor threads.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("FUSEGEN_CPU_TARGET", "interpreter")

import torch  # noqa: E402

import fusegen.backend  # noqa: E402, F401
from tests.opinfo import catalog, draw, report, workers  # noqa: E402

ROOT = Path(__file__).parents[2]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfo", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--jobs", type=int, default=os.cpu_count(), help="worker processes")
    add("--samples", type=int, default=3, help="trials for each op and dtype")
    add("--dtypes", nargs="+", choices=draw.DTYPES, default=list(draw.DTYPES))
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="entries to run, such as 'nn.functional.*pool*'")
    add("--seed", type=int, default=0)
    add("--time-limit", type=float, default=math.inf, metavar="SECONDS", help="for the whole run, start-up included")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for one trial")
    add("--results", type=Path, help="the file of records, one a line (default: under build/)")
    add("--redo", nargs="+", default=[], metavar="VERDICT", help="run trials with these verdicts again, or 'all'")
    add("--write-table", action="store_true", help="write the results into docs/ops.md")
    add("--verbose", action="store_true", help="print every trial, with tracebacks and warnings")
    return parser.parse_args()


def load(path):
    """The latest record of each case. A run that was killed may have left half a line."""
    lines = path.read_text().splitlines() if path.exists() else []
    records = [json.loads(line) for line in lines if line.endswith("}")]
    return {draw.Case(record["op"], record["dtype"], record["number"]): record for record in records}


def run(cases, path, args):
    settings = {name: getattr(args, name) for name in ("device", "seed", "jobs", "timeout", "verbose")}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        for record in workers.run_cases(cases, deadline=STARTED + args.time_limit, **settings):
            print(f"\n{json.dumps(record)}", end="", file=file, flush=True)
            if args.verbose or record["verdict"] == "wrong":
                print(report.describe(record), flush=True)


def main():
    args = parse_arguments()
    target = os.environ["FUSEGEN_CPU_TARGET"] if args.device == "cpu" else "cuda"
    path = args.results or ROOT / "build" / f"opinfo-{torch.__version__}-{target}-{args.seed}.jsonl"
    names = [name for name in catalog.entries() if any(fnmatch.fnmatchcase(name, wish) for wish in args.only)]
    if not names:
        sys.exit(f"No entry matches {' '.join(args.only)}")
    cases = draw.cases(names, args.dtypes, args.samples, args.device)
    done = {case for case, record in load(path).items() if not {record["verdict"], "all"} & set(args.redo)}
    run([case for case in cases if case not in done], path, args)

    known = load(path)
    records = [known[case] for case in cases if case in known]
    wrong, skipped = (sum(record["verdict"] == verdict for record in records) for verdict in ("wrong", "skipped"))
    progress = f"{len(records)} of {len(cases)} trials drawn; eager refused {skipped}, and {wrong} were wrong."
    print(f"{report.totals(records)}\n{progress} The records are in {path}")
    if args.write_table:
        setting = f"torch {torch.__version__}, device `{args.device}`, target `{target}`, seed {args.seed}."
        report.write_table(ROOT / "docs" / "ops.md", records, f"{setting}\n{progress}")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
