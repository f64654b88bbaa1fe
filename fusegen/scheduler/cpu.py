"""Tiling for CPUs."""

from fusegen.ir.sizes import Hints
from fusegen.scheduler.plans import Nest, Part
from fusegen.scheduler.target import Target


def tile(nest: Nest, hints: Hints, target: Target) -> Part:
    return Part(nest, 1, target.tile, 1, looped=nest.combines)
