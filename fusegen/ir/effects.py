"""What a call does besides reading its arguments and returning new tensors.

Recomputation, ordering, buffer reuse and CUDA graphs all read this one declaration.
"""

from typing import Literal, NamedTuple


class Effects(NamedTuple):
    writes: tuple[str, ...] = ()  # the arguments that it overwrites
    aliases: Literal["none", "first", "any"] = "none"  # the arguments whose memory its results are declared to share
    may_retain: bool = False  # an argument's memory may live on, undeclared, in a result or in the op
    holds_inputs: bool = False  # it goes on reading its arguments until a later call waits for its result
    is_wait: bool = False  # it is that later call
    draws: bool = False  # it advances PyTorch's random generator
    random_state: tuple[str, ...] = ()  # the arguments by which it repeats an earlier call's draws
    waits: Literal["no", "maybe", "yes"] = "no"  # whether the host waits inside it, or must run it each time
    is_opaque: bool = False  # it runs code that is not PyTorch's own, which may do anything on the host
    is_fence: bool = False  # all after it must wait: it defines or checks sizes, or awaits memory that others read
    must_run: bool = False  # even if nobody reads its results


NO_EFFECTS = Effects()
