"""`PublishCallback` in Hugging Face's Trainer, beside `save_model` and a reload, at two model sizes.

The Trainer's loop is real, but a step only changes the weights. Both methods run after each step, and each fills a
live bf16 model in another process, where the two are compared. The peer has every advantage: its folder is on tmpfs,
and its reader copies straight from the mapped file and builds no model. Times are medians, in milliseconds.
"""

import os
import statistics
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.side_by_side import WARM_UP, values
from mx_plugins import ControlServer, Subscriber
from mx_plugins.testing.launch import RankLauncher

STEPS = WARM_UP + 3
SIZES = {  # The shapes of SmolLM2-135M and Qwen2.5-0.5B.
    "135m": {"layers": 30, "width": 576, "inner": 1536, "heads": 9, "kv_heads": 3, "words": 49152},
    "0.5b": {"layers": 24, "width": 896, "inner": 4864, "heads": 14, "kv_heads": 2, "words": 151936},
}
JOBS = {  # Ranks, and the dtype that is trained.
    "One process, bf16": (1, torch.bfloat16),
    "One process, fp32": (1, torch.float32),
    "FSDP2 on two ranks, fp32": (2, torch.float32),
}


def empty_model(dtype, layers, width, inner, heads, kv_heads, words):
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=words,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device="cpu").tie_weights()
    return model


def train(size, ranks, dtype, url, scratch):
    """Returns, for each method and step, the seconds that this rank was blocked and that the reader took in all."""
    from transformers import PrinterCallback, Trainer, TrainingArguments, logging

    from mx_plugins.testing.transformers import allow_fsdp_on_cpu
    from mx_plugins.transformers import PublishCallback

    logging.disable_progress_bar()
    if ranks == 1:
        del os.environ["LOCAL_RANK"]
    reader = Client(str(scratch / "socket")) if os.environ["RANK"] == "0" else None
    spans = {"ours": [], "peer": []}

    def measure(method, step, send):
        if reader and method == "ours":
            reader.send(step)  # A follower is waiting already.
        trainer.accelerator.wait_for_everyone()
        start = time.monotonic()  # One clock for all processes of a host.
        send()
        blocked = time.monotonic() - start
        if reader and method == "peer":
            reader.send(step)
        spans[method].append((blocked, reader.recv() - start if reader else 0.0))
        trainer.accelerator.wait_for_everyone()

    class Timed(PublishCallback):
        def on_step_end(self, args, state, control, **kwargs):
            publish = super().on_step_end
            measure("ours", state.global_step, lambda: publish(args, state, control, **kwargs))
            measure("peer", state.global_step, lambda: trainer.save_model(scratch / "saved"))
            if reader:
                reader.recv()  # It has compared the two, and removed the files.
            trainer.accelerator.wait_for_everyone()

    class Doubling(Trainer):
        @torch.no_grad()
        def training_step(self, model, *_):
            torch._foreach_mul_(list(model.parameters()), 2)
            return torch.zeros(())

    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    args = TrainingArguments(str(scratch), max_steps=STEPS, use_cpu=True, fsdp=ranks > 1, **quiet)
    if ranks > 1:
        allow_fsdp_on_cpu(args)
    model = empty_model(dtype, **SIZES[size])
    for name, parameter in model.named_parameters():
        parameter.data.copy_(values(name, parameter.shape, 0))
    callback = Timed(model_name="m", server_url=url, dtype="bfloat16", on_error="raise")
    trainer = Doubling(model, args, train_dataset=[{"input_ids": [0]}] * 64, callbacks=[callback])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return spans


@torch.no_grad()
def read(size, url, scratch, listener):
    pulled = empty_model(torch.bfloat16, **SIZES[size])
    reloaded = empty_model(torch.bfloat16, **SIZES[size])
    with Subscriber("m", url) as subscriber, listener.accept() as trainer:
        for _ in range(STEPS):
            subscriber.pull(into=pulled, min_step=trainer.recv())
            trainer.send(time.monotonic())
            trainer.recv()
            files = list((scratch / "saved").glob("*.safetensors"))
            for file in files:
                reloaded.load_state_dict(load_file(file), strict=False)
            trainer.send(time.monotonic())
            assert all(map(torch.equal, pulled.parameters(), reloaded.parameters()))
            for file in files:
                file.unlink()
            trainer.send(None)


def medians(ranks, method):
    """Blocked and end to end, each on its slowest rank."""
    slowest = torch.tensor([rank[method][WARM_UP:] for rank in ranks]).amax(0)
    return [1e3 * statistics.median(column) for column in slowest.T.tolist()]


def report():
    print("\n| Model | Job | Blocked | With `save_model` | End to end | With `save_model` and a reload |")
    print("|---" * 6 + "|")
    with RankLauncher("mx_plugins.transformers", "transformers.trainer", __name__) as launcher:
        for size in SIZES:
            for job, (ranks, dtype) in JOBS.items():
                with (
                    ControlServer(port=0) as server,
                    tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
                    Listener(f"{folder}/socket") as listener,
                ):
                    scratch = Path(folder)
                    training = launcher.start(ranks, train, size, ranks, dtype, server.address, scratch, timeout=900)
                    with suppress(EOFError):  # The trainer has failed, and the next line says why.
                        read(size, server.address, scratch, listener)
                    results = training.result()
                pairs = zip(medians(results, "ours"), medians(results, "peer"), strict=True)
                cells = [f"{ours:.0f} | {peer:.0f} ({peer / ours:.1f}x)" for ours, peer in pairs]
                print(f"| {size} | {job} | {' | '.join(cells)} |", flush=True)
