"""Geometry, with no I/O: which rank holds which part of which Hugging Face tensor."""
