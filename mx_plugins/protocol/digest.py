"""The content digest that ModelExpress's reader checks for each box in its digest mode."""

import hashlib
import os

import torch

_ROW = 1024


def digests_wanted() -> bool:
    return os.environ.get("MX_RESHARD_PUBLISH_DIGEST", "").strip().lower() in ("1", "true", "yes", "on")


def content_digest(tensor: torch.Tensor) -> str:
    """BLAKE2b over the byte count and a few sums, which are taken on the tensor's device.

    The bytes are read as 32-bit words, in rows of 1024. The sums of the rows, and the words after the last whole row,
    each give a plain sum and one weighted by position. Bytes after the last whole word give their sum and count.
    """
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    size, ragged = len(data), len(data) % 4
    words = (data.clone() if data.storage_offset() % 4 else data)[: size - ragged].view(torch.int32)
    whole = len(words) - len(words) % _ROW
    rows = [
        part.sum(1) for part in words[:whole].view(-1, _ROW).split(4096 if data.is_cuda else 64)
    ]  # In parts: the sum widens a copy.
    sums = []
    for series in (torch.cat(rows), words[whole:].long()):
        if len(series):
            sums += [series.sum(), (series * torch.arange(1, len(series) + 1, device=data.device)).sum()]
    numbers = [size, *map(int, sums), *([int(data[-ragged:].sum()), ragged] if ragged else [])]
    return hashlib.blake2b(b"".join((n % (1 << 64)).to_bytes(8, "little") for n in numbers), digest_size=16).hexdigest()
