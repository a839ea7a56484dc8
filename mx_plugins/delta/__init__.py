"""Lossless deltas: pure functions over two buffers, which know nothing of ranks, readers or the network."""
