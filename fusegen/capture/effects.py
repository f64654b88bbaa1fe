"""Declares the effects of each op that is called and not generated."""

import operator
import re
from typing import Any, Literal

import torch
from torch import fx

from fusegen.ir.effects import Effects
from fusegen.torch_internals.collectives import starts_collective, waits_for_collective
from fusegen.torch_internals.operators import (
    HigherOrderOperator,
    OpOverload,
    base_name,
    named_arguments,
    schema_of,
    tree_leaves,
    written_arguments,
)

aten = torch.ops.aten

_PRODUCTS = "mm addmm bmm baddbmm addbmm mv addmv _int_mm _addmm_activation _weight_int4pack_mm _weight_int8pack_mm"
_SCALED_PRODUCTS = "_scaled_mm _scaled_mm_v2 _grouped_mm _scaled_grouped_mm"
_WITH_BACKWARD = (
    *("convolution", "_cudnn_rnn", "mkldnn_rnn_layer"),
    *(f"_scaled_dot_product_{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")),
    "_scaled_dot_product_flash_attention_for_cpu",
)
# The ATen ops that are meant to be called, because a tuned library is behind them.
LIBRARY_NAMES = frozenset(
    (
        *f"{_PRODUCTS} {_SCALED_PRODUCTS} _convolution".split(),
        *(f"{name}{suffix}" for name in _WITH_BACKWARD for suffix in ("", "_backward")),
        *(f"_{kernel}_attention_{way}" for kernel in ("flash", "efficient") for way in ("forward", "backward")),
    )
)
CHECKS = frozenset(("_assert_scalar", "_assert_async", "sym_constrain_range", "sym_constrain_range_for_size"))

_PYTORCHS_OWN = ("aten", "prims", "fusegen")
_REPEATING = ("invoke_subgraph", "scan", "map_impl")
# cuSOLVER and MAGMA wait for the device, or allocate, where PyTorch cannot see it.
_SOLVERS = re.compile(r"_?(linalg_(?!cross|vector_norm)|cholesky|lu_|triangular_solve|geqrf|ormqr|cudnn_ctc|ctc_loss)")
_WAITING_TAGS = (torch.Tag.data_dependent_output, torch.Tag.cudagraph_unsafe)
# These need the state on the host, or on the device while a CUDA graph is captured. Others keep it on the device.
_TAKE_RANDOM_STATE = ("_scaled_dot_product_efficient_attention_backward", "_efficient_attention_backward")


def shares_memory(node: fx.Node) -> bool:
    """Whether the result is a view of the first argument, or that argument itself."""
    if node.target is operator.getitem:
        return shares_memory(node.args[0])
    if not isinstance(node.target, OpOverload):
        return False
    returns = schema_of(node.target).returns
    aliases = node.target is aten._unsafe_view.default or (bool(returns) and returns[0].alias_info is not None)
    return aliases and bool(node.args) and isinstance(node.args[0], fx.Node)


def _may_be_recorded(node: fx.Node) -> bool:
    """Whether a higher-order op only launches work on one GPU: the user's kernel, or bodies in a fixed order."""
    name = getattr(node.target, "__name__", "")
    if name not in _REPEATING:
        return name.startswith("triton_kernel_wrapper")
    inner = node.graph.owning_module.get_submodule(node.args[0].target).graph.nodes
    tensors = (leaf for each in inner for leaf in tree_leaves(each.meta.get("val")) if isinstance(leaf, torch.Tensor))
    calls = (effects_of(each) for each in inner if isinstance(each.target, OpOverload | HigherOrderOperator))
    is_on_one_gpu = [device.type for device in {tensor.device for tensor in tensors}] == ["cuda"]
    return is_on_one_gpu and not any(effects.waits == "yes" or effects.is_fence for effects in calls)


def _waits(op: Any, is_library: bool, is_view: bool) -> Literal["no", "maybe", "yes"]:
    if op.namespace not in _PYTORCHS_OWN:
        return "yes"
    if op.namespace == "aten" and (_SOLVERS.match(base_name(op)) or any(tag in op.tags for tag in _WAITING_TAGS)):
        return "yes"
    # Without a kernel for the card, a grouped product reads its offsets back.
    is_known = is_view or op.namespace == "fusegen" or (is_library and "grouped" not in base_name(op))
    return "no" if is_known or base_name(op) in CHECKS else "maybe"


def _has_other_readers(awaited: fx.Node) -> bool:
    """Whether its memory can be read other than through its wait's result, and so with no edge from that wait."""
    if waits_for_collective(awaited.target):
        return False
    if awaited.op == "placeholder" or sum(user.target is not operator.getitem for user in awaited.users) > 1:
        return True
    is_part = awaited.target is operator.getitem or shares_memory(awaited)
    return is_part and _has_other_readers(awaited.args[0])


def effects_of(node: fx.Node) -> Effects:
    op, is_view = node.target, shares_memory(node)
    is_fence = bool(node.meta.get("unbacked_bindings"))
    if op is operator.getitem:
        return Effects(aliases="first" if is_view else "any", may_retain=True, is_fence=is_fence, must_run=is_fence)
    if not isinstance(op, OpOverload):  # a higher-order op, of which little is known
        effects = Effects(aliases="any", may_retain=True, is_opaque=True, is_fence=is_fence, must_run=True)
        return effects._replace(waits="maybe" if _may_be_recorded(node) else "yes")
    named = named_arguments(op, node.args, node.kwargs)
    writes = written_arguments(op)
    is_library = op.namespace == "aten" and base_name(op) in LIBRARY_NAMES
    is_wait = waits_for_collective(op)
    fills_others = is_wait and any(map(_has_other_readers, node.all_input_nodes))
    is_fence |= base_name(op) in CHECKS or fills_others
    has_dropout = named.get("dropout_p", 1) != 0  # attention is tagged as random even without it
    takes_state = has_dropout and base_name(op) in _TAKE_RANDOM_STATE and not torch.version.hip
    draws = has_dropout and torch.Tag.nondeterministic_seeded in op.tags and not base_name(op).endswith("_backward")
    return Effects(
        writes=writes,
        aliases="first" if is_view or fills_others else "none",
        may_retain=not is_library,
        holds_inputs=starts_collective(op),
        is_wait=is_wait,
        draws=draws,
        random_state=("philox_seed", "philox_offset") if takes_state else (),
        waits=_waits(op, is_library, is_view),
        is_opaque=op.namespace not in _PYTORCHS_OWN,
        is_fence=is_fence,
        # A fallback may raise, and a draw moves the generator on for the draws after it.
        must_run=is_fence or draws or bool(writes) or not (is_library or is_view),
    )
