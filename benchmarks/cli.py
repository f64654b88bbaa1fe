"""What the benchmark commands share: flags, cache folders and the exit status."""

import argparse
import json
import os
import re
import sys
import tempfile
from contextlib import contextmanager

from benchmarks.results import Results, ResultsError
from benchmarks.timing import ON_GPU

CORES = os.cpu_count() or 1


def names(text):
    return list(dict.fromkeys(filter(None, text.split(","))))


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def seeds(text):
    """Numbers and ranges, as in `7,401-410`."""
    found = []
    for part in text.split(","):
        match = re.fullmatch(r"(-?\d+)(?:-(\d+))?", part.strip())
        span = match and range(int(match[1]), int(match[2] or match[1]) + 1)
        if not span:
            raise argparse.ArgumentTypeError(f"{part!r} is neither a number nor a rising range such as 401-410")
        found += span
    return list(dict.fromkeys(found))


def make_parser(prog, description, *, backends, jobs):
    parser = argparse.ArgumentParser(
        prog, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--backends", type=names, default=backends, help="separated by commas (default: %(default)s)")
    add("--only", type=names, default=[], help="workload or group names, separated by commas")
    add("--jobs", type=positive, default=jobs, help="processes that compile side by side (default: %(default)s)")
    add("--patience", type=float, default=240, help="seconds that compiling may take (default: %(default)s)")
    add("--options", type=json.loads, help="fusegen's options, as JSON")
    add("--json", metavar="FILE", help="save the results")
    add("--load", metavar="FILE", help="print saved results and run nothing")
    return parser


def add_kernel_flags(parser):
    add = parser.add_argument
    add("--dynamic", action="store_true", help="compile with dynamic=True")
    add("--cache", metavar="DIR", help="keep the compilers' caches in this folder: a second run starts warm")
    add("--small", action="store_true", help="use sizes that Triton's interpreter can run")
    add("--shrink", type=positive, default=1 if ON_GPU else 8, help="divides the leading sizes (default: %(default)s)")
    add("--kernels", type=positive, default=0, metavar="N", help="list each row's N slowest kernels")


def select(parser, only, groups):
    """The workloads that `--only` names, from a dict of each workload's group."""
    if unknown := set(only) - set(groups) - set(groups.values()):
        valid = [*dict.fromkeys(groups.values()), *groups]
        parser.error(f"unknown name {', '.join(sorted(unknown))}; choose from {', '.join(valid)}")
    return [name for name, group in groups.items() if not only or name in only or group in only]


def eager_first(backends):
    return sorted(backends, key=lambda backend: backend != "eager")


def load(parser, path, kind):
    try:
        return Results.load(path, kind)
    except ResultsError as error:
        parser.error(str(error))


def configure_environment(jobs, survey=False):
    """Settings that workers inherit. Call this before the fork server starts."""
    threads = 1 if survey else max(4, CORES // jobs)  # a survey's workers fill the cores themselves
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))


def recorded_settings(args):
    """The flags that bear on the figures."""
    keys = ("jobs", "dynamic", "small", "shrink", "options", "survey")
    settings = {key: vars(args)[key] for key in keys if key in args}
    if "seeds" in args:
        settings["seed"] = args.seeds if len(args.seeds) > 1 else args.seeds[0]
    return settings | {"kept_caches": bool(getattr(args, "cache", None))}


@contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory(prefix="fusegen-benchmarks-", ignore_cleanup_errors=True) as folder:
        yield folder


def exit_status(results):
    """Print the first few failures in full. A run fails if any row did."""
    for row in results.failures[:3]:
        print(f"\n{row['workload']} under {row['backend']}:\n{row['failed']}", file=sys.stderr)
    return int(bool(results.failures))
