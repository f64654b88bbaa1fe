"""What each stage made of one graph."""

from dataclasses import dataclass

from torch import fx

from fusegen.codegen.wrapper import Generated
from fusegen.ir.program import Program
from fusegen.scheduler.plans import Schedule


@dataclass
class Stages:
    """Filled in as the compiler goes, so a failed compile leaves what it reached."""

    name: str  # of the user's function, with Dynamo's numbers for the frame and the recompile
    role: str  # "inference", "forward" or "backward"
    graph: fx.GraphModule
    program: Program | None = None
    schedule: Schedule | None = None
    generated: Generated | None = None
