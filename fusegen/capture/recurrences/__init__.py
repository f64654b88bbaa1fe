"""Loops over time: `scan`, `associative_scan`, and Python loops that Dynamo has unrolled.

Each becomes one traced step. Only what lies on a cycle through its carries runs step by step, as `fusegen.recur`.
"""
