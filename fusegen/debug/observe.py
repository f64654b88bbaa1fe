"""Runs a compile under whatever watches it: a dump, edits, the checker, a timer, or PyTorch's logging."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fusegen.config import Options
from fusegen.debug import timing
from fusegen.debug.check.checker import checked
from fusegen.debug.dump import assembly, edits
from fusegen.debug.dump.folder import Dump, command, latest_text, new_folder, write, write_stages
from fusegen.debug.dump.reproducer import reproducer
from fusegen.debug.stages import Stages
from fusegen.errors import CompileError, blame
from fusegen.ir.program import Call
from fusegen.runtime.artifact import Artifact
from fusegen.runtime.loader import load_wrapper
from fusegen.torch_internals.dynamo import get_debug_dir, output_code_log
from fusegen.torch_internals.operators import unset_fake_temporarily

Function = Callable[[list[Any]], Any]


@dataclass(eq=False)
class Watcher:
    compiled: Callable[[Stages], None]
    measured: Callable[[Stages], None] | None = None  # if given, each graph times its kernels on first use


_watchers: list[Watcher] = []  # for all threads, since a library may compile on one of its own


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Shows it every graph that is compiled meanwhile."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def _dump_root(options: Options) -> str | None:
    if options.debug_dir is None and os.environ.get("TORCH_COMPILE_DEBUG", "").strip() == "1":
        return os.path.join(get_debug_dir(), "fusegen")
    return options.debug_dir


def _logs_code() -> bool:
    return output_code_log.propagate and output_code_log.isEnabledFor(logging.DEBUG)


def _is_inspected(options: Options) -> bool:
    return _dump_root(options) is not None or options.edits_dir is not None or options.check or _logs_code()


def is_wanted(options: Options) -> bool:
    """Whether anything needs to see the stages."""
    return bool(_watchers) or _is_inspected(options)


@contextlib.contextmanager
def leaving_evidence(stages: Stages, options: Options, dump: Dump | None = None) -> Iterator[None]:
    """If the body fails and a dump is wanted, it gets the stages reached, and a script that repeats the failure."""
    root = _dump_root(options)
    stages.printer = None if root is None else latest_text
    script = "" if root is None else reproducer(stages, options)  # now, because graph passes edit the graph
    try:
        yield
    except CompileError as error:
        advice = "Set FUSEGEN_DEBUG_DIR to get the stages that it reached, and a script that repeats it."
        if root is not None:
            write(folder := dump.folder if dump else new_folder(root, stages), {"repro.py": script})
            with unset_fake_temporarily(), contextlib.suppress(Exception):  # a faulty stage may not even print
                write_stages(folder, stages)
            advice = f"The stages that it reached lie beside this reproducer: {command(folder, 'repro.py')}"
        error.args = (f"{error}\n{advice}",)
        raise


def _before_first_call(call: Function, look: Callable[[list[Any]], None]) -> Function:
    pending = [look]

    def watched(args: list[Any]) -> Any:
        if pending and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            pending.pop()(args)
        return call(args)

    return watched


def _measure(stages: Stages, artifact: Artifact, dump: Dump | None, watchers: list[Watcher], args: list[Any]) -> None:
    if not (waiting := [watcher.measured for watcher in watchers if watcher.measured and watcher in _watchers]):
        return
    assert stages.schedule
    calls = [work for work in stages.works(stages.schedule.steps) if isinstance(work, Call)]
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        stages.microseconds = timing.time_kernels(load_wrapper(artifact.files, artifact.constants), args, calls)
    if dump:
        dump.write_page()
    for measured in waiting:
        measured(stages)


def _apply_edits(stages: Stages, options: Options) -> None:
    assert stages.generated and options.edits_dir is not None
    found = edits.find(options.edits_dir, f"{stages.name}_{stages.role}", stages.generated.files)
    if options.check and "wrapper.py" in found:
        raise ValueError("fusegen: `check` writes a wrapper of its own, so it cannot run an edited wrapper.py")
    stages.generated = stages.generated._replace(files=stages.generated.files | found)


def _show(stages: Stages, options: Options, dump: Dump | None, unedited: dict[str, str]) -> None:
    assert stages.generated
    if _logs_code():
        listing = "\n".join(f"# ---- {path}\n{text}" for path, text in stages.generated.files.items())
        output_code_log.debug("Output code of %s (%s):\n%s", stages.name, stages.role, listing)
    if dump:
        write_stages(dump.folder, stages)
        if options.target in assembly.CARDS:
            write(dump.folder, assembly.assemble(stages, options.target))
        dump.write_companions(unedited)
        if options.debug_dir is None:
            logging.getLogger("torch.fusegen").warning("fusegen dumped %s to %s", stages.name, dump.folder)


def _instrumented(
    stages: Stages, options: Options, artifact: Artifact, dump: Dump | None, timers: list[Watcher]
) -> Function:
    assert stages.generated
    unedited = stages.generated.files
    if options.edits_dir is not None:
        _apply_edits(stages, options)
    artifact = artifact._replace(files=stages.generated.files, folder=str(dump.folder) if dump else None)
    with unset_fake_temporarily():
        _show(stages, options, dump, unedited)
        if timers and options.target in assembly.CARDS and not stages.resources:
            assembly.assemble(stages, options.target)
    with leaving_evidence(stages, options, dump), blame("loading the generated code"):
        call = checked(stages, artifact, _dump_root(options) or "fusegen_debug") if options.check else artifact.load()
    if dump:
        call = _before_first_call(call, dump.record)
    if timers:
        call = _before_first_call(call, lambda args: _measure(stages, artifact, dump, timers, args))
    return call


def compile_watched(stages: Stages, options: Options, run_stages: Callable[[], Artifact]) -> Artifact | Function:
    """The artifact, or a function of the list of inputs that runs in its place."""
    root, watchers = _dump_root(options), list(_watchers)
    with unset_fake_temporarily():
        dump = None if root is None else Dump(root, stages)
    with leaving_evidence(stages, options, dump):
        artifact = run_stages()
    timers = [watcher for watcher in watchers if watcher.measured]
    call = _instrumented(stages, options, artifact, dump, timers) if timers or _is_inspected(options) else None
    for watcher in watchers:
        watcher.compiled(stages)
    return call or artifact
