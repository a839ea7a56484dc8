"""Keeping inference servers on a model's newest version."""
