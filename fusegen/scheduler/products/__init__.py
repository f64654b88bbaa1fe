"""Matrix products: which are generated, what fuses with them, and how they are tiled."""
