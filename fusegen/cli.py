"""The `fusegen` command."""

import argparse
import contextlib
import importlib.metadata
import os
import runpy
import sys
from collections.abc import Sequence

from fusegen.explain import explain
from fusegen.runtime import cache
from fusegen.switch import replace_inductor


def _version() -> str:
    try:
        return importlib.metadata.version("fusegen")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _doctor(_: argparse.Namespace) -> int:
    from fusegen.doctor import examine

    print(f"fusegen {_version()} on Python {sys.version.split()[0]}")
    return 0 if examine() else 1


def _run(args: argparse.Namespace) -> int:
    if not os.path.exists(args.script):
        raise SystemExit(f"fusegen: there is no script {args.script!r}")
    # Through the environment, because torch.compile refuses options beside a mode.
    for variable, folder in (("FUSEGEN_DEBUG_DIR", args.dump), ("FUSEGEN_EDITS_DIR", args.edits)):
        if folder:
            os.environ[variable] = os.path.abspath(os.path.expanduser(folder))
    if args.check:
        os.environ["FUSEGEN_CHECK"] = "1"
    replace_inductor()
    sys.argv = [args.script, *args.passed]
    sys.path.insert(0, os.path.dirname(os.path.abspath(args.script)))
    with explain(measure=True) if args.measure else contextlib.nullcontext() as report:
        try:
            runpy.run_path(os.path.abspath(args.script), run_name="__main__")
        finally:  # a script may end by sys.exit, or by Ctrl-C after a few steps
            if report:
                print(report, file=sys.stderr)
    return 0


def _cache_info(_: argparse.Namespace) -> int:
    print(cache.root())
    for kind in cache.KINDS:
        files = cache.files(kind)
        print(f"  {kind:10} {len(files):6} entries {sum(file.stat().st_size for file in files) / 1e6:9.1f} MB")
    return 0


def _cache_clear(_: argparse.Namespace) -> int:
    try:
        print(f"Removed {cache.clear()} entries from {cache.root()}")
    except OSError as error:
        raise SystemExit(f"fusegen: cannot clear the cache: {error}") from None
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusegen", description="A torch.compile backend that you can see into.")
    parser.add_argument("--version", action="version", version=f"fusegen {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("doctor", help="check the installation, and run one kernel").set_defaults(action=_doctor)
    run = commands.add_parser(
        "run",
        help="run a script with fusegen in place of Inductor",
        epilog="Other arguments go to the script, and so does everything after --.",
        allow_abbrev=False,
    )
    run.add_argument("script")
    run.add_argument("--dump", metavar="DIR", help="write each graph's kernels and report under DIR")
    run.add_argument("--edits", metavar="DIR", help="use the kernels that you edited in the dump DIR")
    run.add_argument("--measure", action="store_true", help="time each kernel and call, and print their ranking")
    run.add_argument("--check", action="store_true", help="compare each kernel with its ops run in eager")
    run.set_defaults(action=_run)
    caches = commands.add_parser("cache", help="show or clear the disk cache").add_subparsers(required=True)
    caches.add_parser("info", help="where the cache is, and what it holds").set_defaults(action=_cache_info)
    caches.add_parser("clear", help="remove fusegen's own files from it").set_defaults(action=_cache_clear)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words else len(words)
    parser = _parser()
    args, others = parser.parse_known_args(words[:end])
    args.passed = others + words[end + 1 :]
    if args.passed and args.action is not _run:
        parser.error(f"unrecognized arguments: {' '.join(args.passed)}")
    return args.action(args)
