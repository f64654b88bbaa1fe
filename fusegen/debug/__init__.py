"""Dumps and reports. They observe the stages and change nothing."""
