"""How a backend's compile time and memory grow with the size of the graph."""
