"""A program while it is being drawn, and the ways in which any motif's operands come and its results go."""

import torch

from tests.fuzz.program import Line, Program, Size

LAYOUTS = (None,) * 6 + ("transposed", "transposed", "padded", "gapped", "offset")
PLACEMENTS = ("plain",) * 4 + ("cat", "cat", "padded", "turned", "weighted") + ("input",) * 3
ACTIVATIONS = ("F.gelu({})", "F.silu({})", "{}.tanh()", "{}.sigmoid()", "{}.relu()", "({} * 0.5 + 1)", "{}.sin()")


class Draft:
    def __init__(self, rng, device, is_large):
        self.rng, self.device, self.is_large = rng, device, is_large
        self.sizes, self.inputs, self.lines, self.options = [], [], [], {}
        self.dtype = self.pick(*[torch.bfloat16] * 4, torch.float16, torch.float32)
        self.placements = PLACEMENTS
        self.earlier = ""  # a value that the result depends on, which a cat takes as the result's neighbour
        self.trains, self.dynamic = self.chance(0.4), self.chance(0.2)
        if device == "cpu":
            self.options["target"] = "sm_90"
        if not is_large and self.chance(0.5):  # so that small tensors reach what large ones do
            self.options = {"target": "tiny"} if device == "cpu" and self.chance(0.5) else self.options
            self.options |= {"products": "generated", "attention": "generated"}

    def pick(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self, small, large=None, multiple=None, least=2, may_grow=True):
        """A name for a size between two bounds, evenly in its logarithm. Unless told, it is often ragged."""
        low, high = large if self.is_large and large else small
        value = round(low * (high / low) ** self.rng.random())
        unit = multiple or self.pick(1, 1, 2, 8, 8, 16, 64, 128)
        value = max(value // unit, 1) * unit if multiple or unit <= value else value
        value, growth = max(value, least), may_grow * (multiple or 1) * self.pick(0, 3, 8, 21)
        self.sizes.append(Size(f"N{len(self.sizes)}", value, max(least, multiple or 1), growth))
        return self.sizes[-1].name

    def given(self, code):
        self.inputs.append(Line(f"x{len(self.inputs)}", code))
        return self.inputs[-1].name

    def tensor(self, *shape, dtype="WORK", layouts=LAYOUTS, scale=1, grad=True):
        settings = [f"layout={layout!r}"] if (layout := self.pick(*layouts)) else []
        settings += [f"scale={scale}"] * (scale != 1) + ["grad=True"] * (grad and self.trains and self.chance(0.85))
        return self.given(f"randn({', '.join([self.shape(*shape), dtype, *settings])})")

    def weight(self, *shape, inner, **settings):
        """Scaled so that a sum over `inner` stays near 1."""
        return self.tensor(*shape, scale=f"({inner}) ** -0.5", **settings)

    def indices(self, extent, *shape):
        """Spread evenly, or mostly on a few rows."""
        return self.given(f"(torch.rand({self.shape(*shape)}) ** {self.pick(1, 1, 8)} * ({extent})).long()")

    @staticmethod
    def shape(*sizes):
        return f"[{', '.join(map(str, sizes))}]"

    def let(self, code, reference=None):
        self.lines.append(Line(f"v{len(self.lines)}", code, reference))
        return self.lines[-1].name

    def activated(self, value):
        return self.let(self.pick(*ACTIVATIONS).format(value))

    def operand(self, *shape, **settings):
        """A tensor, or something that a kernel may compute as it loads."""
        *leading, rows, cols = shape
        way = self.pick(*["plain"] * 6, "computed", "copied", "sliced", "gathered", "cast", "scaled")
        if way == "copied":
            return self.let(f"{self.tensor(*leading, cols, rows, **settings)}.mT.contiguous()")
        if way == "sliced":
            start = self.pick(1, 4, 8)
            return self.let(
                f"{self.tensor(*leading, rows, f'{cols} + 8', **settings)}[..., {start} : {start} + {cols}]"
            )
        if way == "cast":
            return self.let(f"{self.tensor(*shape, **settings | {'dtype': 'WIDE'})}.to(WORK)")
        x = self.tensor(*shape, **settings)
        if way == "gathered":
            return self.let(f"{x}[..., {self.indices(rows, rows)}, :]")
        if way == "scaled":
            return self.let(f"{x} * {self.tensor(cols)}")
        return self.activated(x) if way == "computed" else x

    def _beside(self, value):
        """In a cat of so many parts that each is stored into its slice."""
        start = self.pick(0, 0, 8, 3)
        self.lines.insert(0, Line(early := f"early{len(self.lines)}", f"{self.tensor(64, grad=False)}.cos()"))
        parts = [
            f"{early}[{a}:{b}].to({value}.dtype).expand(*{value}.shape[:-1], -1)" for a, b in ((0, start), (8, 16))
        ]
        rest = f"{early}[: -({value}.shape[-1] + {start}) % 16 + 16].to({value}.dtype).expand(*{value}.shape[:-1], -1)"
        rest = f"{self.earlier}, {rest}" if self.earlier else rest
        return self.let(f"torch.cat([{parts[0]}, {value}, {rest}, *[{parts[1]}] * {self.pick(1, 8, 8)}], -1)")

    def placed(self, value, shape=None):
        """What is returned for a result. With its `shape`, it may be written into part of an input."""
        way = self.pick(*(way for way in self.placements if shape or way != "input"))
        if way == "input":
            *leading, cols = shape
            start, whole = self.pick(0, 8, 5), self.tensor(*leading, f"{cols} // 16 * 16 + 32", grad=False)
            return self.let(f"{whole}[..., {start} : {start} + {cols}].{self.pick('copy_', 'add_')}({value}) * 1")
        forms = {
            "padded": f"F.pad({value}, ({self.pick(0, 8, 3)}, -{value}.shape[-1] % 8 + 8), value=2)",
            "turned": f"{value}.movedim(-1, 0).contiguous()",
            "weighted": f"weighted({value}.to(WIDE)).sum({self.pick(-1, -1, '')}).reshape(-1)",
        }
        return self._beside(value) if way == "cat" else self.let(forms[way]) if way in forms else value

    def finished(self, results):
        """`results` has names, or names with their shapes. Only some of them are used."""
        used = [result for result in results if self.chance(0.6)] or [self.pick(*results)]
        outputs = tuple(self.placed(*([result] if isinstance(result, str) else result)) for result in used)
        parts = tuple(self.sizes), tuple(self.inputs), tuple(self.lines), outputs
        return Program(*parts, self.dynamic, tuple(self.options.items()), self.dtype, self.trains).pruned()
