"""The kernel printer of each target language."""

from collections.abc import Callable

from fusegen.codegen.cpp.kernel import print_kernel as print_cpp
from fusegen.codegen.kernels import Printed
from fusegen.codegen.triton.kernel import print_kernel as print_triton
from fusegen.scheduler.plans import Launch

PRINTERS: dict[str, Callable[[Launch], Printed]] = {"triton": print_triton, "cpp": print_cpp}
