"""Token-by-token decoding: few rows, quantised weights, sampling and overlapped launches."""
