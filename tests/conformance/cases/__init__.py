"""Importing this package fills the tables in `tests.conformance.registry`."""

from tests.conformance.cases import (  # noqa: F401
    arithmetic,
    dynamic,
    errors,
    foreach,
    gradients,
    indexing,
    large,
    layouts,
    mutation,
    randomness,
    reductions,
    rounding,
    special_values,
)
