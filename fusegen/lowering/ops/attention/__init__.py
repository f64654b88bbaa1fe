"""Attention's ops, which take in the formulas of their scores, and the masks that those imply."""
