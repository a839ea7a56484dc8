"""Import it in the place of `verl_workers`, for verl's Megatron engine on a CPU."""

import mx_plugins.testing.megatron.built  # isort: skip

import sys
from unittest.mock import Mock

sys.modules["megatron.core.dist_checkpointing.strategies.async_utils"] = Mock()
import verl_workers
import verl.workers.engine.megatron
