"""Quantised weights, which are unpacked in registers by the kernel that multiplies them."""
