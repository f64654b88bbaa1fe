"""Names that a user knows, for the frame that Dynamo is compiling and for the tensors of its optimizers."""

import inspect
import re
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import symbolic_convert

_PASSES_EVERYTHING_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_CALLS = ("forward", "__call__")
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+")
# An optimizer knows no names, so they come from the modules of earlier graphs. Weak references to the parameters
# themselves would break `torch.utils.swap_tensors`.
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def _translator() -> Any:
    return getattr(symbolic_convert.tls, "current_tx", None)


def _met(kind: type) -> list[Any]:
    """The objects of this class that Dynamo has met in the frame, in that order."""
    if not (translator := _translator()):
        return []
    # Through `vars`, because asking a lazy variable for an attribute would add guards.
    built = (vars(variable).get("value") for variable in translator.output.variable_tracker_cache.values())
    things = (*translator.output.side_effects.keepalive, *built)
    return list({id(thing): thing for thing in things if issubclass(type(thing), kind)}.values())


def _wrapped(code: CodeType, variables: Mapping[str, Any], traced: list[CodeType]) -> Any:
    """The module or function that a decorator's frame calls, if it is one."""
    if code.co_flags & _PASSES_EVERYTHING_ON != _PASSES_EVERYTHING_ON:
        return None
    # Last first: `torch.no_grad` also holds a function that makes its context, under a name that sorts earlier.
    for value in reversed([variables.get(name) for name in code.co_freevars]):
        if isinstance(value, nn.Module):
            return value
        is_wrapper = "__wrapped__" in getattr(value, "__dict__", ())
        if (inspect.isroutine(value) or is_wrapper) and getattr(inspect.unwrap(value), "__code__", None) in traced:
            return value
    return None


def _title(traced: list[CodeType]) -> str:
    code, variables = traced[0], translator.f_locals if (translator := _translator()) else {}
    function, owner = code.co_name.strip("<>"), variables.get("self")
    if resumed := _RESUMED.fullmatch(function):
        function, enclosing = resumed[1], code.co_qualname.split(".")[-2:-1]
        if function in _CALLS and owner is None and enclosing not in ([], ["<locals>"]):
            return enclosing[0]  # Dynamo drops `self` where the rest of the method does not use it
    if isinstance(wrapped := _wrapped(code, variables, traced), nn.Module):
        function, owner = "forward", wrapped
    elif wrapped is not None:
        function, owner = inspect.unwrap(wrapped).__name__.strip("<>"), getattr(wrapped, "__self__", owner)
    if function in _CALLS and not isinstance(owner, nn.Module):
        owner = next(iter(_met(nn.Module)), owner)
    if function in _CALLS and owner is not None:
        return type(owner).__name__
    return f"{type(owner).__name__}_{function}" if isinstance(owner, nn.Module | torch.optim.Optimizer) else function


def frame_name() -> str:
    """The user's module or function, with Dynamo's numbers for the frame and for the recompile."""
    context = torch._guards.TracingContext.try_get()
    title = _title(context.traced_code) if context and context.traced_code else "graph"
    number = torch._guards.CompileContext.current_compile_id()
    return f"{title}_{number.frame_id}_{number.frame_compile_id}" if number else title


def _parameter_names() -> dict[int, str]:
    """By id. The longest name is the one that the outermost module gives."""
    pairs = [(id(tensor), name) for module in list(_modules.values()) for name, tensor in module.named_parameters()]
    return dict(sorted(pairs, key=lambda pair: len(pair[1])))


def _tensors_of(optimizer: torch.optim.Optimizer) -> Iterator[tuple[Any, str]]:
    known, groups = _parameter_names(), optimizer.param_groups
    given = {id(p): name for group in groups for p, name in zip(group["params"], group.get("param_names", ()))}
    for number, parameter in enumerate(p for group in groups for p in group["params"]):
        name = given.get(id(parameter)) or known.get(id(parameter)) or f"param_{number}"
        yield parameter, name
        for key, value in (("grad", parameter.grad), *optimizer.state.get(parameter, {}).items()):
            yield value, f"{name}.{key}"


def optimizer_names() -> dict[int, str]:
    """By id, for the tensors of the frame's optimizers: "fc.weight", "fc.weight.grad", "fc.weight.exp_avg"."""
    _modules.update({id(module): module for module in _met(nn.Module)})
    named = (pair for optimizer in _met(torch.optim.Optimizer) for pair in _tensors_of(optimizer))
    return {id(value): name for value, name in named if isinstance(value, torch.Tensor)}


def attribute_name(placeholder: fx.Node) -> str | None:
    """Which attribute of Dynamo's graph this input of an ATen graph is."""
    description = placeholder.meta.get("desc")
    return description.target if type(description).__name__ in ("ParamAOTInput", "BufferAOTInput") else None


def saved_positions(output: fx.Node) -> list[int]:
    """Which outputs of a forward graph are there only for the backward pass."""
    descriptions = enumerate(output.meta.get("desc") or ())
    return [position for position, each in descriptions if type(each).__name__.startswith("SavedForBackwards")]
