"""A differential fuzzer: random programs, compiled and compared with eager."""
