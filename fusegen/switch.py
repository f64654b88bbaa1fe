"""`fusegen.replace_inductor`: for programs and libraries that name Inductor themselves."""

import functools
import logging


@functools.cache
def replace_inductor() -> None:
    """From now on, whatever asks `torch.compile` for Inductor, by name or by default, gets fusegen.

    Modes and options carry over. Graphs that Inductor has already compiled stay until `torch.compiler.reset()`.
    """
    from fusegen.torch_internals.inductor import redirect

    redirect("fusegen")
    logging.getLogger("torch.fusegen").warning("fusegen replaces Inductor in this process")
