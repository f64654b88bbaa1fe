"""`fusegen doctor`: what is installed, whether it works, and how to fix it."""

import importlib.metadata
import os
import tempfile
import warnings
from collections.abc import Callable

import torch

from fusegen.config import INDUCTOR_VARIABLES, resolve
from fusegen.explain import explain
from fusegen.runtime import cache
from fusegen.runtime.cpp import toolchain
from fusegen.torch_internals import unchecked_version

Finding = tuple[str, str, str]  # "ok", "note" or "FAIL"; what was found; what to do about it


def _torch() -> Finding:
    if torch.__version__ < (2, 11):
        return "FAIL", torch.__version__, "pip install --upgrade 'torch>=2.11'"
    problem = unchecked_version()
    return "note" if problem else "ok", torch.__version__, problem or ""


def _triton() -> Finding:
    try:
        import triton
    except ImportError as error:
        status = "FAIL" if torch.cuda.is_available() else "note"
        return status, str(error), "GPUs and the interpreter need it (Linux only): pip install 'triton>=3.6'"
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return "FAIL", triton.__version__, "pip install --upgrade 'triton>=3.6'"
    return "ok", triton.__version__, ""


def _backend() -> Finding:
    if importlib.metadata.entry_points(group="torch_dynamo_backends", name="fusegen"):
        return "ok", 'torch.compile knows backend="fusegen"', ""
    return "FAIL", "not registered with torch.compile", "install the package: pip install -e PATH_TO_CHECKOUT"


def _gpu() -> Finding:
    if torch.cuda.is_available():
        return "ok", ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))), ""
    if torch.version.cuda or torch.version.hip:
        return "note", "none found", "if there is one, check its driver (nvidia-smi) and CUDA_VISIBLE_DEVICES"
    return "note", "this torch is built for CPUs only", "to use a GPU, install a CUDA or ROCm build of torch"


def _compiler() -> Finding:
    if found := toolchain.compiler():
        return "ok", " ".join(found), ""
    return "note", "no C++ compiler, so ops on CPU tensors run in ATen", toolchain.ADVICE


def _cache() -> Finding:
    root = cache.root()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        return "note", f"{root}: {error.strerror}", "set FUSEGEN_CACHE_DIR to a folder that you can write to"
    return "ok", f"{root}, {sum(len(cache.files(kind)) for kind in cache.KINDS)} entries", ""


def _options() -> Finding:
    resolve()
    names = sorted(name for name in os.environ if name.startswith("FUSEGEN_") or name in INDUCTOR_VARIABLES)
    chosen = [f"{name}={os.environ[name]}" for name in names]
    return "ok", " ".join(chosen) or "the defaults", ""


def _kernel() -> Finding:
    def softmax(x: torch.Tensor) -> torch.Tensor:
        return (x * 2).softmax(-1)

    x = torch.randn(8, 100, device="cuda" if torch.cuda.is_available() else "cpu")
    with warnings.catch_warnings(action="ignore"):
        report = explain(softmax)(x)
    torch.testing.assert_close(report.result, softmax(x))
    if not report.kernels:
        return "note", "none was generated", "unset FUSEGEN_CPU_TARGET, or install Triton or a C++ compiler"
    return "ok", f"{report.kernels[0].name} ran on {x.device} and agrees with eager", ""


_EXAMS: dict[str, Callable[[], Finding]] = {
    "torch": _torch,
    "triton": _triton,
    "backend": _backend,
    "GPU": _gpu,
    "compiler": _compiler,
    "cache": _cache,
    "options": _options,
    "kernel": _kernel,
}


def examine() -> bool:
    """Prints the findings, and returns whether fusegen works here."""
    works = True
    for subject, exam in _EXAMS.items():
        try:
            status, found, remedy = exam()
        except Exception as error:
            status, found, remedy = "FAIL", f"{type(error).__name__}: {str(error).strip()}", ""
        print(f"{status:5}{subject:10}{found}" + f"\n{'':15}{remedy}" * bool(remedy), flush=True)
        works &= status != "FAIL"
    return works
