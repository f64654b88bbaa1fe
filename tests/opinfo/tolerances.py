"""Every departure from the default comparison, with its reason."""

from typing import NamedTuple


class Loosened(NamedTuple):
    reason: str
    rtol: float | None = None
    atol: float | None = None
    values: bool = True  # whether they are compared at all
    strides: bool = True


_UNINITIALISED = Loosened("the memory is uninitialised", values=False)

# By entry, or by entry and dtype.
LOOSENED: dict[str | tuple[str, str], Loosened] = {
    **dict.fromkeys(
        ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"), _UNINITIALISED
    ),
    ("nn.functional.linear_cross_entropy", "bf16"): Loosened(
        "on the CPU, eager's log-softmax is a bf16 step from the nearest value, and the gradient's cancellation keeps that step",
        rtol=1.6e-2,
        atol=2**-7,
    ),
    "unique": Loosened("with `dim`, PyTorch's tracing reports other strides than its kernel gives", strides=False),
}


def loosened(op, dtype):
    return LOOSENED.get((op, dtype)) or LOOSENED.get(op) or Loosened("")
