"""A tiny offline training job, described once for both engines, and the record that it leaves."""

import json
import os
import random
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec
import torch

WORDS = 64
FIRST_WORD = 3
"""The token id of word 0. The text counts upwards through the words, which a model learns in a few steps."""
SEQUENCE_LENGTH = 32
HEAD = "lm_head.weight"

LLAMA: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": SEQUENCE_LENGTH,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}


class TinyJob(msgspec.Struct, kw_only=True):
    """The engines' tiny recipes read this from `job.json` in the working directory."""

    hf_config: dict[str, Any] = {}
    """Changes to `LLAMA`."""
    pretrained: str | None = None
    """A Hugging Face checkpoint folder to start from instead."""
    recipe: str | None = None
    """For torchtitan: one of its debug recipes, as `module:function`, in place of the Llama."""
    steps: int = 2
    learning_rate: float = 3e-3
    changes: dict[str, Any] = {}
    """Values for the engine's config, by dotted path."""
    lora: bool = False
    checkpoint_every: int | None = None
    mx: dict[str, Any] | None = None
    """Settings for `enable`; None leaves the recipe without the plugin."""
    export_steps: list[int] = []
    """Steps after which the engine's own gathered export is saved; 0 is the start."""

    def write(self, folder: Path) -> None:
        """Write the job, its model config, a tokenizer and the training text."""
        from tokenizers import Tokenizer, models, pre_tokenizers

        (folder / "assets").mkdir(parents=True, exist_ok=True)
        (folder / "job.json").write_bytes(msgspec.json.encode(self))
        (folder / "assets/config.json").write_text(json.dumps(LLAMA | self.hf_config))
        tokens = ["<s>", "</s>", "<unk>", *(f"w{word}" for word in range(WORDS))]
        tokenizer = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.add_special_tokens(tokens[:2])
        tokenizer.save(str(folder / "assets/tokenizer.json"))
        (folder / "assets/tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
        starts = random.Random(0).choices(range(WORDS), k=2000)
        texts = (" ".join(tokens[token] for token in counting(start, 30)) for start in starts)
        (folder / "text.txt").write_text("\n".join(texts))

    @staticmethod
    def read() -> "TinyJob":
        return msgspec.json.decode(Path("job.json").read_bytes(), type=TinyJob)

    def apply_changes(self, config: object) -> None:
        for path, value in self.changes.items():
            *parents, name = path.split(".")
            parent = reduce(getattr, parents, config)
            getattr(parent, name)  # A misspelt name must not pass for a new attribute.
            setattr(parent, name, value)


def counting(start: int, length: int) -> list[int]:
    return [FIRST_WORD + (start + i) % WORDS for i in range(length)]


def save_export(step: int, tensors: dict[str, torch.Tensor]) -> None:
    torch.save(
        {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()},
        f"export-{step}-{os.environ['RANK']}.pt",
    )


def load_export(folder: Path, step: int) -> dict[str, torch.Tensor]:
    """The export saved after a step, from all pipeline stages."""
    return {
        name: tensor for file in sorted(folder.glob(f"export-{step}-*.pt")) for name, tensor in torch.load(file).items()
    }


def save_loss(loss: torch.Tensor) -> None:
    with open(f"losses-{os.environ['RANK']}.txt", "a") as file:
        print(float(loss).hex(), file=file)


def load_losses(folder: Path) -> dict[str, list[str]]:
    """Every rank's loss at every step, to the last bit."""
    return {file.name: file.read_text().split() for file in folder.glob("losses-*.txt")}


def differences(pulled: Mapping[str, torch.Tensor], export: Mapping[str, torch.Tensor]) -> list[str]:
    """The names that are missing on either side, or differ from the export in shape, dtype or any bit.

    A head that the export leaves out must be tied: the very memory of the embedding.
    """
    expected = dict(export)
    if HEAD in pulled and HEAD not in export:
        for name in export.keys() & pulled.keys():
            if name.endswith("embed_tokens.weight") and pulled[name].data_ptr() == pulled[HEAD].data_ptr():
                expected[HEAD] = export[name]
    unpaired = pulled.keys() ^ expected.keys()
    unequal = {name for name in pulled.keys() & expected.keys() if not _identical(pulled[name], expected[name])}
    return sorted(unpaired | unequal)


def _identical(one: torch.Tensor, other: torch.Tensor) -> bool:
    def bits(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten()).view(torch.uint8)

    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return not one.numel() or torch.equal(bits(one), bits(other))
