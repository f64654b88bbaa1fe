"""The seeded draw from the matrix of samples, gradients, layouts and dynamic shapes."""

import itertools
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.opinfo import catalog

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int64": torch.int64, "bool": torch.bool}
MAX_CANDIDATES = 120  # some entries make thousands of samples
FOREACH_LENGTH = 3
# These address the storage itself, so their samples are valid only in the layout they come in.
FIXED_LAYOUT = ("as_strided", "resize_", "resize_as_")
SPECIAL_VALUES = [
    sign * size for size in (0, 1e-30, 1e-3, 0.5, 1, 2.5, 3, 20, 100, 1e30, torch.inf) for sign in (1, -1)
]
SPECIAL_VALUES.append(torch.nan)


class Case(NamedTuple):
    op: str
    dtype: str
    number: int


@dataclass
class Trial:
    """One sample, and how to compile it."""

    function: Any
    args: tuple
    kwargs: dict
    gradients: bool
    layout: str
    dynamic: bool
    special: bool  # its operands are SPECIAL_VALUES

    def __str__(self):
        def brief(t):
            return f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}"

        args, kwargs = tree_map_only(torch.Tensor, brief, (self.args, self.kwargs))
        settings = [self.layout, *["gradients"] * self.gradients, *["dynamic"] * self.dynamic]
        settings += ["special values"] * self.special
        return f"{', '.join(settings)}: {args} {kwargs or ''}".replace("'", "")[:300]


def cases(names, dtypes, samples, device):
    """Each op's first sample comes before any op's second, so that a run that is cut short is still broad."""
    entries = catalog.entries()
    return [
        Case(name, dtype, number)
        for number, dtype, name in itertools.product(range(samples), dtypes, names)
        if catalog.supports(entries[name], DTYPES[dtype], device)
    ]


def _with_gaps(t):
    filler = torch.nan if t.is_floating_point() else 1
    return t.new_full((*t.shape, 2), filler)[..., 1].copy_(t)


def _permuted(t):
    """Channels-last for images, and transposed for matrices."""
    return t.movedim(int(t.dim() > 2), -1).contiguous().movedim(-1, int(t.dim() > 2)) if t.dim() > 1 else t


LAYOUTS = {"as given": None, "gaps": _with_gaps, "permuted": _permuted}


def _laid_out(tree, layout):
    def change(t):
        return LAYOUTS[layout](t.detach()).requires_grad_(t.requires_grad) if t.layout is torch.strided else t

    return tree_map_only(torch.Tensor, change, tree) if LAYOUTS[layout] else tree


def _candidates(info, dtype, device, gradients):
    options = {"num_input_tensors": [FOREACH_LENGTH]} if catalog.is_foreach(info.name) else {}
    samples = itertools.islice(info.sample_inputs(device, dtype, requires_grad=gradients, **options), MAX_CANDIDATES)
    # Foreach samples carry a flag for PyTorch's own tests among their keywords.
    return [
        ((s.input, *s.args), {key: value for key, value in s.kwargs.items() if key != "disable_fastpath"})
        for s in samples
    ]


def _is_trivial(sample):
    tensors = [leaf for leaf in tree_leaves(sample) if isinstance(leaf, torch.Tensor)]
    return bool(tensors) and tensors[0].numel() <= 1


def _with_special_values(args, count):
    """The first operands become every combination of special values."""
    values = torch.tensor(SPECIAL_VALUES, dtype=args[0].dtype, device=args[0].device)
    grids = torch.meshgrid(*[values] * count, indexing="ij")
    return (*(grid.clone().requires_grad_(args[0].requires_grad) for grid in grids), *args[count:])


def draw(case, device, seed):
    """The trial for a case, or None if the entry has no sample."""
    info, dtype = catalog.entries()[case.op], DTYPES[case.dtype]
    choices = random.Random(f"{seed} {case.op} {case.dtype}")
    # Any three trials in a row meet every layout, dynamic shapes once, and gradients twice.
    layout = choices.sample(list(LAYOUTS), 3)[case.number % 3]
    dynamic = choices.randrange(3) == case.number % 3
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    gradients = choices.randrange(3) != case.number % 3 and differentiable and dtype.is_floating_point
    layout = "as given" if info.name in FIXED_LAYOUT else layout

    torch.manual_seed(seed)
    samples = _candidates(info, dtype, device, gradients)
    if not samples:
        return None
    choices.shuffle(samples)
    if case.number < 2:  # many samples are empty or hold one element, and the first trials should say more
        samples.sort(key=_is_trivial)
    args, kwargs = samples[case.number % len(samples)]
    # The samples hold tame numbers, so an elementwise op's third trial brings its own.
    operands = {"UnaryUfuncInfo": 1, "BinaryUfuncInfo": 2}.get(type(info).__name__, 0)
    special = case.number == 2 and dtype.is_floating_point and operands > 0 and isinstance(args[0], torch.Tensor)
    args = _with_special_values(args, operands) if special else args
    return Trial(info.op, *_laid_out((args, kwargs), layout), gradients, layout, dynamic, special)
