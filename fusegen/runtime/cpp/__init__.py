"""Builds and launches C++ kernels. The headers beside this file are all that they include."""
