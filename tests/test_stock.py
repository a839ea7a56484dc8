"""ModelExpress 0.7.0's own reader and trainer, against ours."""

import os
import uuid
from contextlib import closing

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from modelexpress.refit.reshard.verify import tensor_digest
from support import assert_same, control, manifests, on_policy, publisher, train_megatron, train_titan

from benchmarks import rollout_tp
from mx_plugins import ConfigError, Subscriber
from mx_plugins.layout.box import Box
from mx_plugins.protocol.digest import content_digest
from mx_plugins.protocol.timing import Deadline
from mx_plugins.subscribe.run_client import RunClient
from mx_plugins.subscribe.worker import Job
from mx_plugins.testing.tiny import LLAMA, TinyJob, load_export


def read_with_stock_clients(url, name, steps, digests):
    """Seven stock readers: one of TP1, two of TP2 and four of TP4."""
    from mx_plugins.testing.modelexpress import StockReader

    os.environ["MX_RESHARD_PUBLISH_DIGEST"] = str(int(digests))
    readers, results = [], {}
    with Subscriber(name, url) as subscriber, control(url, name) as client:
        watcher = RunClient(client, following=True)
        for step in range(steps + 1):
            offer = watcher.next(Job(bool), Deadline(120), min_step=step, newer=False, hold=60)
            if not readers:
                whole = subscriber.pull().tensors
                readers = [
                    StockReader(
                        name,
                        url,
                        {
                            key: (rollout_tp.rank_box(key, tensor.shape, rank, tp), tensor.dtype)
                            for key, tensor in whole.items()
                        },
                    )
                    for tp in (1, 2, 4)
                    for rank in range(tp)
                ]
            for reader in readers:
                reader.pull(offer.version_id)
            results[step] = [
                {key: (reader.model.boxes[key][0], tensor.clone()) for key, tensor in reader.tensors.items()}
                for reader in readers
            ]
            watcher.installed(offer)
        watcher.stop_following()
    return results, [reader.model.captures for reader in readers]


def with_digests(train, folder, digests):
    os.environ["MX_RESHARD_PUBLISH_DIGEST"] = str(int(digests))
    train(folder)


@pytest.mark.parametrize("digests", [False, True])
@pytest.mark.parametrize("engine", ["torchtitan", "megatron"])
@pytest.mark.slow
def test_the_stock_reader_pulls_ten_versions_through_the_real_server_with_one_plan(
    request, stock, real_url, tmp_path, engine, digests
):
    name = uuid.uuid4().hex
    if engine == "torchtitan":
        launcher, train = request.getfixturevalue("titan_launchers")("0.4.0"), train_titan
    else:
        launcher, train = request.getfixturevalue("megatron"), train_megatron
    settings = on_policy(real_url, model_name=name, rollout_tp=1 if digests else 2)
    hf_config = {"tie_word_embeddings": True, "num_key_value_heads": 4}
    TinyJob(steps=9, hf_config=hf_config, mx=settings, export_steps=list(range(10))).write(tmp_path)
    job = launcher.start(2, with_digests, train, tmp_path, digests)
    ((results, plans),) = stock.run(1, read_with_stock_clients, real_url, name, 9, digests)
    job.result()
    assert plans == [1] * 7 and len(results) == 10
    for step, readers in results.items():
        export = load_export(tmp_path, step)
        export["lm_head.weight"] = export["model.embed_tokens.weight"]
        for slices in readers:
            expected = {
                key: export[key][box.within(Box.whole(export[key].shape))].bfloat16()
                for key, (box, _) in slices.items()
            }
            assert_same({key: tensor for key, (_, tensor) in slices.items()}, expected)
            assert slices.keys() == export.keys()


@given(st.integers(0, 20_000), st.integers(0, 3))
def test_our_digest_is_the_stock_one(size, start):
    data = torch.randint(256, (start + size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))[start:]
    assert content_digest(data) == tensor_digest(data)


def stock_trainer_to_our_reader(url):
    import modelexpress_rl as mx
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    from mx_plugins.testing.modelexpress import stock_trainer

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    mesh, whole = init_device_mesh("cpu", (2,)), {"a": torch.randn(10, 6).bfloat16(), "b": torch.randn(8).bfloat16()}
    slots = [None] * 2
    with (
        closing(stock_trainer("stock", url)) as trainer,
        control(url, "stock") as client,
        Subscriber("stock", url) as reader,
    ):
        dist.all_gather_object(
            slots, trainer.bind_tensors({k: distribute_tensor(v, mesh, [Shard(0)]) for k, v in whole.items()})
        )
        client.create_version("by-name", "key", slots)
        trainer.publish_version(version=mx.WeightVersionRef("by-name"))
        weights = reader.pull(version_id="by-name", timeout=30)
        assert_same(weights.tensors, whole)
        dist.barrier()
    return weights.step, weights.run_id


def test_our_subscriber_pulls_from_the_stock_trainer(stock, url):
    assert stock.run(2, stock_trainer_to_our_reader, url) == [(None, None)] * 2


@pytest.mark.parametrize("engine", ["torchtitan", "megatron"])
def test_tiles_keep_the_stock_plan_for_llama_70b_tight(request, stock, engine):
    """Two of its eighty layers; the benchmark plans them all."""
    launcher = (
        request.getfixturevalue("megatron")
        if engine == "megatron"
        else request.getfixturevalue("titan_launchers")("0.4.0")
    )
    tiled, plain = (stock.run(1, rollout_tp.plan, rollout_tp.slots(launcher, engine, 2, tiles))[0] for tiles in (8, 1))
    assert tiled.read <= 1.05 * tiled.needed and tiled.buffers == 0 and 40 * tiled.descriptors < 50_000
    assert plain.read > 1.05 * plain.needed or 40 * plain.descriptors > 50_000


def test_a_transformers_model_names_its_own_row_parallel_weights(url):
    from transformers import AutoModelForCausalLM, LlamaConfig

    model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA))
    with publisher(url, rollout_tp=4) as trainer, Subscriber("m", url) as reader:
        trainer.bind(model)
        trainer.publish(1)
        weights = reader.pull()
        assert_same(weights.tensors, model.state_dict())
        tiled = {
            each["name"].split(".")[-2]: len(each["shards"])
            for each in manifests(url, weights.version_id)[0]["tensors"]
        }
        assert {name: count for name, count in tiled.items() if count > 1} == {"o_proj": 4, "down_proj": 4}
    with pytest.raises(ConfigError, match="pass row_parallel="):
        publisher(url, rollout_tp=4).bind(model.state_dict())
    with pytest.raises(ConfigError, match="rollout_tp=3 does not divide the 128 input columns of model"):
        publisher(url, rollout_tp=3).bind(model.state_dict(), row_parallel=["*.o_proj.weight"])
