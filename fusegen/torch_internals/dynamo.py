"""Dynamo: the guards that it leaves out, and its logs."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import source as sources
from torch._dynamo.exc import SkipFrame
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.utils import get_debug_dir
from torch.fx.experimental.symbolic_shapes import ShapeEnv

__all__ = ["SkipFrame", "get_debug_dir"]

# Settings that Dynamo does not guard. Each is the dotted path, from `torch`, of one or of a function that returns it.
ATTENTION_SETTINGS = (
    *(f"_C._get_{kernel}_sdp_enabled" for kernel in ("flash", "mem_efficient", "cudnn", "math")),
    "_C._get_math_sdp_allow_fp16_bf16_reduction",
)
FILL_SETTING = "_C._get_deterministic_fill_uninitialized_memory"
LIBRARY_SETTINGS = ("_C._get_cudnn_enabled", "_C._get_mkldnn_enabled")
CONVOLUTION_SETTINGS = ("_C._get_cudnn_enabled", "backends.cudnn.conv.fp32_precision")
ATTENTION_ORDER = "_C._get_sdp_priority_order"  # torch changes it at the first attention on some cards

# Named under "torch", so that PyTorch's handlers print it.
output_code_log = torch._logging.getArtifactLogger("torch.fusegen", "output_code")

# With these on, Dynamo skips a module's tensors while its dict is unchanged, and so misses `.data` assignments.
_NO_SHORTCUTS = {"skip_tensor_guards_with_matching_dict_tags": False, "use_recursive_dict_tags_for_guards": False}
_until_guards_are_built = contextlib.ExitStack()


def _restore_shortcuts(_: Any) -> None:
    _until_guards_are_built.close()


def _match_tensor(builder: Any, guard: Any) -> None:
    """Dynamo's TENSOR_MATCH guard, without its demand that no other guarded tensor be the same object."""
    count = len(builder.no_tensor_aliasing_names)
    builder.TENSOR_MATCH(guard)
    for kind in ("names", "guard_managers", "sources"):  # torch 2.11 has no sources
        del getattr(builder, f"no_tensor_aliasing_{kind}", [])[count:]


def guard_every_tensor(graph: fx.GraphModule) -> None:
    """Holds parameters, buffers and optimizer state to their traced dtypes, devices, sizes and strides."""
    if torch._guards.CompileContext.try_get() is None:
        return
    handler = torch._dynamo.callback_handler
    if _restore_shortcuts not in handler.end_callbacks:
        handler.register_end_callback(_restore_shortcuts)
    _until_guards_are_built.enter_context(torch._dynamo.config.patch(_NO_SHORTCUTS))
    # Dynamo guards only the identity of the tensors that it keeps on the graph's module.
    for name, source in (getattr(graph, "_param_name_to_source", None) or {}).items():
        if (name in graph._parameters or name in graph._buffers) and not sources.is_constant_source(source):
            install_guard(source.make_guard(_match_tensor))


def setting_at(path: str) -> Any:
    return found() if callable(found := operator.attrgetter(path)(torch)) else found


def guard_settings(paths: Sequence[str]) -> None:
    for path in paths if torch._guards.CompileContext.try_get() else ():
        source = functools.reduce(sources.AttrSource, path.split("."), sources.ImportSource("torch"))
        source = sources.CallFunctionNoArgsSource(source) if callable(operator.attrgetter(path)(torch)) else source
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


@contextlib.contextmanager
def symbolic_sizes(hints: Mapping[str, int]) -> Iterator[dict[str, torch.SymInt]]:
    """Enters a mode in which tensors are fake, as they are while Dynamo traces, and gives a symbol for each hint."""
    shapes = ShapeEnv(duck_shape=False)
    symbols = {name: shapes.create_symbol(hint, sources.ConstantSource(name)) for name, hint in hints.items()}
    with torch._subclasses.FakeTensorMode(shape_env=shapes), torch._dispatch.python.enable_python_dispatcher():
        yield {name: shapes.create_symintnode(symbol, hint=hints[name]) for name, symbol in symbols.items()}
