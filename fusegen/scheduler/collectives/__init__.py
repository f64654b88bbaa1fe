"""Hides communication behind other work. No pass changes the order of collectives, which all ranks must agree on."""
