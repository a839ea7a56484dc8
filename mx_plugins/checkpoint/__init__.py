"""Hugging Face's conventions: wrappers, names and layouts, assets, and checkpoint folders."""
