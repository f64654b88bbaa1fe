"""Arguments that tracing lets through and eager refuses. Such an op stays whole, so that ATen raises its own error.

A rule may err towards refusing: ATen then computes the result, as a fallback.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusegen.ir.dtypes import SUPPORTED
from fusegen.torch_internals.operators import OpOverload, base_name, named_arguments

Arguments = Mapping[str, Any]  # by their names in the op's schema
Rule = Callable[[Arguments], bool]

_STATISTICS = ("running_mean", "running_var")


def _is_less(a: Any, b: Any) -> bool:
    return statically_known_true(a < b)


def _differs(a: Any, b: Any) -> bool:
    return statically_known_true(a != b)


def _dtypes(given: Arguments, *names: str) -> set[torch.dtype]:
    return {given[name].dtype for name in names if isinstance(given.get(name), Tensor)}


def _unlike(*names: str) -> Rule:
    return lambda given: len(_dtypes(given, *names)) > 1


def _unlike_parameters(given: Arguments) -> bool:
    """On the CPU a norm of a half type may have all of its parameters in float32. On a GPU only batch norm may."""
    x = given["input"]
    if not x.is_cpu:
        return len(_dtypes(given, "weight", "bias", *([] if "momentum" in given else ["input"]))) > 1
    wide = torch.promote_types(x.dtype, torch.float32)
    return _dtypes(given, "weight", "bias", *_STATISTICS) not in (set(), {x.dtype}, {wide})


def _weight_enlarges(given: Arguments) -> bool:
    """Eager multiplies the loss by its weights in place."""
    shape = given["self"].shape
    weights = [given[name] for name in ("weight", "pos_weight") if given.get(name) is not None]
    pairs = [pair for weight in weights for pair in zip(weight.shape[::-1], shape[::-1], strict=False)]
    return any(weight.dim() > len(shape) for weight in weights) or any(_is_less(n, size) for size, n in pairs)


def _misfit_bias(given: Arguments) -> bool:
    bias, filters = given["bias"], given["weight"].shape
    channels = filters[1] * given["groups"] if given["transposed"] else filters[0]
    return bias is not None and (bias.dim() != 1 or _differs(bias.shape[0], channels))


def _each_side(given: Arguments, *names: str) -> list[tuple[Any, ...]]:
    count = given["weight"].dim() - 2
    return [*zip(*([*given[name]] * (count if len(given[name]) == 1 else 1) for name in names), strict=False)]


def _bad_geometry(given: Arguments) -> bool:
    return any(
        _is_less(dilation, 1) or (given["transposed"] and _is_less(stride, extra + 1) and _is_less(dilation, extra + 1))
        for stride, dilation, extra in _each_side(given, "stride", "dilation", "output_padding")
    )


def _misfit_gradient(given: Arguments) -> bool:
    grad, x, (first, second, *window) = given["grad_output"], given["input"], given["weight"].shape
    wanted = [x.shape[0], second * given["groups"] if given["transposed"] else first]
    settings = _each_side(given, "stride", "padding", "dilation", "output_padding")
    for side, taps, (stride, padding, dilation, extra) in zip(x.shape[2:], window, settings, strict=False):
        margin = dilation * (taps - 1) - 2 * padding
        wanted.append(
            1 + ((side - 1) * stride + margin + extra if given["transposed"] else (side - margin - 1) // stride)
        )
    return grad.dim() != x.dim() or any(map(_differs, grad.shape, wanted))


def _misfit_source(given: Arguments) -> bool:
    x, source = given["self"], given["source"]
    if not (x.dim() and source.dim()):
        return False
    others = [dim for dim in range(x.dim()) if dim != given["dim"] % x.dim()]
    return x.dim() != source.dim() or any(_differs(x.shape[dim], source.shape[dim]) for dim in others)


def overflows(number: Any, dtype: torch.dtype) -> bool:
    """Whether eager refuses to convert a Python number to the dtype. An unsigned one takes negative numbers too."""
    if type(number) not in (int, float) or dtype is torch.bool or dtype not in SUPPORTED:
        return False
    if dtype.is_floating_point:
        return torch.finfo(dtype).max < abs(number) < math.inf
    limits = torch.iinfo(dtype)
    return not (limits.min or -limits.max) <= number <= limits.max


def _overflowing(*names: str) -> Rule:
    def rule(given: Arguments) -> bool:
        dtype = given.get("dtype") or getattr(given.get("self"), "dtype", None)
        return dtype is not None and any(overflows(given.get(name), dtype) for name in names)

    return rule


def _overflowing_bound(given: Arguments) -> bool:
    """A GPU compares in float32, and the bounds of an integer tensor may promote it."""
    return given["self"].is_cpu and given["self"].is_floating_point() and _overflowing("min", "max")(given)


def _has_only_integers(given: Arguments) -> bool:
    return not any(dtype.is_floating_point or dtype.is_complex for dtype in _dtypes(given, *given))


def _is_negative_power(given: Arguments) -> bool:
    return type(given["exponent"]) is int and given["exponent"] < 0 and _has_only_integers(given)


_NLL_LOSSES = "nll_loss_forward nll_loss2d_forward"
_NORMS = """
    native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_with_update_functional _batch_norm_no_update
"""
_NOT_FOR_INTEGERS = """
    _softmax _log_softmax std var std_mean var_mean logaddexp logaddexp2 logcumsumexp frac lerp gelu silu mish elu celu
    glu hardswish hardsigmoid hardshrink log_sigmoid_forward _prelu_kernel _adaptive_avg_pool2d _adaptive_avg_pool3d
    adaptive_max_pool2d adaptive_max_pool3d max_unpool2d max_unpool3d nll_loss_forward nll_loss2d_forward
    smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
"""
_NOT_FOR_BOOLS = "abs ceil floor trunc round relu argmax argmin topk dot vdot avg_pool2d avg_pool3d"
_RULES: Sequence[tuple[str, Rule]] = (
    ("mm bmm addmm baddbmm", _unlike("self", "mat1", "mat2", "batch1", "batch2")),
    ("convolution", _unlike("input", "weight", "bias")),
    ("convolution", _misfit_bias),
    ("convolution convolution_backward", _bad_geometry),
    ("convolution_backward", _misfit_gradient),
    ("index_add index_copy index_reduce index_put put heaviside", _unlike("self", "source", "values")),
    ("index_add", _misfit_source),
    ("linalg_cross", _unlike("self", "other")),
    (_NORMS, _unlike_parameters),
    ("_weight_norm_interface", _unlike("v", "g")),
    (_NLL_LOSSES, _unlike("self", "weight")),
    (_NLL_LOSSES, lambda given: given["target"].dtype not in (torch.int64, torch.uint8)),
    ("binary_cross_entropy", _unlike("self", "target")),
    ("binary_cross_entropy binary_cross_entropy_with_logits", _weight_enlarges),
    ("binary_cross_entropy_with_logits", lambda given: not given["target"].is_floating_point()),
    ("smooth_l1_loss", lambda given: _is_less(given["beta"], 0)),
    (_NOT_FOR_INTEGERS, _has_only_integers),
    (_NOT_FOR_BOOLS, lambda given: given["self"].dtype is torch.bool),
    ("masked_scatter", lambda given: given["mask"].dtype is not torch.bool),
    ("avg_pool2d avg_pool3d", lambda given: given["divisor_override"] == 0),
    ("bucketize", lambda given: given["boundaries"].dim() != 1),
    ("pow", _is_negative_power),
    ("masked_fill fill index_fill scatter constant_pad_nd", _overflowing("value")),
    ("full full_like new_full", _overflowing("fill_value")),
    ("clamp clamp_min clamp_max", _overflowing_bound),
)


@functools.cache
def _rules_of(op: Any) -> list[Rule]:
    is_aten = isinstance(op, OpOverload) and op.namespace == "aten"
    return [rule for names, rule in _RULES if is_aten and base_name(op) in names.split()]


def _refuses(op: Any, args: Sequence[Any], kwargs: Arguments) -> bool:
    given = named_arguments(op, args, kwargs)
    return any(rule(given) for rule in _rules_of(op))


def is_refused(node: fx.Node) -> bool:
    if not _rules_of(node.target):
        return False
    return _refuses(node.target, *fx.map_arg((node.args, node.kwargs), lambda source: source.meta.get("val")))


def _unless_refused(op: Any, decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if _refuses(op, args, kwargs) else decomposition(*args, **kwargs)


def refusals(table: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Decompositions to use in place of those in the table."""
    return {op: functools.partial(_unless_refused, op, rule) for op, rule in table.items() if _rules_of(op)}
