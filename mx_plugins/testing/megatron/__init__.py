"""Megatron-Bridge for tests. Import it before Bridge: it stands in for an absent Transformer Engine or CUDA."""

from importlib.util import find_spec

import torch

ON_CPU = not torch.cuda.is_available()
HAVE_TE = not ON_CPU and find_spec("transformer_engine") is not None

if not HAVE_TE:
    import mx_plugins.testing.megatron.imports
if ON_CPU:
    import mx_plugins.testing.megatron.cpu  # noqa: F401
