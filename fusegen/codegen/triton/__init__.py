"""Triton source for kernel plans."""
