"""Publishing from Hugging Face's `Trainer`, and from the trainers built on it, such as TRL's."""

from mx_plugins.engines import importing

with importing("transformers"):
    from mx_plugins.transformers.callback import PublishCallback

__all__ = ["PublishCallback"]
