"""Programs in floating point, each around something that the compiler rewrites, or that only resembles it."""
