"""Kernels as wrappers see them. A launch picks the variant that its arguments allow, and builds it on first use."""

import contextlib
import copy
import functools
import linecache
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from fusegen.runtime.tensors import aligned
from fusegen.runtime.triton import driver
from fusegen.runtime.triton.building import Card, Variant, card_of, pool, runnable, shared_bytes_of
from fusegen.torch_internals.cuda import current_device

MAX_SPILLED_BYTES = 128  # for each thread; some math functions keep a small table there
INTERPRETED_PROGRAMS = 3  # of a persistent kernel
WARPS_WITH_ALL_REGISTERS = 8  # more warps than this get no more registers in total


def _launch_by_triton(compiled: Any, variant: Variant, stream: int, x: int, y: int, *passed: Any) -> None:
    args = list(passed)
    for position, value in variant.constants:
        args.insert(position, value)
    compiled[x, y, 1](*args, stream=stream)


def _lacks_shared_memory(compiled: Any, device: int) -> bool:
    facts = torch.cuda.get_device_properties(device)
    room = facts.shared_memory_per_block if torch.version.hip else facts.shared_memory_per_block_optin
    return shared_bytes_of(compiled) > room


def _replacement(variant: Variant, lacks_shared_memory: bool, spilled: int) -> Variant | None:
    """What to take in place of a variant that does not fit a processor."""
    if variant.stages > 1 and lacks_shared_memory:
        return variant._replace(stages=variant.stages - 1)
    if spilled > MAX_SPILLED_BYTES and variant.warps < WARPS_WITH_ALL_REGISTERS:
        return variant._replace(warps=2 * variant.warps)
    return None


class Settings(NamedTuple):
    """What a kernel's decorator says of it."""

    # A word for each parameter: a Triton type, `constexpr`, or `size` for an integer as wide as the indices, which is
    # 64 bits if the constant WIDE is set.
    signature: str
    warps: int | str = 4  # or the name of the constant that holds their number
    checks_bounds: bool = False
    stages: int = 1  # of the pipelines that feed its dots. It gets fewer if shared memory runs out
    is_persistent: bool = False  # any number of programs does all of the work
    described: Sequence[int] = ()  # the positions of the inputs that must be aligned, as for a tensor descriptor
    starts_early: bool = False  # while the kernel before it runs, so it must call fg.wait_for_earlier_kernels
    # It is persistent, and its programs wait for each other. Its first parameter is their counter, which starts at 0.
    is_cooperative: bool = False
    resident: int = 0  # programs for each processor, if those are few and loop


class Kernel:
    def __init__(self, function: Any, settings: Settings) -> None:
        self.function = function
        # The whole file, since the kernel may call other functions in it.
        source = "".join(linecache.getlines(function.fn.__code__.co_filename))
        self._describe(function.__name__, source, function.arg_names, settings)

    def _describe(self, name: str, source: str, parameters: Sequence[str], settings: Settings) -> None:
        self.name, self.source, self.parameters, self.settings = name, source, list(parameters), settings
        self.kinds, self.warps, self.checks_bounds = settings.signature.split(), settings.warps, settings.checks_bounds
        self._builds: dict[tuple[Variant, Card], Future[Any]] = {}
        self._factors: dict[int, int] = {}  # by position: what divides each size of the first launch
        self._loaded: dict[Any, Callable[..., None]] = {}
        self.captured_tables: dict[int, torch.Tensor] = {}  # by address: those that it was passed in CUDA graphs
        self.launch: Callable[..., None] = self._make_launcher()

    def multiples(self, args: Sequence[Any]) -> tuple[tuple[int, int], ...]:
        """A width seldom changes, and its factors allow vectors. Only the first that a size has are built for."""
        sizes = {position: args[position] for position, kind in enumerate(self.kinds) if kind == "size"}
        self._factors = self._factors or {position: math.gcd(size, 16) for position, size in sizes.items()}
        return tuple((n, by) for n, by in self._factors.items() if by > 1 and sizes[n] % 16 and sizes[n] % by == 0)

    def variant(self, args: Sequence[Any]) -> Variant:
        """For these arguments, in which an address stands for each tensor."""
        named = dict(zip(self.parameters, args, strict=True))
        types = tuple(("i64" if named.get("WIDE") else "i32") if kind == "size" else kind for kind in self.kinds)
        described = list(enumerate(zip(self.kinds, args, strict=True)))
        return Variant(
            types,
            tuple((position, arg) for position, (kind, arg) in described if kind == "constexpr"),
            tuple(
                position for position, (kind, arg) in described if (kind[0] == "*" or kind == "size") and arg % 16 == 0
            ),
            named[self.warps] if isinstance(self.warps, str) else self.warps,
            self.checks_bounds,
            self.settings.stages,
            self.multiples(args),
            self.settings.resident,
        )

    def build(self, variant: Variant, card: Card) -> Future[Any]:
        """Starts in the background, so a wrapper's kernels build side by side."""
        if (variant, card) not in self._builds:
            self._builds[variant, card] = pool().submit(runnable, self.function, variant, card, self.source)
        return self._builds[variant, card]

    def start(self, variant: Variant, device: int) -> None:
        """Builds the variant in the background, and after it those that a launch is likely to take in its place."""

        def go_on(build: Future[Any]) -> None:
            if not build.exception() and isinstance(binary := build.result(), driver.Binary):
                other = _replacement(variant, _lacks_shared_memory(binary, device), binary.likely_spilled_bytes)
                with contextlib.suppress(RuntimeError):  # the pool takes no work once the process is ending
                    if other:
                        self.start(other, device)

        self.build(variant, card_of(device)).add_done_callback(go_on)

    def prepare(self, variant: Variant, device: int) -> None:
        """Waits for the variant, and builds those that a launch would take in its place on this GPU."""
        with torch.cuda.device(device):
            self._launcher(variant, device)

    def binaries(self) -> dict[tuple[Variant, Card], driver.Binary]:
        """All that have been built for any size, or for multiples of 16."""
        return {key: b.result() for key, b in self._builds.items() if not (b.exception() or key[0].multiples)}

    def _launcher(self, variant: Variant, device: int) -> Callable[..., None]:
        compiled = self.build(variant, card_of(device)).result()
        if other := _replacement(variant, _lacks_shared_memory(compiled, device), spilled=0):
            return self._launcher(other, device)
        if torch.version.hip:
            # Triton's kernel binds itself to the GPU of its first launch, so each GPU gets a copy.
            return functools.partial(_launch_by_triton, copy.copy(compiled), variant)
        types = [kind for kind in variant.types if kind != "constexpr"]
        modes = self.settings.is_persistent, self.settings.starts_early, self.settings.is_cooperative
        launch, spilled = driver.load(compiled, types, device, *modes)
        return self._launcher(other, device) if (other := _replacement(variant, False, spilled)) else launch

    def _load(self, key: Any, args: Sequence[Any]) -> Callable[..., None]:
        self._loaded[key] = self._launcher(self.variant(args), torch.cuda.current_device())
        return self._loaded[key]

    def _interpret(self, grid: Sequence[int], args: Sequence[Any]) -> None:
        from fusegen.runtime.triton.interpreter import interpret

        addresses = [0 if kind[0] == "*" else arg for kind, arg in zip(self.kinds, args, strict=True)]
        grid = (min(grid[0], INTERPRETED_PROGRAMS),) if self.settings.is_persistent else grid
        grid = (1,) if self.settings.is_cooperative else grid  # it runs one program after the other
        interpret(self.function, self.variant(addresses).types, grid, args)

    def _make_launcher(self) -> Callable[..., None]:
        """launch(stream, grid, *args), written out for this signature: loops over arguments cost microseconds."""
        names = {f"a{position}": kind for position, kind in enumerate(self.kinds)}
        pointers = [name for name, kind in names.items() if kind[0] == "*"]
        everything = ", ".join(names)
        passed = ", ".join(name for name, kind in names.items() if kind != "constexpr")
        low_bits = f"({' | '.join(pointers)}) & 15 and ({', '.join(f'{name} & 15 == 0' for name in pointers)},)"
        key = ["device()", low_bits]
        key += [
            f"{name} & -{name} & 15" if kind == "size" else name
            for name, kind in names.items()
            if kind in ("size", "constexpr")
        ]
        source = f"""def launch(stream, grid, {everything}):
    {"; ".join(f"a{position} = kept{position} = aligned(a{position})" for position in self.settings.described)}
    if stream is None:
        return interpret(grid, ({everything},))
    if 0 not in grid:
        {"a0.zero_()" * self.settings.is_cooperative}
        {"if is_capturing(): tables[a0.data_ptr()] = a0" * (self.parameters[:1] == ["table"])}
        {"; ".join(f"{name} = {name}.data_ptr()" for name in pointers)}
        key = {", ".join(key)}
        run = loaded.get(key) or load(key, ({everything},))
        run(stream, grid[0], grid[1] if len(grid) > 1 else 1, {passed})
"""
        scope = {"interpret": self._interpret, "loaded": self._loaded, "load": self._load, "device": current_device}
        scope |= {
            "aligned": aligned,
            "tables": self.captured_tables,
            "is_capturing": torch.cuda.is_current_stream_capturing,
        }
        exec(compile(source, f"<launcher of {self.name}>", "exec"), scope)
        return scope["launch"]  # type: ignore[return-value]


def kernel(*given: Any, **named: Any) -> Callable[[Any], Kernel]:
    """Decorates a `triton.jit` function. The arguments are those of `Settings`."""
    return lambda function: Kernel(function, Settings(*given, **named))
