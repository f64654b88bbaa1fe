"""The kernel printer of each target language."""

from collections.abc import Callable

from fusegen.codegen.kernels import Printed
from fusegen.codegen.triton.kernel import print_kernel
from fusegen.scheduler.plans import Launch

PRINTERS: dict[str, Callable[[Launch], Printed]] = {"triton": print_kernel}
