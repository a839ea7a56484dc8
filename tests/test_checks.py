"""The replica audit, `verify`, the bind summary and the metrics."""

import logging
import os

import pytest
import torch
import torch.distributed as dist
from support import assert_same, follow_job, on_policy, publisher, train_megatron, train_titan
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mx_plugins import MismatchError, PullError, Subscriber
from mx_plugins.layout.state_dict import bind_state_dict
from mx_plugins.testing.tiny import TinyJob, differences


def logged(action):
    """Our log messages during a job, and the mismatch that stopped it."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(f"{record.levelname} {record.getMessage()}")
    logging.getLogger("mx_plugins").addHandler(handler)
    logging.getLogger("mx_plugins").setLevel(logging.INFO)
    try:
        action()
    except MismatchError as error:
        messages.append(f"STOPPED {error}")
    return "\n".join(messages)


@torch.no_grad()
def plant(parameters, stage):
    """Ranks are numbered with TP fastest, then DP, then PP."""
    rank, found = dist.get_rank(), lambda *words: next(p for name, p in parameters if any(w in name for w in words))
    if stage == "start":
        found("linear_fc2").copy_(torch.linspace(0, 1, 128))
        found("layernorm").add_(rank % 2)
    elif rank == 6:
        found("linear_proj")[0, 0] += 1


def megatron_with_faults(folder, faulty):
    from mx_plugins.megatron import PublishCallback

    def before(event, stage):
        real = getattr(PublishCallback, event)
        setattr(
            PublishCallback,
            event,
            lambda self, context: (plant(list(context.model[0].named_parameters()), stage), real(self, context)),
        )

    if faulty:
        before("on_train_start", "start")
        before("on_train_step_end", "step")
    return logged(lambda: train_megatron(folder))


EIGHT = {"model.tensor_model_parallel_size": 2, "model.pipeline_model_parallel_size": 2}


@pytest.mark.slow
def test_a_healthy_job_on_eight_ranks_is_silent_but_for_its_summary(megatron, url, tmp_path):
    changes = EIGHT | {"logger.tensorboard_dir": "tb", "logger.tensorboard_log_interval": 1}
    TinyJob(changes=changes, mx=on_policy(url, verify=True)).write(tmp_path)
    job = megatron.start(8, megatron_with_faults, tmp_path, False)
    follow_job(job, url)
    first, *others = job.result()
    assert others == [""] * 7
    summary, verified = first.split("\nINFO ")
    for words in ("INFO Publishing 'm': 21 tensors, 689.4 kB", "slots", "up to 2 x", "NIXL with UCX on lo", url):
        assert words in summary
    assert verified == "verify: every published tensor equals the engine's own export"
    assert_metrics(tmp_path / "tb")


def test_each_planted_fault_is_caught_on_eight_ranks(megatron, url, tmp_path):
    TinyJob(changes=EIGHT | {"ddp.overlap_param_gather": False}, mx={"server_url": url}).write(tmp_path)
    outputs = megatron.run(8, megatron_with_faults, tmp_path, True)
    culprit = "decoder.layers.1.self_attention.linear_proj.weight (ranks 4, 6)"
    stop = f"STOPPED data-parallel replicas hold different bytes: {culprit}"
    assert all(stop in output for output in outputs)
    warnings = [line for line in outputs[0].splitlines() if line.startswith("WARNING")]
    assert (
        "replicated across tensor-parallel ranks" in warnings[0]
        and "input_layernorm.weight (ranks 0, 1)" in warnings[0]
    )
    assert "share a seed: decoder.layers.0.mlp.linear_fc2.weight on rank 0 and" in warnings[1]


def titan_with_a_fault(folder):
    from mx_plugins.testing.torchtitan.recipe import RecordingEngine

    def diverge(engine):
        if engine.num_completed_steps and os.environ["RANK"] == "1":
            engine.model_parts[0].norm.weight.detach().to_local().add_(1)

    RecordingEngine._export = diverge
    return logged(lambda: train_titan(folder))


@pytest.mark.slow
def test_torchtitan_replicas_are_audited_too(titan_launchers, url, tmp_path):
    degrees = {"parallelism.data_parallel_replicate_degree": 2, "parallelism.tensor_parallel_degree": 2}
    TinyJob(changes=degrees, mx={"server_url": url}).write(tmp_path)
    output = titan_launchers("0.4.0").run(4, titan_with_a_fault, tmp_path)[0]
    assert "tensor-parallel ranks" not in output
    assert "STOPPED data-parallel replicas hold different bytes: norm.weight (ranks 1, 3)" in output


def assert_metrics(folder):
    (file,) = folder.rglob("events.*")
    events = EventAccumulator(str(file)).Reload()
    last = {tag: events.Scalars(tag)[-1] for tag in events.Tags()["scalars"] if tag.startswith("mx/")}
    names = ("version", "skips", "failures", "bytes", "blocked_seconds", "changed_share", "bytes_saved")
    assert last.keys() == {f"mx/{name}" for name in names}
    assert (last["mx/version"].step, last["mx/version"].value, last["mx/failures"].value) == (2, 3, 0)
    assert last["mx/bytes"].value > 0 < last["mx/blocked_seconds"].value


def titan_with_tensorboard(folder):
    from torchtitan.observability import metrics

    from mx_plugins.testing.torchtitan import recipe

    os.chdir(folder)
    config = recipe.tiny()
    if hasattr(config.metrics, "loggers"):
        config.metrics.loggers = [metrics.TensorBoardLogger.Config()]
    else:
        config.metrics.enable_tensorboard = True
    recipe.tiny = lambda: config
    train_titan(folder)


@pytest.mark.slow
def test_metrics_reach_torchtitans_loggers(titan, url, tmp_path):
    TinyJob(mx=on_policy(url)).write(tmp_path)
    follow_job(titan.start(1, titan_with_tensorboard, tmp_path), url)
    assert_metrics(tmp_path / "outputs")


def plain_tensors_that_differ(url, audit):
    dist.init_process_group("gloo")

    def publish():
        with publisher(url, audit=audit) as trainer:
            trainer.bind({"same": torch.ones(3), "w": torch.full((3,), float(dist.get_rank()))})
            trainer.publish(1).wait()

    return logged(publish)


def test_plain_tensors_of_one_name_must_be_replicas(launcher, url):
    assert all(
        "different bytes: w (ranks 0, 1)" in output for output in launcher.run(2, plain_tensors_that_differ, url, True)
    )
    assert "STOPPED" not in "".join(launcher.run(2, plain_tensors_that_differ, url, False))


def test_verify_names_what_differs_and_that_version_is_never_served(url):
    def export(state):
        """Its result depends on something that tracing cannot see."""
        return {
            name: tensor.t() if name == "sly" and type(tensor) is torch.Tensor else tensor
            for name, tensor in state.items()
        }

    state = {"fine": torch.randn(3, 3), "sly": torch.randn(3, 3)}
    with publisher(url, verify=True) as trainer, Subscriber("m", url) as reader:
        trainer.attach(lambda: bind_state_dict("test", lambda: state, None, (), export))
        with pytest.raises(MismatchError, match=r"differ from the engine's own export: sly$"):
            trainer.publish(1)
        with pytest.raises((PullError, TimeoutError)):
            reader.pull(timeout=0.3)


MISLEADING = {
    "are not published: unseen": lambda state: state | {"unseen": state["a"]},
    "are not published: b": dict,
    "are not in the engine's own export: b": lambda state: {key: state[key] for key in state if key != "b"},
    "are not in the engine's own export: twin": lambda state: {key: state[key] for key in state if key != "twin"},
    "that they differ from in the engine's own export: twin": lambda state: (
        state | ({"twin": state["twin"] + 1} if "twin" in state else {})
    ),
    r"wrong dtype: b \(torch.float32, exported as torch.float64\)": lambda state: {
        key: tensor.double() if key == "b" else tensor for key, tensor in state.items()
    },
}


@pytest.mark.parametrize("message", MISLEADING)
def test_verify_notices_a_missing_extra_or_wrongly_tied_name_and_a_wrong_dtype(url, message):
    def export(state):
        if all(type(tensor) is torch.Tensor for tensor in state.values()):
            return MISLEADING[message](state) if "a" in state or "unseen" not in message else state
        return {key: tensor for key, tensor in state.items() if key != "b" or message != "are not published: b"}

    state = dict.fromkeys(["a", "twin"], torch.randn(3)) | {"b": torch.randn(3), "count": torch.tensor(1)}
    with publisher(url, verify=True) as trainer:
        trainer.attach(lambda: bind_state_dict("test", lambda: state, None, (), export))
        with pytest.raises(MismatchError, match=f"^verify: [^;]*{message}$"):
            trainer.publish(1)


def test_the_tests_own_comparison_notices_them_too():
    embedding, other = "model.embed_tokens.weight", "model.norm.weight"
    export = {embedding: torch.randn(2, 2).bfloat16(), other: torch.ones(2, 2), "empty": torch.ones(0, 2)}
    tied = export | {"lm_head.weight": export[embedding]}
    assert differences(tied, export) == []
    assert differences(export, tied) == ["lm_head.weight"]
    assert differences(tied | {"more": export[other]}, export) == ["more"]
    for head in (export[other], export[embedding].clone()):
        assert differences(tied | {"lm_head.weight": head}, export) == ["lm_head.weight"]
    for name in (other, "empty"):
        assert differences(tied | {name: export[name].bfloat16()}, export) == [name]


def tables_that_differ(url):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    state = {"mask": torch.eye(3, dtype=torch.bool), "waves": torch.ones(2, 2, dtype=torch.complex128)}
    state |= {"empty": torch.ones(0), "table": torch.eye(3, dtype=torch.int16) * (1 + rank)}

    def publish():
        with publisher(url) as trainer:
            trainer.bind(state)
            trainer.publish(1).wait()

    return logged(publish)


def test_the_audit_compares_tensors_of_every_dtype(launcher, url):
    output = launcher.run(2, tables_that_differ, url)[0]
    assert "STOPPED data-parallel replicas hold different bytes: table (ranks 0, 1)." in output


def untraceable(url):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    def export(state):
        gathered.append(sorted(name for name, tensor in state.items() if type(tensor) is torch.Tensor))
        return {name: tensor.cumsum(0) if name == "odd" else tensor for name, tensor in state.items()}

    dist.init_process_group("gloo")
    mesh, whole, gathered = init_device_mesh("cpu", (2,)), {"odd": torch.arange(6.0), "plain": torch.arange(4.0)}, []
    state = {name: distribute_tensor(tensor, mesh, [Shard(0)]) for name, tensor in whole.items()}

    def publish():
        with publisher(url) as trainer, Subscriber("m", url) as reader:
            trainer.attach(lambda: bind_state_dict("test", lambda: state, None, (), export))
            trainer.publish(1)
            assert_same(reader.pull().tensors, whole | {"odd": whole["odd"].cumsum(0)})
            dist.barrier()

    return logged(publish), gathered


def test_an_untraceable_tensor_is_gathered_alone_and_named(launcher, url):
    output, gathered = launcher.run(2, untraceable, url)[0]
    assert "each publish communicates for: gathering odd" in output
    assert gathered == [[], ["odd"]]
