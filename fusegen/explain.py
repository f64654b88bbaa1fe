"""`fusegen.explain`: runs a function and reports what it was compiled to."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusegen.debug.summary import Report


def explain(fn: Callable[..., Any], **compile_kwargs: Any) -> Callable[..., "Report"]:
    """`explain(fn)(*args)` compiles and runs `fn`, and returns a report of its forward and backward graphs.

    The keywords are those of `torch.compile`. Like `torch._dynamo.explain`, it clears Dynamo's caches.
    """
    # Dumped wrappers import this package too, and should not have to load the compiler.
    import torch

    from fusegen.backend import compile_graph
    from fusegen.config import resolve
    from fusegen.debug.summary import summarize

    if compile_kwargs.pop("backend", "fusegen") != "fusegen":
        raise ValueError("fusegen.explain works only with the backend 'fusegen'")
    resolve(compile_kwargs.get("mode"), compile_kwargs.get("options"))

    def run(*args: Any, **kwargs: Any) -> "Report":
        graphs: list[Any] = []
        backend = functools.partial(compile_graph, observer=graphs.append)
        torch._dynamo.reset()
        try:
            result = torch.compile(fn, backend=backend, **compile_kwargs)(*args, **kwargs)
        finally:
            torch._dynamo.reset()
        return summarize(graphs, result)

    return run
