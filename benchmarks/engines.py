"""What publishing adds to each step of the real engines: SmolLM2-135M on two data-parallel ranks.

One job runs several steps under each method in turn. A step on a CPU varies by more than a fast publish takes, so the
hook is also timed by itself, until all its work is done. ModelExpress comes last, as its thread spins from then on.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download

from mx_plugins.protocol import refit_pb2
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.server import ControlServer
from mx_plugins.publish.schedule import Schedule
from mx_plugins.testing.launch import RankLauncher
from mx_plugins.testing.tiny import TinyJob

TITLES = ["Nothing", "mx_plugins", "The engine's export", "ModelExpress 0.7.0"]
ROUNDS = 7
STEPS = ROUNDS * len(TITLES)


def time_hooks(url, state, export):
    """Replaces the step hook. Returns the seconds that each method took in the hook, and for its whole step."""
    times, after_step, stock, ended = {title: [] for title in TITLES}, Schedule.after_step, [], [0.0]

    def ours(schedule, step):
        after_step(schedule, step)
        schedule._last.wait()

    def modelexpress(_, step):
        from modelexpress_rl import WeightVersionRef

        from mx_plugins.testing.modelexpress import stock_trainer

        if not stock:
            stock.append(stock_trainer("stock", url))
            slots, control = [None] * dist.get_world_size(), Control(url, "stock", refit_pb2.TRAINER, "")
            dist.all_gather_object(slots, stock[0].bind_tensors(state()))
            for number in range(step, STEPS + 1):
                control.create_version(f"v{number}", f"v{number}", sorted(set(slots)))
        stock[0].publish_version(version=WeightVersionRef(f"v{step}"))

    def hook(schedule, step):
        turn = (step - 1) // ROUNDS
        dist.barrier()
        start = time.perf_counter()
        [lambda *_: None, ours, lambda *_: export(), modelexpress][turn](schedule, step)
        end = time.perf_counter()
        times[TITLES[turn]].append((end - start, end - ended[0]))
        ended[0] = end

    Schedule.after_step = hook
    return times


def torchtitan(url):
    from torchtitan.train import main

    from mx_plugins.layout.state_dict import gathered
    from mx_plugins.testing.torchtitan import recipe

    engines, load = [], recipe.RecordingEngine.load_checkpoint
    recipe.RecordingEngine.load_checkpoint = lambda engine: (engines.append(engine), load(engine))[1]

    def state():
        return engines[0].model_parts[0].state_dict()

    def export():
        engines[0].state_dict_adapter.to_hf({key: gathered(value.bfloat16()) for key, value in state().items()})

    times = time_hooks(url, state, export)
    sys.argv[1:] = ["--module", recipe.__name__, "--config", "tiny"]
    main()
    return times


def megatron(url):
    """ModelExpress's Megatron client cannot copy, so its FSDP client is given the parameters."""
    from megatron.bridge.training.train import force_param_sync

    from mx_plugins.testing.megatron import recipe

    contexts, cfg = [], recipe.tiny()
    recipe.Recorder.on_train_start = lambda _, context: contexts.append(context)
    bridge = cfg.mx_resolve()[1]

    def export():
        force_param_sync(contexts[0].model, optimizer=contexts[0].optimizer)
        list(bridge.export_hf_weights(contexts[0].model, show_progress=False))

    times = time_hooks(url, lambda: {name: p.detach() for name, p in contexts[0].model[0].named_parameters()}, export)
    recipe.train(cfg)
    return times


def quietly(engine, folder, url):
    os.chdir(folder)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    torch.set_num_threads(1)
    return engine(url)


def report():
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    print("\n| Engine | Method | In the hook | Whole step |\n|---|---|---|---|")
    for engine in (torchtitan, megatron):
        changes = {"train.global_batch_size": 4} if engine is megatron else {}
        with (
            ControlServer(port=0) as server,
            tempfile.TemporaryDirectory() as folder,
            RankLauncher(f"mx_plugins.testing.{engine.__name__}.recipe") as launcher,
        ):
            TinyJob(pretrained=model, steps=STEPS, changes=changes, mx={"server_url": server.address}).write(
                Path(folder)
            )
            ranks = launcher.run(2, quietly, engine, folder, server.address, timeout=1800)
        for title in TITLES:
            slowest = torch.tensor([rank[title][2:] for rank in ranks]).amax(0)  # Two rounds warm up.
            hook, step = (1e3 * slowest.median(0).values).tolist()
            print(f"| {engine.__name__} | {title} | {hook:.0f} | {step:.0f} |", flush=True)
