"""Every departure from the default comparison, with its reason."""

from typing import NamedTuple


class Loosened(NamedTuple):
    reason: str
    rtol: float | None = None
    atol: float | None = None
    values: bool = True  # whether they are compared at all
    strides: bool = True
    slack: int = 1  # how many times further from float64 than eager's worst element a value may be
    gradients_from_cpu: bool = False


_UNINITIALISED = Loosened("the memory is uninitialised", values=False)

# By entry, or by entry and dtype.
LOOSENED: dict[str | tuple[str, str], Loosened] = {
    **dict.fromkeys(
        ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"), _UNINITIALISED
    ),
    ("nn.functional.linear_cross_entropy", "bf16"): Loosened(
        "on the CPU eager's log-softmax can be one bf16 step off, which stays when the gradient's terms cancel",
        rtol=1.6e-2,
        atol=2**-7,
    ),
    ("grid_sampler_3d", "bf16"): Loosened(
        "eager's backward makes atomic bf16 sums, which differ from run to run on a GPU", slack=2
    ),
    **dict.fromkeys(
        ("nn.functional.avg_pool1d", "nn.functional.avg_pool2d"),
        Loosened(
            "eager's CUDA gradient is wrong for padded channels-last input "
            "([PyTorch's report](https://github.com/pytorch/pytorch/issues/188344))",
            gradients_from_cpu=True,
        ),
    ),
    "unique": Loosened("with `dim`, PyTorch's tracing reports other strides than its kernel gives", strides=False),
}


def loosened(op, dtype):
    return LOOSENED.get((op, dtype)) or LOOSENED.get(op) or Loosened("")
