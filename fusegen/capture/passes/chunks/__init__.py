"""Runs a wide product and the work on each of its rows a chunk of rows at a time, so that it never exists whole."""
