"""Functions that generated kernels call, as `fg`. Stored kernels do so too, so none is ever renamed or removed.

Triton reads annotations as types of its own, so these functions carry none but tl.constexpr.
"""
# ruff: noqa: F403

from fusegen.runtime.device.arithmetic import *
from fusegen.runtime.device.assembly import *
from fusegen.runtime.device.conversions import *
from fusegen.runtime.device.softmax import *
from fusegen.runtime.device.tiles import *
