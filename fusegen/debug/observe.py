"""Runs a compile under whatever watches it."""

from collections.abc import Callable
from typing import Any

from fusegen.config import Options
from fusegen.debug.dump import Dump
from fusegen.debug.stages import Stages
from fusegen.runtime.artifact import Artifact


def is_wanted(options: Options) -> bool:
    """Whether anything needs to see the stages."""
    return options.debug_dir is not None


def compile_watched(
    stages: Stages, options: Options, compile_aten: Callable[[Stages, Options], Artifact]
) -> Artifact | Callable[[list[Any]], Any]:
    """The artifact, or a function of the list of inputs that runs in its place."""
    dump = Dump(options.debug_dir, stages)
    try:
        artifact = compile_aten(stages, options)
    finally:
        dump.write()
    return artifact._replace(folder=dump.folder)
