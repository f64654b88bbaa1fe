"""For sorting, each element becomes one integer that also holds its position. So ties keep their order."""

import torch

from fusegen.ir.expr import Expr, bitcast, value_of, where
from fusegen.ir.index import Index
from fusegen.lowering.ops.elementwise.arithmetic import is_nan

_SIGNED = {2: torch.int16, 4: torch.int32}
_LARGEST = 2**31 - 1


class Keys:
    """From the highest bit down: the element, ordered as an integer; how early it stands; and a float's sign.

    The first in the result has the largest key. As in eager, NaN is the largest element, and -0.0 equals 0.0.
    """

    def __init__(self, dtype: torch.dtype, count: int, is_descending: bool) -> None:
        self.element, self.is_descending = dtype, is_descending
        self.spare = 16 * (dtype.itemsize <= 2)  # the low bits of a word that the element leaves
        self.dtype = torch.int32 if self.spare and count <= 2**15 else torch.int64
        self.low_bits = 16 if self.dtype is torch.int32 else 32
        self.last = 2 ** (self.low_bits - 1) - 1  # position

    def _turned(self, word: Expr) -> Expr:
        """Between a float's sign and magnitude, and two's complement."""
        return word ^ (word >> 31 & _LARGEST) if self.element.is_floating_point else word

    def _directed(self, word: Expr) -> Expr:
        return word if self.is_descending else ~word

    def of(self, element: Expr, position: Index, is_real: Expr) -> Expr:
        """Those that only pad a row come last."""
        is_float = self.element.is_floating_point
        word = (bitcast(element, _SIGNED[element.dtype.itemsize]) if is_float else element).to(
            torch.int32
        ) << self.spare
        low = (self.last - value_of(position).to(torch.int32)).to(self.dtype) << 1
        if is_float:
            low |= (word >> 31 & 1).to(self.dtype)
            word = where(is_nan(element.widen()), _LARGEST, where((word & _LARGEST).eq(0), 0, word))
        high = where(is_real, self._directed(self._turned(word)), -_LARGEST - 1) >> self.spare
        return (high.to(self.dtype) << self.low_bits) | low

    def position(self, key: Expr) -> Expr:
        return ~(key >> 1).to(torch.int32) & self.last

    def results(self, key: Expr) -> tuple[Expr, Expr]:
        word = self._turned(self._directed((key >> self.low_bits).to(torch.int32)) << self.spare)
        if self.element.is_floating_point:
            signed = (word | key.to(torch.int32) << 31) >> self.spare
            return bitcast(signed.to(_SIGNED[self.element.itemsize]), self.element), self.position(key).to(torch.int64)
        return (word >> self.spare).to(self.element), self.position(key).to(torch.int64)
