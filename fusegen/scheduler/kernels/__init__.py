"""Turns a tiled nest into the kernel IR."""

from fusegen.ir.kernel.statements import Kernel
from fusegen.scheduler.kernels.attention import AttentionBuilder
from fusegen.scheduler.kernels.cpu import CpuBuilder
from fusegen.scheduler.kernels.products import ProductBuilder
from fusegen.scheduler.kernels.rows import RowBuilder
from fusegen.scheduler.plans import Launch, Part


def kernel_of(part: Part, launch: Launch) -> Kernel:
    if part.nest.walks:
        return AttentionBuilder(part).kernel()
    if launch.language == "cpp":
        return CpuBuilder(part, launch).kernel()
    return (ProductBuilder if part.nest.dots else RowBuilder)(part, launch).kernel()
