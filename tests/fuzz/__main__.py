"""python -m tests.fuzz --programs 5000 --jobs 16 [--device cuda]"""

import argparse
import functools
import multiprocessing
import sys
import time

import torch

import fusegen.backend  # noqa: F401  (loaded once, before the workers fork)
from tests.fuzz.check import describe, failure, shrink
from tests.fuzz.programs import generate


def attempt(device, seed):
    torch.set_num_threads(1)
    program = generate(seed)
    found = failure(program, device)
    return found and f"seed {seed}: {found}\n{describe(shrink(program, device), device)}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--time-limit", type=float, default=float("inf"), help="seconds")
    args = parser.parse_args()
    deadline, done, failed = time.time() + args.time_limit, 0, 0
    with multiprocessing.get_context("fork").Pool(args.jobs) as pool:
        reports = pool.imap_unordered(
            functools.partial(attempt, args.device), range(args.first, args.first + args.programs)
        )
        try:
            while done < args.programs and time.time() < deadline:
                if report := reports.next(min(deadline - time.time(), 600)):
                    print(report, flush=True)
                done, failed = done + 1, failed + bool(report)
        except multiprocessing.TimeoutError:
            pass
    print(f"{done - failed} passed, {failed} failed")
    sys.exit(failed > 0)


main()
