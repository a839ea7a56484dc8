"""Lets Hugging Face's Trainer shard on CPU ranks. accelerate does that only on accelerators, and otherwise uses DDP."""

from accelerate import DistributedType
from transformers import TrainingArguments


def allow_fsdp_on_cpu(args: TrainingArguments) -> None:
    """Call it between making arguments with `use_cpu=True`, and making a Trainer that shards."""
    args.distributed_state.distributed_type = DistributedType.MULTI_GPU
