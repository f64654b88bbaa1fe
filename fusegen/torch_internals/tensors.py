"""Allocation, storages, dispatch and profiling. Wrappers call these at run time, so most are torch's C functions."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.autograd import forward_ad

_guards = torch._C._dynamo.guards

empty_cpu, empty_cuda = _guards._empty_strided_cpu, _guards._empty_strided_cuda
copy_all = torch._foreach_copy_
base_of, is_zero_tensor, tensor_use_count = operator.attrgetter("_base"), Tensor._is_zerotensor, Tensor._use_count

storage_id = operator.attrgetter("_cdata")  # the same for all the Python objects of one storage
storage_use_count = torch._C._storage_Use_Count  # takes a storage's id
unowned_storage = torch._C._construct_storage_from_data_pointer  # (address, device, bytes)

is_autocast_enabled, without_autocast = torch._C._is_any_autocast_enabled, torch._C._DisableAutocast
without_function_modes = torch._C.DisableTorchFunction  # such as a default device
without_autograd_tracking = torch._C._AutoDispatchBelowADInplaceOrView
backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph

# The public `record_function` costs microseconds even while nothing is profiled.
is_profiling = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
profiler_event = torch._C._profiler._RecordFunctionFast  # a context manager, given the name


def storage_id_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_overwritten(example: object) -> bool:
    """True for a tensor whose memory has been written in place, through any view of it."""
    return isinstance(example, Tensor) and not example.is_inference() and example._version > 0


def attributes_set_on(tensor: Tensor) -> dict[str, object]:
    """Those that a user has given it, and not the ones that make it fake."""
    own = ("fake_mode", "fake_device", "constant", "real_tensor", "pytype", "dispatch_keys")
    return {name: value for name, value in vars(tensor).items() if name[0] != "_" and name not in own}


def set_lazy_bits(tensor: Tensor, conj: bool, neg: bool) -> None:
    """Marks a tensor as the conjugate or the negative of its memory."""
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def is_meant_to_stay(tensor: Tensor) -> bool:
    """Whether it is a parameter, or was given to `mark_static_address`, as a static cache is."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def has_tangent(args: Sequence[object]) -> bool:
    """Whether any of them carries a tangent of forward-mode AD."""
    return forward_ad._current_level >= 0 and any(
        isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None for arg in args
    )


def guard_on(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A native check that its arguments have the dtypes, devices, sizes, strides and dispatch keys of these."""
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def overlapping(views: Sequence[Tensor]) -> set[int]:
    """The positions of those that may share an element with another. All must lie on one storage."""
    return _guards.compute_overlapping_tensors(views, symbolic=False)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Ops run for real inside it, even while a graph is being traced."""
    with torch._C._DisableTorchDispatch(), unset_fake_temporarily():
        yield
