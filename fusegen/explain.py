"""`fusegen.explain`: reports what a function, or everything in a `with` block, is compiled to."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, overload

if TYPE_CHECKING:
    from fusegen.debug.summary import Report

# Dumped wrappers import this package too, and should not have to load the compiler. Hence the late imports.


def _run_backward(result: Any) -> None:
    """Leaves every `.grad` as it is."""
    import torch

    from fusegen.torch_internals.operators import tree_leaves

    outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.grad_fn]
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    if leaves := [step.variable for step in seen if hasattr(step, "variable")]:
        torch.autograd.grad(outputs, leaves, [torch.ones_like(output) for output in outputs], allow_unused=True)


@contextlib.contextmanager
def _reporting(measure: bool) -> Iterator["Report"]:
    import torch

    from fusegen.debug.observe import Watcher, watching
    from fusegen.debug.summary import Report

    report = Report()
    torch.compiler.reset()  # what was compiled earlier would not be seen
    with watching(Watcher(report.add, report.add_times if measure else None)):
        yield report


def _explained(fn: Callable[..., Any], measure: bool, compile_kwargs: dict[str, Any]) -> Callable[..., "Report"]:
    import torch

    from fusegen.backend import compile_graph
    from fusegen.config import resolve

    if compile_kwargs.pop("backend", "fusegen") != "fusegen":
        raise ValueError("fusegen.explain works only with the backend 'fusegen'")
    resolve(compile_kwargs.get("mode"), compile_kwargs.get("options"))  # reports a bad option at once

    def run(*args: Any, **kwargs: Any) -> "Report":
        try:
            with _reporting(measure) as report:
                report.result = torch.compile(fn, backend=compile_graph, **compile_kwargs)(*args, **kwargs)
                if measure:
                    _run_backward(report.result)
        finally:
            torch.compiler.reset()
        return report

    return run


@overload
def explain(*, measure: bool = False) -> contextlib.AbstractContextManager["Report"]: ...
@overload
def explain(fn: Callable[..., Any], *, measure: bool = False, **compile_kwargs: Any) -> Callable[..., "Report"]: ...
def explain(fn: Callable[..., Any] | None = None, *, measure: bool = False, **compile_kwargs: Any) -> Any:
    """`explain(fn)(*args)` compiles and runs `fn`, and returns a report of its forward and backward graphs.

    `with explain() as report:` reports every graph that fusegen compiles inside the block, whoever asks for it.
    `measure` also times each kernel and call; given a function, it runs the backward pass for that.
    The other keywords are those of `torch.compile`, and need a function. Both forms clear Dynamo's caches.
    """
    if fn is not None:
        return _explained(fn, measure, compile_kwargs)
    if compile_kwargs:
        keywords = ", ".join(compile_kwargs)
        raise TypeError(f"`with fusegen.explain()` compiles nothing itself, so pass {keywords} to torch.compile")
    return _reporting(measure)
