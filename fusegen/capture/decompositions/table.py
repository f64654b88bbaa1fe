"""The decomposition table: ours for norms, losses and random ops, and PyTorch's for what has no lowering."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusegen.capture.collectives import collective_decompositions
from fusegen.capture.decompositions.corrections import corrections
from fusegen.capture.decompositions.losses import LOSSES
from fusegen.capture.decompositions.norms import NORMS
from fusegen.capture.decompositions.pooling import POOLING
from fusegen.capture.decompositions.random import RANDOM
from fusegen.capture.decompositions.refusals import refusals
from fusegen.torch_internals.operators import core_aten_decompositions, get_decompositions

aten = torch.ops.aten

# Beyond those that lead to core ATen.
_ALSO = [
    "_log_softmax_backward_data", "_softmax_backward_data", "addcdiv", "addcmul", "addr", "aminmax", "dot", "elu",
    "elu_backward", "gelu_backward", "hardtanh_backward", "leaky_relu_backward", "linspace", "logspace",
    "native_dropout_backward", "nll_loss2d_backward", "nll_loss2d_forward", "round", "special_log_ndtr", "vdot",
    "as_strided_copy", "narrow_copy", "permute_copy", "unbind_copy", "batch_norm_backward", "dist",
    "rrelu_with_noise_backward", "tril_indices", "triu_indices", "upsample_trilinear3d",
]  # fmt: skip
# Taking these apart would be slower than calling them, or would change the result.
_KEPT_WHOLE = ["embedding_dense_backward", "_scaled_dot_product_fused_attention_overrideable"]


class OpSupport(NamedTuple):
    """What the later stages can do with each op."""

    lowered: frozenset[Any]  # become loops, which fuse
    library: frozenset[Any]  # are called, and stay whole


@functools.cache
def decompositions(ops: OpSupport, eager_random: bool) -> dict[Any, Callable[..., Any]]:
    def named(names: Sequence[str]) -> list[Any]:
        return [getattr(aten, name) for name in names if hasattr(aten, name)]

    stock = {**core_aten_decompositions(), **get_decompositions(named([*_ALSO, "_fused_rms_norm"]))}
    whole = ops.lowered | ops.library | {getattr(op, name) for op in named(_KEPT_WHOLE) for name in op.overloads()}
    table = {
        op: rule for op, rule in stock.items() if op not in whole and torch.Tag.nondeterministic_seeded not in op.tags
    }
    table |= NORMS | POOLING | LOSSES | collective_decompositions() | ({} if eager_random else RANDOM)
    table |= corrections(table)
    return table | refusals(table)
