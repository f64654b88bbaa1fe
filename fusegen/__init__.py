"""A torch.compile backend that fuses PyTorch programs into Triton kernels: torch.compile(f, backend="fusegen")."""

from fusegen.errors import CheckError, CompileError
from fusegen.explain import explain

__all__ = ["CheckError", "CompileError", "explain"]
