"""Prints plans as C++."""
