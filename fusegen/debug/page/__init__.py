"""The pages of a dump: a report for each graph, and an index. Each is one file that needs no network."""
