"""Keeping a Hugging Face model's whole vocabulary in Bridge's pretraining recipes."""

import logging

from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer
from megatron.bridge.utils.common_utils import get_rank_safe

logger = logging.getLogger(__name__)


def keep_vocabulary(cfg: ConfigContainer, source: str | None) -> None:
    """Stop Bridge from shrinking the model's vocabulary to that of a tokenizer which does not call for it.

    That is a null tokenizer, whose size in a recipe is a placeholder, or the tokenizer of the Hugging Face model
    `source` itself, which often has fewer tokens than the model has rows. Any other tokenizer is the user's choice.
    """
    tokenizer = cfg.tokenizer
    if not tokenizer.use_tokenizer_vocab_size or cfg.model.vocab_size is None:
        return
    is_own = source is not None and str(tokenizer.tokenizer_model) == source
    if not (is_own or tokenizer.tokenizer_type == "NullTokenizer"):
        return
    tokens = build_tokenizer(tokenizer).vocab_size
    if tokens < cfg.model.vocab_size:
        tokenizer.use_tokenizer_vocab_size = False
        if get_rank_safe() == 0:
            logger.warning(
                "Setting tokenizer.use_tokenizer_vocab_size=false: the model keeps its vocabulary of %d, which "
                "readers expect, and does not shrink to the tokenizer's %d",
                cfg.model.vocab_size,
                tokens,
            )
