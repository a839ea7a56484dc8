"""torchtitan for tests. Without a GPU, import this before torchtitan's trainer: it installs the CPU stand-ins."""

import torch

ON_CPU = not torch.cuda.is_available()

if ON_CPU:
    import mx_plugins.testing.torchtitan.cpu  # noqa: F401
