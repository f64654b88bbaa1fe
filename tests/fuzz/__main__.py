"""Draws programs, compares each with eager, shrinks those that differ, and says what they reached.

python -m tests.fuzz --device cuda --programs 2000 --jobs 16
"""

import argparse
import functools
import logging
import math
import os
import sys
import textwrap
import time
from collections import Counter

from tests import pool
from tests.fuzz import check, draw, reach
from tests.fuzz.program import Program
from tests.fuzz.shrink import shrink

STARTED = time.monotonic()
LEAST_JUDGED = 0.9  # of the programs. If PyTorch refuses more, the run shows little


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--programs", type=int, default=200)
    add("--first", type=int, default=0, help="the first seed")
    add("--seeds", type=int, nargs="+", help="just these")
    add("--only", nargs="+", choices=draw.names(), metavar="NAME", help=f"any of: {' '.join(draw.names())}")
    add("--jobs", type=int, default=2)
    add("--device", default="cpu")
    add("--large", action=argparse.BooleanOptionalAction, help="draw large tensors too; the default on a GPU")
    add("--timeout", type=float, default=300, help="seconds for one program")
    add("--shrink", type=float, default=60, help="seconds for shrinking one failure")
    add("--time-limit", type=float, default=math.inf, help="seconds for all")
    add("--verbose", action="store_true", help="also show the programs that eager or aot_eager refuse")
    args = parser.parse_args()
    args.large = args.device != "cpu" if args.large is None else args.large
    return args


def _is_failure(outcome):
    return outcome["verdict"] == "failed"


def attempt(args, case, announce):
    """In a worker. A case is a seed, or a program that has been shrunk from outside."""
    program = case if isinstance(case, Program) else draw.draw(case, args.device, args.large, args.only)
    announce({"verdict": "failed", "program": program, "is_fatal": True})
    outcome = check.judge(program, args.device) | {"program": program, "is_fatal": pool.is_poisoned(args.device)}
    if _is_failure(outcome) and not outcome["is_fatal"] and case is not program:
        announce(outcome)
        outcome["program"] = shrink(program, lambda other: _is_failure(check.judge(other, args.device)), args.shrink)
    return outcome


def outcomes(cases, args):
    settings = {"device": args.device, "jobs": args.jobs, "timeout": args.timeout + args.shrink}
    prepare = functools.partial(logging.disable, logging.CRITICAL)
    return pool.run_cases(
        cases, functools.partial(attempt, args), prepare, deadline=STARTED + args.time_limit, **settings
    )


def report(verdicts, reached):
    counts = ", ".join(f"{name} {reached[name]}" for name in reach.everything() if reached[name])
    missed = ", ".join(name for name in reach.everything() if not reached[name])
    for line in (f"Reached, by so many programs: {counts}.", f"Not reached: {missed or 'nothing'}."):
        print(textwrap.fill(line, 120))
    print(f"Eager refused {verdicts['invalid']}, and aot_eager failed on {verdicts['untraceable']} too.")
    print(f"{verdicts['passed']} passed, {verdicts['failed']} failed")


def main():
    args, verdicts, reached, fatal = parse_arguments(), Counter(), Counter(), []
    os.environ.setdefault("FUSEGEN_CPU_TARGET", "interpreter")
    for seed, outcome in outcomes(args.seeds or range(args.first, args.first + args.programs), args):
        verdicts[outcome["verdict"]] += 1
        reached.update(outcome.get("reached", ()))
        if _is_failure(outcome) or (args.verbose and outcome["verdict"] != "passed"):
            print(f"seed {seed} {outcome['verdict']}: {outcome['detail']}\n{outcome.get('program')}", flush=True)
        fatal += [(seed, outcome["program"])] * bool(_is_failure(outcome) and outcome.get("is_fatal"))
    for seed, program in fatal if args.shrink else ():  # each of their trials needs a process of its own
        smallest = shrink(program, lambda other: any(_is_failure(o) for _, o in outcomes([other], args)), args.shrink)
        print(f"seed {seed}, shrunk:\n{smallest}", flush=True)
    report(verdicts, reached)
    return int(verdicts["failed"] > 0 or verdicts["passed"] <= LEAST_JUDGED * verdicts.total())


if __name__ == "__main__":
    sys.exit(main())
