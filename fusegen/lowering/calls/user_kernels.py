"""Writes out a Triton kernel of the user's, with all that it names, as modules that import only Triton."""

import ast
import functools
import inspect
import math
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from fusegen.lowering.calls.emit import Callee
from fusegen.runtime.artifact import Unsavable
from fusegen.runtime.triton.user_kernel import UserKernel
from fusegen.torch_internals.operators import user_kernel_of

_HEAD = "import importlib as _importlib\n\nimport triton as _triton\nimport triton.language as _tl\n"
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


class _Obstacle(Exception):
    """What keeps a kernel from being written out."""


def _is_everywhere(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in ("triton", "math")


def _scope_of(function: Any) -> dict[str, Any]:
    """The names that its source reads from outside, in its annotations and defaults too."""
    code = function.fn.__code__
    cells = zip(code.co_freevars, function.fn.__closure__ or (), strict=True)
    outside = function.fn.__globals__ | {name: cell.cell_contents for name, cell in cells}
    names = {node.id for node in ast.walk(ast.parse(function.src)) if isinstance(node, ast.Name)}
    return {name: outside[name] for name in sorted(names - {*code.co_varnames, *code.co_cellvars}) if name in outside}


def _without_defaults(source: str) -> str:
    """They were evaluated when the function was defined, in a scope that may be gone."""
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.args.defaults = [ast.Name(f"_default_{n}") for n in range(len(definition.args.defaults))]
    return ast.unparse(definition)


class _Modules:
    """Each function gets a module, since two of them may give one name different meanings."""

    def __init__(self) -> None:
        self.sources: list[str] = []
        self.numbers: dict[int, int | None] = {}  # by a function's id. None while it is being written

    def spelled(self, value: Any, name: str) -> str:
        import triton
        import triton.language as tl

        spelled = functools.partial(self.spelled, name=name)
        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or type(value) in (bool, int, float, str):
            return repr(value)
        if type(value) in (tuple, list):
            items = "".join(f"{spelled(item)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if type(value) is tl.constexpr:
            return f"_tl.constexpr({spelled(value.value)})"
        if type(value) is tl.dtype:
            return f"_tl.dtype({value.name!r})"
        if isinstance(value, types.ModuleType) and _is_everywhere(value.__name__):
            return f"_importlib.import_module({value.__name__!r})"
        home, own_name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
        if _is_everywhere(home) and getattr(sys.modules.get(home), own_name, None) is value:
            return f"_importlib.import_module({home!r}).{own_name}"
        if type(value) is triton.JITFunction:
            return f"modules[{self._number(value)}]._function"
        advice = ". Import the functions that it needs by name" * isinstance(value, types.ModuleType)
        raise _Obstacle(f"uses {name}, a {type(value).__name__}{advice}")

    def _number(self, function: Any) -> int:
        if id(function) not in self.numbers:
            self.numbers[id(function)] = None
            source = self._module(function)
            self.numbers[id(function)] = len(self.sources)
            self.sources.append(source)
        if (number := self.numbers[id(function)]) is None:
            raise _Obstacle(f"calls {function.__name__}, which calls itself")
        return number

    def _module(self, function: Any) -> str:
        if function.pre_run_hooks:
            raise _Obstacle("has a hook")
        name = function.fn.__code__.co_name
        defaults = {f"_default_{n}": value for n, value in enumerate(function.fn.__defaults__ or ())}
        scope = {key: value for key, value in _scope_of(function).items() if value is not function} | defaults
        if name in scope or "modules" in scope:
            raise _Obstacle(f"uses the name {name if name in scope else 'modules'} for another object")
        lines = [f"{key} = {self.spelled(value, key)}" for key, value in scope.items()]
        options = self.keywords({key: getattr(function, key) for key in _JIT_OPTIONS})
        definition = f"\n@_triton.jit({options})\n{_without_defaults(function.src)}\n"
        return "\n".join([_HEAD, *lines, "", definition, f"\n_function = {name}", ""])

    def keywords(self, values: Mapping[str, Any]) -> str:
        return ", ".join(f"{key}={self.spelled(value, key)}" for key, value in values.items())

    def launcher(self, kernel: Any) -> str:
        """Tracing has already applied a kernel's heuristics and pruned its configs."""
        import triton

        if not isinstance(kernel, triton.runtime.Autotuner):
            return self.spelled(kernel, "its launcher")
        hooks = [kernel.user_defined_pre_hook, kernel.user_defined_post_hook, kernel.early_config_prune]
        if any([*hooks, kernel.perf_model, *(config.pre_hook or config.ir_override for config in kernel.configs)]):
            raise _Obstacle("is tuned with a hook")
        configs = []
        for config in kernel.configs:
            settings = {key: value for key, value in vars(config).items() if key != "kwargs" and value is not None}
            configs.append(f"_triton.Config(dict({self.keywords(config.kwargs)}), {self.keywords(settings)})")
        settings = {"key": kernel.keys, "reset_to_zero": kernel.reset_to_zero, "restore_value": kernel.restore_value}
        return f"_triton.autotune([{', '.join(configs)}], {self.keywords(settings)})({self.launcher(kernel.fn)})"


def _name_of(kernel: Any) -> str:
    return kernel.__name__ if inspect.isfunction(kernel) else _name_of(kernel.fn)


def _written_out(kernel: Any, constants: Mapping[str, Any]) -> Callable[..., None]:
    modules = _Modules()
    last = f"{_HEAD}\nkernel = {modules.launcher(kernel)}\nconstants = dict({modules.keywords(constants)})\n"
    written = UserKernel(_name_of(kernel), [*modules.sources, last])
    try:
        written.load()
    except NameError as error:  # an annotation names a variable of a function that has returned
        raise _Obstacle(f"uses {error.name}, which is not a global") from error
    return written


def as_source(callee: Callee) -> Callee:
    """The same launch, by a kernel that can be saved. If there is none, the call notes why."""
    kernel, constants = user_kernel_of(callee.kwargs)
    try:
        if described := [*callee.kwargs["tma_descriptor_metadata"]]:
            raise _Obstacle(f"takes {described[0]} as a descriptor that is made on the host")
        function = _written_out(kernel, constants)
    except _Obstacle as obstacle:
        return callee._replace(function=Unsavable(callee.target, f"the Triton kernel {_name_of(kernel)} {obstacle}"))
    return callee._replace(function=function, args=(callee.kwargs["grid"], callee.kwargs["kwargs"]), kwargs={})
