"""Attention: the nests that walk along their scores, which blocks they skip, and how they are tiled."""
