"""Runs kernels on CPU tensors under Triton's interpreter, and patches it where it differs from a GPU.

Setting TRITON_INTERPRET would stop Triton from compiling, so the patches last only for one launch.
"""

import contextlib
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from fusegen.runtime import device
from fusegen.runtime.triton.building import TRITON_LOCK
from fusegen.runtime.triton.descriptors import Copy, broken_rule

_BY_TORCH = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
_MATH_NAMES = """
    trunc copysign nextafter fmod hypot exp exp2 expm1 log log2 log10 log1p pow rsqrt sin cos tan asin acos atan atan2
    sinh cosh tanh asinh acosh atanh erf erfc lgamma
""".split()
_MATH = {**{name: getattr(torch, name) for name in _MATH_NAMES}, "rint": torch.round}
_MATH["fmod"] = lambda a, b: torch.from_numpy(np.asarray(np.fmod(a.numpy(), b.numpy())))  # torch's can overflow
_PORTABLE = [
    (module, name, function.otherwise)
    for module in (device, *filter(inspect.ismodule, vars(device).values()))
    for name, function in vars(module).items()
    if hasattr(function, "otherwise")
]
_builder = interpreter.interpreter_builder
_plain_cast = interpreter.InterpreterBuilder.cast_impl
_plain_binary = interpreter.InterpreterBuilder.binary_op
_plain_descriptor_load = interpreter.InterpreterBuilder.create_descriptor_load
_plain_descriptor_store = interpreter.InterpreterBuilder.create_descriptor_store
_plain_tensor_patches = interpreter._patch_lang_tensor

# A result that changes when programs run backwards depends on a race.
REVERSE_VARIABLE = "FUSEGEN_TEST_REVERSE_PROGRAMS"


def _cast(builder: Any, source: Any, target: Any, *_: Any) -> Any:
    """The interpreter's own casts to and from these types round wrongly."""
    old, new = source.dtype.scalar, target.scalar
    if old not in _BY_TORCH and new not in _BY_TORCH:
        return _plain_cast(builder, source, target)
    values = torch.from_numpy(np.array(source.data))
    values = values.view(_BY_TORCH[old]).float() if old in _BY_TORCH else values
    if new not in _BY_TORCH:
        return interpreter.TensorHandle(values.numpy().astype(interpreter._get_np_dtype(new)), new)
    if new is not tl.bfloat16:  # as the hardware does
        limit = torch.finfo(_BY_TORCH[new]).max
        values = values.clamp(-limit, limit)
    bits = values.to(_BY_TORCH[new]).view(torch.uint16 if new is tl.bfloat16 else torch.uint8)
    return interpreter.TensorHandle(bits.numpy(), new)


def _tensor_patches(tensor: Any, scope: Any) -> None:
    _plain_tensor_patches(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _combine(op: Any, like: Sequence[Any], left: Sequence[Any], right: Sequence[Any]) -> list[Any]:
    operands = [op.to_tensor(data, x.dtype) for side in (left, right) for data, x in zip(side, like, strict=True)]
    result = op.combine_fn(*operands)
    return [part.handle.data for part in (result if isinstance(result, tuple) else (result,))]


def _reduce(op: Any, inputs: Sequence[Any]) -> list[Any]:
    """A tree reduction. The interpreter's own calls the combining function once for each element."""
    parts = [x.handle.data for x in inputs]
    while parts[0].shape[op.axis] > 1:
        parts = _combine(op, inputs, *zip(*(np.split(part, 2, op.axis) for part in parts), strict=True))
    return [
        op.to_tensor(p if op.keep_dims else p.squeeze(op.axis), x.dtype) for p, x in zip(parts, inputs, strict=True)
    ]


def _scan(op: Any, inputs: Sequence[Any]) -> list[Any]:
    """A Hillis-Steele scan."""
    parts = [x.handle.data for x in inputs]
    shape, distance = parts[0].shape, 1
    places = np.indices(shape)[op.axis]
    while distance < shape[op.axis]:
        merged = _combine(op, inputs, [np.roll(part, distance, op.axis) for part in parts], parts)
        parts = [np.where(places >= distance, new, old) for new, old in zip(merged, parts, strict=True)]
        distance *= 2
    return [op.to_tensor(part, x.dtype) for part, x in zip(parts, inputs, strict=True)]


def _math(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        result = function(*(torch.from_numpy(np.array(arg.handle.data)) for arg in args)).numpy()
        dtype, is_block = args[0].dtype, any(arg.type.is_block() for arg in args)
        return tl.tensor(
            interpreter.TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype
        )

    return call


def _binary(builder: Any, *operands: Any) -> Any:
    """The interpreter's own gives a comparison its operands' type, which a later broadcast then converts it to."""
    result = _plain_binary(builder, *operands)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _fma(builder: Any, *operands: Any) -> Any:
    a, b, c = (x.data.astype(np.float64 if x.data.itemsize < 8 else np.longdouble) for x in operands)
    return interpreter.TensorHandle((a * b + c).astype(operands[2].data.dtype), operands[2].dtype.scalar)


def _dot(builder: Any, left: Any, right: Any, total: Any, *_: Any) -> Any:
    """The interpreter's own multiplies the bits of bfloat16."""
    a, b = (_cast(builder, operand, total.dtype).data for operand in (left, right))
    return interpreter.TensorHandle(a @ b + total.data, total.dtype.scalar)


def _truncating_division(builder: Any, a: Any, b: Any) -> Any:
    divisor = np.where(b.data == 0, 1, b.data).astype(b.data.dtype)  # lanes beyond the tensor may hold zeros
    return interpreter.TensorHandle((a.data - np.fmod(a.data, divisor)) // divisor, a.dtype.scalar)


def _keeping_the_rules(plain: Callable[..., Any], is_store: bool) -> Callable[..., Any]:
    """A descriptor's load or store, which raises where the copy engine would fault or write beyond the array."""

    def copy(builder: Any, descriptor: Any, *args: Any, **kwargs: Any) -> Any:
        itemsize = descriptor.base.dtype.element_ty.primitive_bitwidth // 8
        shape, strides, corner = (
            [number.data.item() for number in numbers]
            for numbers in (descriptor.shape, descriptor.strides, args[is_store])  # a store's value comes first
        )
        start, width = descriptor.base.data.item() // itemsize, descriptor.block_shape[-1]
        if rule := broken_rule(Copy(itemsize, start, shape, strides, corner[-1], width, is_store)):
            raise RuntimeError(f"a tensor descriptor of shape {shape} at {corner} breaks the rule that {rule}")
        return plain(builder, descriptor, *args, **kwargs)

    return copy


def _assert(condition: Any, message: str = "", *_: Any, **__: Any) -> None:
    if not condition.handle.data.all():
        raise (IndexError if message.startswith("index") else RuntimeError)(message)


@functools.lru_cache(maxsize=256)
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.FunctionRewriter(function).rewrite_ast()


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    builder = interpreter.InterpreterBuilder
    patches: list[tuple[Any, str, Any]] = [
        (JITFunction, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)),
        (builder, "cast_impl", _cast),
        (builder, "create_fp_to_fp", _cast),
        (builder, "binary_op", _binary),
        (builder, "create_fma", _fma),
        (builder, "create_dot", _dot),
        (builder, "create_idiv", _truncating_division),
        (builder, "create_descriptor_load", _keeping_the_rules(_plain_descriptor_load, is_store=False)),
        (builder, "create_descriptor_store", _keeping_the_rules(_plain_descriptor_store, is_store=True)),
        (interpreter, "_patch_lang_tensor", _tensor_patches),
        (interpreter.ReduceOps, "generic_reduce", _reduce),
        (interpreter.ScanOps, "generic_scan", _scan),
        *_PORTABLE,
        *((libdevice, name, _math(function)) for name, function in _MATH.items()),
    ]
    with TRITON_LOCK.exclusive(), np.errstate(all="ignore"), contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        for sees_language in (tl.standard._sum_combine.fn, _assert):  # one sees tl.core, and the other tl
            stack.callback(interpreter._patch_lang(sees_language).restore)
        stack.enter_context(mock.patch.object(tl, "device_assert", _assert))
        yield


def _argument(value: Any, kind: str) -> Any:
    if kind == "constexpr":
        return value
    type_ = tl.str_to_ty(kind, None)
    if kind.startswith("*"):
        return tl.tensor(interpreter.TensorHandle(np.array([value.data_ptr()], np.uint64), type_), type_)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(type_)), type_), type_)


@functools.cache
def _warn() -> None:
    warnings.warn(
        "fusegen is running Triton kernels on the CPU under Triton's interpreter. "
        "That is for checking results, not for speed.",
        stacklevel=2,
    )


def interpret(function: JITFunction, signature: Sequence[str], grid: Sequence[int], args: Sequence[Any]) -> None:
    _warn()
    columns, rows = (*grid, 1)[:2]
    programs = [(x, y) for y in range(rows) for x in range(columns)]
    with _patched():
        arguments = [_argument(value, kind) for value, kind in zip(args, signature, strict=True)]
        _builder.set_grid_dim(columns, rows, 1)
        for x, y in reversed(programs) if os.environ.get(REVERSE_VARIABLE) else programs:
            _builder.set_grid_idx(x, y, 0)
            function(*arguments)
