"""What a training script may do around a call: set global state, and change the tensors that go in and come back."""

import contextlib
import random

import torch

from tests.compare import assert_same, observe


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def reversed_layout(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def shifted(tensor):
    """Off the alignment of a vector."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def negative_bit(tensor):
    return torch._neg_view(-tensor) if tensor.is_floating_point() else tensor


STATES = {
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "deterministic": lambda device: deterministic(),
    "default float64": lambda device: default_float64(),
    "default device": lambda device: torch.device("meta"),
}
GRAD_MODES = [torch.enable_grad] * 4 + [torch.no_grad, torch.inference_mode]
CHANGES = [torch.Tensor.detach, torch.Tensor.contiguous, reversed_layout, shifted, negative_bit]


def with_product(fn):
    """Adds a library call, between kernels."""

    def extended(*args):
        results = fn(*args)
        column = results[-1].flatten()[:8].clamp(-3, 3).float()[:, None] + args[0].new_ones(1, 3).float()
        return [*results, (column @ column.t()).relu()]

    return extended


def with_leaves(args):
    """Arguments that need gradients and may yet be mutated, and the leaves that they are copies of."""
    leaves = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
    return [leaf.clone() for leaf in leaves], [leaf for leaf in leaves if leaf.requires_grad]


def is_differentiable(fn, args):
    """Eager refuses, for one, to write over what its backward pass needs."""
    try:
        sum(output.sum() for output in fn(*with_leaves(args)[0])).backward()
    except RuntimeError:
        return False
    return True


class Surroundings:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.states = [name for name in STATES if rng.random() < 0.3]
        self.grad_mode = rng.choice(GRAD_MODES)
        self.saved, self.gradients = rng.choice(CHANGES), rng.choice([*CHANGES, torch.zeros_like])

    def __repr__(self):
        return repr(vars(self))

    def observe(self, fn, args, trains, is_compiled):
        """Eager's autograd decides layouts by its saved tensors, so only the compiled call gets changed ones."""
        (args, leaves), outputs = with_leaves(args) if trains else (args, []), []

        def call(*_):
            with contextlib.ExitStack() as stack:
                for state in (*(STATES[name](args[0].device.type) for name in self.states), self.grad_mode()):
                    stack.enter_context(state)
                unpack = self.saved if is_compiled else torch.Tensor.detach
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.clone, unpack))
                outputs.extend(fn(*args))
            return [output.detach() for output in outputs]

        seen = observe(call, [arg.detach() for arg in args])
        if outputs := [output for output in outputs if output.grad_fn]:
            seeds = [torch.arange(t.numel(), device=t.device).remainder(3).view(t.shape).to(t.dtype) for t in outputs]
            found = torch.autograd.grad(outputs, leaves, [*map(self.gradients, seeds)], materialize_grads=True)
            seen.tensors |= {f"grad{n}": grad.resolve_neg().contiguous() for n, grad in enumerate(found)}
        return seen


def assert_right_in_any_surroundings(program, device, seeds):
    """One compiled function serves all the calls, so whatever it assumed at the first must be guarded."""
    fn = with_product(program.function(device))
    fast = torch.compile(fn, backend="fusegen", dynamic=program.dynamic, options=dict(program.options))
    trains = is_differentiable(fn, program.arguments(device))
    for around in map(Surroundings, seeds):
        want = around.observe(fn, program.arguments(device), trains, is_compiled=False)
        try:
            assert_same(around.observe(fast, program.arguments(device), trains, is_compiled=True), want)
        except Exception as error:
            error.add_note(f"{around}\n{program}")
            raise
