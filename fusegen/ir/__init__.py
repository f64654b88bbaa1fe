"""The loop IR: sizes, indices, expressions and programs. It knows nothing of ATen or of any target."""
