"""Prints the statements of the kernel IR, and its accesses to memory. It decides nothing."""

import functools
from collections import Counter
from collections.abc import Sequence

import torch

from fusegen.codegen.expressions import ATOM, Code, Dims, call, dims_of, label_of
from fusegen.codegen.triton import spelling
from fusegen.codegen.triton.values import ValuePrinter
from fusegen.ir.buffers import View
from fusegen.ir.dtypes import FP8, NARROW_FLOATS
from fusegen.ir.expr import Expr, divisors_of, rebuild
from fusegen.ir.index import Axis, Index, index_of
from fusegen.ir.kernel import statements as ir
from fusegen.ir.kernel.values import as_load, position
from fusegen.ir.sizes import product

_EVICTIONS = {True: "evict_last", False: "evict_first"}


def _depends_on(key: object, axis: Axis) -> bool:
    """For a key of `known`."""
    return not isinstance(key, int | tuple) and axis in (key if isinstance(key, Expr) else index_of(key)).axes


class KernelPrinter(ValuePrinter):
    def write(self, program: Code, device: torch.device) -> None:
        kernel, self.device, self.results = self.kernel, device, set[Expr]()  # those of this body's own loops
        self.uses += Counter(value for each in ir.statements_in(kernel.body) for value in ir.values_of(each))
        zeroed = (n.args[0] for n in kernel.nodes if n.op == "fill" and str(n.args[1].data) in ("0", "0.0"))
        # These loads fill their own blocks, by giving 0 where they are masked.
        padded = (load for n in kernel.nodes if n.op == "where" and (load := as_load(n)) in n.args)
        loads = {n for n in (*zeroed, *padded) if n and n.op == "load" and n.buffer.device == device}
        self.zeroed = loads.difference(kernel.looked_up, kernel.zipped)
        self.checks: dict[tuple[Dims, str], list[Code]] = {}  # not yet asserted, by their dims and their fault
        self.known |= {ir.PROGRAM.id: program, ir.PROGRAMS.id: Code("tl.num_programs(0)")}
        self._body(kernel.body)
        self._assert_checks()
        self.lines.drop_unused(self.assigned)

    def _body(self, body: ir.Body) -> None:
        for statement in body:
            match statement:
                case ir.Tile(name, axis, first, None):
                    code = self.position(first)
                    self.known[axis.id] = code if code.text.isdigit() else self.assign(name, code)
                case ir.Tile():
                    self._hold(statement, self.position(statement.first))
                case ir.Fetch(values, _):
                    self.values(values)
                case ir.Let(value, name):
                    code = self.position(value.args[0]) if value.op == "narrow" else self.value(value)
                    self.known[value] = self.assign(name, code) if name else self.kept(value, code, is_shared=True)
                case ir.Unpack(results, callee, args):
                    texts, names = [self.position(arg).text for arg in args], [self._declare(var) for var in results]
                    self.lines.add_call(f"{', '.join(names)} = fg.{callee}(", texts, ")")
                case ir.Descriptor(buffer, start, shape, strides, box):
                    lists = (f"[{', '.join(self.size(n).text for n in sizes)}]" for sizes in (shape, strides, box))
                    pointer = self.sum([(Code(self.parameter(buffer)), 1)], start)
                    self.known[statement] = Code(name := self.fresh(f"{buffer.label}_tiles"))
                    self.lines.add_call(f"{name} = tl.make_tensor_descriptor(", [pointer.text, *lists], ")")
                case ir.Prefetch():
                    program, numbers = self.known[ir.PROGRAM.id], map(str, statement[1:])
                    self.lines.add(call("fg.prefetch", self.parameter(statement.buffer), program, *numbers).text)
                case ir.Barrier():
                    self.lines.add("tl.debug_barrier()")
                case ir.For(body=[_, ir.Fetch(_, rows), *_]) if rows > 1:
                    self._batch(statement, rows)
                case ir.For():
                    self._loop(statement)
                case ir.If(condition, inside, otherwise, carries, note, _):
                    self._nested(f"if {self.position(condition).text}:" + f"  # {note}" * bool(note), inside, carries)
                    if otherwise:
                        self._nested("else:", otherwise)
                case _:
                    self._copy_out(statement) if statement.op == "copy_out" else self._store(statement)

    def _hold(self, tile: ir.Tile, first: Code) -> None:
        """Forgets what was computed for the axis's earlier block. A variable outlasts one of the same size."""
        dim = self.kernel.order.index(tile.axis)
        if dim in self.tiles:
            self._assert_checks()
            stale = (key for key in self.known if _depends_on(key, tile.axis) and getattr(key, "op", "") != "var")
            self.known = {key: self.known[key] for key in self.known.keys() - set(stale)}
        self.tiles = self.tiles | {dim: tile}
        at = self.arange(dim) if self.index_type == "tl.int32" else self.arange(dim).to(self.index_type)
        at = at if first.text == "0" else self.op("add", first, at)
        if tile.gap:
            at, (before, length) = self.assign(f"{tile.name}_lane", at), map(self.position, tile.gap)
            later = self.op("add", at, length)
            at = later if before.text == "0" else call("tl.where", self.op("lt", at, before), at, later)
        self.known |= {(dim, "first"): first, tile.axis.id: (at := self.assign(tile.name, at))}
        if tile.stop:
            self.known[dim, "mask"] = self.assign(f"{tile.name}_ok", self.op("lt", at, self.position(tile.stop)))

    # Control

    def _declare(self, var: Expr, name: str = "") -> str:
        """What follows a dot in its own name only tells variables apart."""
        self.known[var] = Code(name := name or self.fresh(var.data.partition(".")[0]), self.dims(var.axes))
        return name

    def _start(self, carry: ir.Carry) -> str:
        """The name that a carry has in the body and after it. It takes over that of a result which only it reads."""
        if carry.start in self.results and carry.start.axes == carry.var.axes and self.uses[carry.start] == 1:
            return self._declare(carry.var, self.known[carry.start].text)
        code = self.whole(carry.start, self.dims(carry.var.axes))
        self.lines.add(f"{self._declare(carry.var)} = {code.text}")
        return self.known[carry.var].text

    def _nested(self, head: str, body: ir.Body, carries: Sequence[ir.Carry] = ()) -> None:
        names, outer = [self._start(carry) for carry in carries], (self.tiles, self.results)
        self._assert_checks()
        with self.lines.block(head), self.scope():
            self.results = set()
            self._body(body)
            nexts = [self.whole(carry.next, self.dims(carry.var.axes)).text for carry in carries]
            self._assert_checks()
            if names:
                self.lines.add(f"{', '.join(names)} = {', '.join(nexts)}")
        self.tiles, self.results = outer
        for carry, name in zip(carries, names):
            self._declare(carry.result, name)
            self.results.add(carry.result)

    def _loop(self, loop: ir.For) -> None:
        counter, args = Code(self.fresh(loop.name)), [self.position(n).text for n in (loop.start, loop.stop, loop.step)]
        args = args if args[2] != "1" else args[args[0] == "0" : 2]
        options = [f"num_stages={self.size(loop.stages).text}"] if loop.stages else []
        options += [f"loop_unroll_factor={loop.unroll}"] * (loop.unroll != 1) + ["flatten=True"] * loop.is_flat
        self.known[loop.axis.id] = counter if self.index_type == "tl.int32" else self.as_tensor(counter)
        head = f"for {counter.text} in {'tl.' * bool(options)}range({', '.join(args + options)}):"
        self._nested(head, loop.body, loop.carries)

    def _batch(self, loop: ir.For, turns: int) -> None:
        """An unrolled loop, whose loads are all made first. Triton moves none past a store."""
        step, (place, fetch, *rest) = Code(self.fresh("step")), loop.body
        assert isinstance(fetch, ir.Fetch)
        head = f"for {step.text} in tl.static_range({turns}):"
        names = [self.fresh(f"{label_of(n)}_ahead") for n in fetch.values]
        self.known[loop.axis.id] = self.op("add", self.position(loop.start), step)
        self.lines.add(*(f"{name} = ()" for name in names))
        with self.lines.block(head), self.scope():
            self._body((place,))
            loads = self.values(fetch.values)
            self._assert_checks()
            self.lines.add(*(f"{name} += ({load.text},)" for name, load in zip(names, loads)))
        fetched = {n: Code(f"{name}[{step.text}]", load.dims) for n, name, load in zip(fetch.values, names, loads)}
        self.known |= fetched
        self._nested(head, (place, *rest), loop.carries)
        self.known = {key: code for key, code in self.known.items() if key not in fetched}

    # Memory

    def _guard(self, node: Expr, dims: Dims) -> Code | None:
        return self.mask(dims, *self.values([node.mask] if node.mask else []))

    def _is_seen_contiguous(self, access: Expr, dim: int) -> bool:
        """Triton sees through a quotient only where it is the same for whole vectors."""
        axis, is_scalar = self.tiles[dim].axis, self.tiles[dim].vector == 1
        is_hidden = (is_scalar or axis in self.kernel.ragged) and divisors_of([access], axis)
        return access.indices[0].is_contiguous_along(axis) and not is_hidden

    def _access(self, node: Expr, dims: Dims, *values: Code) -> tuple[Dims, list[str]]:
        """The dims and the arguments of a load or a store, whose pointer is a block along at least those given."""
        pointer, offset = Code(self.parameter(node.buffer.storage)), node.indices[0]
        if node.dtype is not node.buffer.dtype:
            pointer = pointer.to(f"tl.pointer_type({spelling.type_name(node.dtype)})")
        code, mask = self.index(offset), self._guard(node, dims)
        has_gap = any(self.tiles[dim].gap for dim in code.dims)
        if code.dims and (has_gap or not any(self._is_seen_contiguous(node, dim) for dim in code.dims)):
            # The constant comes last, so that a window's loads share one address and differ in their immediates.
            leading = self.kernel.leading(offset, axes := [self.tiles[dim].axis for dim in sorted(code.dims)])
            is_led = len(leading) == 1 and not has_gap
            fast_dim = str(axes.index(leading[0]) if is_led else int(not self.kernel.is_column_major))
            terms = self.index(Index(offset.terms))
            pointer = (
                call("fg.strided", pointer, terms, fast_dim) if len(code.dims) == 2 else self.op("add", pointer, terms)
            )
            code = self.size(offset.const)
        dims = dims | mask.dims if mask else dims
        address = self.spread(pointer if code.text == "0" else self.op("add", pointer, code), dims)
        masks = [f"mask={mask.along(dims).text}"] if mask else []
        return dims, [address.text, *(value.along(dims).text for value in values), *masks]

    def print_load(self, node: Expr) -> Code:
        if node.buffer.device != self.device:
            name = self.parameter(View(node.buffer, (), (), node.indices[0].const))
            return Code(f"({name} != 0)") if node.dtype is torch.bool else Code(name).to(spelling.type_name(node.dtype))
        if node in self.kernel.zipped:
            return self._load_zipped(self.kernel.zipped[node])[node]
        place = self.index(node.indices[0])
        if node in self.kernel.looked_up:
            place = call("tl.where", mask, place, "0") if (mask := self._guard(node, place.dims)) else place
            return call("fg.look_up", self.parameter(node.buffer.storage), place)
        dims, args = self._access(node, place.dims)
        args += ["other=0.0"] * (node in self.zeroed and len(args) > 1)
        args += ['cache_modifier=".ca"'] * (node in self.kernel.overlapping)
        uses = [self.tiles[dim].is_reread for dim in dims if len(dims) >= self.kernel.rank]
        args += [f'eviction_policy="{_EVICTIONS[is_reread]}"' for is_reread in uses if is_reread is not None]
        return Code(f"tl.load({', '.join(args)})", dims)

    def _load_zipped(self, loads: Sequence[Expr]) -> dict[Expr, Code]:
        """As one load of a block that is so many times longer, which is then taken apart."""
        (offset,), count, tiles = loads[0].indices, len(loads), self.tiles
        dim = max(dim for dim in tiles if offset.coefficient(tiles[dim].axis) == count)
        axis, stop = tiles[dim].axis, tiles[dim].stop and position(tiles[dim].axis.extent * count)
        with self.scope():
            wide = ir.Tile("field", axis, position(0), product([tiles[dim].size, count]), stop)
            self._hold(wide, self.sum([(self.known[dim, "first"], count)] * (self.known[dim, "first"].text != "0")))
            blocks = [self.value(rebuild(loads[0], (), (offset - index_of(axis) * (count - 1),)))]
        self.tiles = tiles
        while len(blocks) < count:
            evens, odds = ([Code(self.fresh(wish), block.dims) for block in blocks] for wish in ("even", "odd"))
            for even, odd, block in zip(evens, odds, blocks, strict=True):
                self.lines.add(f"{even.text}, {odd.text} = fg.unzip({block.text}, {sorted(block.dims).index(dim)})")
            blocks = evens + odds
        self.known |= (found := dict(zip(loads, blocks, strict=True)))
        return found

    def print_where(self, node: Expr) -> Code:
        is_done = (load := as_load(node)) in self.zeroed and load in node.args
        return self.known[load] if is_done else self.print_scalar_op(node)

    def print_fill(self, node: Expr) -> Code:
        (value, otherwise), code, dims = node.args, self.known[node.args[0]], self.dims(node.combined_axes)
        is_done = value in self.zeroed and str(otherwise.data) in ("0", "0.0")
        if (mask := self.mask(dims)) and not (is_done and dims <= self.index(value.indices[0]).dims):
            code = call("tl.where", mask, code, self.bare(otherwise))
        return self.spread(code, self.dims(node.axes))

    def _store(self, node: Expr) -> None:
        source, mode = node.args[0], node.data[1]
        # The store does the last rounding itself.
        rounds = source.op == "cast" and source.dtype in NARROW_FLOATS and source.dtype not in FP8
        value = self.value(source.args[0] if rounds and source not in self.known else source)
        _, args = self._access(node, value.dims | dims_of(map(self.index, node.indices)), value)
        name = spelling.ATOMICS[mode] if mode else "tl.store"
        self._assert_checks()
        self.lines.add_call(f"{name}(", args + ['sem="relaxed"'] * (mode == "sum"), ")")

    def print_checked(self, node: Expr) -> Code:
        value, extent = self.assign("wanted", self.known[node.args[0]]), self.size(node.indices[0].const)
        valid = self.assign("in_range", self.op("and", self.op("le", Code("0"), value), self.op("lt", value, extent)))
        matters = self._guard(node, value.dims)
        condition = self.op("or", valid, Code(f"~{matters.within(ATOM)}", matters.dims)) if matters else valid
        self.checks.setdefault((condition.dims, node.data or "index out of range"), []).append(condition)
        return self.assign("index", call("tl.where", valid, value, "0"))

    def _assert_checks(self) -> None:
        """Each assert is a barrier that no load passes. So they wait for the next write, and those alike are joined."""
        for (_, fault), conditions in self.checks.items():
            condition = functools.reduce(functools.partial(self.op, "and"), conditions)
            self.lines.add_call("tl.device_assert(", [condition.text, f'"{fault}"'], ")")
        self.checks.clear()

    def _corner(self, node: Expr) -> tuple[str, list[int]]:
        """Of a copy in or out: its tile's coordinates, and the order in which memory has the tile's dims."""
        order = [self.dim(index.axes) for index in node.indices[-2:]]
        corner = [*map(self.index, node.indices[:-2]), *(self.known[dim, "first"] for dim in order)]
        narrowed = (n if self.index_type == "tl.int32" else self.as_tensor(n, "tl.int32") for n in corner)
        return f"[{', '.join(n.text for n in narrowed)}]", order

    def print_copy(self, node: Expr) -> Code:
        (corner, order), box = self._corner(node), node.data.box
        text = f"{self.known[node.data].text}.load({corner})"
        text = f"tl.reshape({text}, {list(box[-2:])})" if len(box) > 2 else text
        return self.assign(node.data.buffer.label, self.turned(Code(text, frozenset(order)), order))

    def _copy_out(self, node: Expr) -> None:
        (corner, order), box = self._corner(node), node.data.box
        text = self.turned(self.whole(node.args[0], frozenset(order)), order).text
        text = f"tl.reshape({text}, {list(box)})" if len(box) > 2 else text
        self._assert_checks()
        self.lines.add_call(f"{self.known[node.data].text}.store(", [corner, text], ")")
