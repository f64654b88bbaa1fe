"""Saved models, and the other ways to run where nothing is compiled."""
