"""From a seed to a program."""

import random

from tests.fuzz import whole_numbers
from tests.fuzz.motifs import attention, convolutions, loops, products, rewrites
from tests.fuzz.motifs.draft import Draft

# With the share of programs that each family gets.
FAMILIES = {"whole_numbers": 4, "products": 5, "attention": 3, "rewrites": 5, "loops": 3, "convolution": 3}
MOTIFS = {
    "products": products.MOTIFS,
    "attention": attention.MOTIFS,
    "rewrites": rewrites.MOTIFS,
    "loops": loops.MOTIFS,
    "convolution": convolutions.MOTIFS,
}
LARGE_SHARE = 0.75


def names():
    """What may be asked for: the families, and each of their motifs."""
    return [*FAMILIES, *(motif.__name__ for motifs in MOTIFS.values() for motif in motifs)]


def draw(seed, device="cpu", may_be_large=False, only=None):
    """Large programs have the sizes at which a GPU's cost model picks its faster forms, and default options."""
    rng = random.Random(seed)
    wanted = rng.choice(only) if only else rng.choices([*FAMILIES], FAMILIES.values())[0]
    if wanted == "whole_numbers":
        return whole_numbers.generate(seed, on_cpu=device == "cpu")
    motifs = MOTIFS.get(wanted) or {m: 1 for each in MOTIFS.values() for m in each if m.__name__ == wanted}
    draft = Draft(rng, device, is_large=may_be_large and rng.random() < LARGE_SHARE)
    (motif,) = rng.choices([*motifs], motifs.values())
    return draft.finished(motif(draft))
