"""Fits the cost model to the timings in benchmarks/fit/data, and reports its errors. That needs no GPU."""

import argparse
import functools
import os
from pathlib import Path

from benchmarks.fit.records import CARDS, DATA, case_lines, decoded, encoded, save_case_lines


def gather(args):
    from benchmarks.fit.gather import cases_of
    from benchmarks.fit.programs import programs

    lines, seen = case_lines(args.data), set()
    known = {decoded(line).program for line in lines}
    for name, build, is_generated in programs():
        if name not in known and (not args.only or name in args.only):
            lines += map(encoded, cases := cases_of(name, build(), is_generated, seen))
            print(f"{name}: {len(cases)} cases", flush=True)
    save_case_lines(args.data, lines)


def time(args):
    from benchmarks.fit.collect import collect, tilings_to_time

    choose = functools.partial(tilings_to_time, best=args.best, drawn=args.drawn)
    collect(args.data, args.card, choose, args.jobs, args.seconds, args.only)


def fit(args):
    from benchmarks.fit.fitting import fit_and_report

    fit_and_report(args.data, args.write, args.needed)


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.fit", description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of nests and timings")
    parser.add_argument("--write", action="store_true", help="replace the model's rates by those of the fit")
    parser.add_argument("--needed", action="store_true", help="also say how much worse the fit is without each rate")
    parser.set_defaults(run=fit)
    commands = parser.add_subparsers()
    gathering = commands.add_parser("gather", help="add the nests of programs that the data lacks; needs no GPU")
    gathering.add_argument("only", nargs="*", help="the programs' names")
    gathering.set_defaults(run=gather)
    timing = commands.add_parser("time", help="add the timings that the data lacks, on this machine's card")
    timing.add_argument("card", choices=CARDS)
    timing.add_argument("--best", type=int, default=3, help="how many of the model's first choices to time")
    timing.add_argument("--drawn", type=int, default=4, help="and how many others, for a nest with no timings")
    timing.add_argument("--only", default="", help="a regular expression for the names of the nests")
    timing.add_argument("--jobs", type=int, default=max(os.cpu_count() - 1, 1))
    timing.add_argument("--seconds", type=float, default=3600, help="stop after so long")
    timing.set_defaults(run=time)
    args = parser.parse_args(argv)
    args.run(args)


if __name__ == "__main__":
    main()
