"""Every recipe builds. The small ones train, and the large ones bind on meta tensors."""

import json
import os
import sys
from math import prod
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same, follow_until, published_steps

from mx_plugins.testing.tiny import differences

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}
QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "dtype": "bfloat16",
}
# The tensor and parameter counts of the checkpoints on the hub.
LLAMA_SIZE, QWEN_SIZE = (291, 8_030_261_248), (18_867, 30_532_122_624)


def size(binding):
    assert not binding.collectives
    assert {source.dtype for source in binding.layout.sources} == {torch.bfloat16}
    assert sum(source.box.numel for source in binding.layout.sources) == sum(map(prod, binding.layout.shapes.values()))
    return len(binding.layout.shapes), sum(map(prod, binding.layout.shapes.values()))


def bind_titan(name):
    from mx_plugins.torchtitan.model import bind_model, with_defaults
    from recipes import torchtitan

    config = getattr(torchtitan, name)()
    with torch.device("meta"):
        model = config.model.build()
    adapter = model.state_dict_adapter_cls(config.model, None)
    return size(bind_model([model], adapter, with_defaults(config.mx, config.hf_assets_path)))


@pytest.mark.parametrize(("name", "expected"), [("llama3_8b", LLAMA_SIZE), ("qwen3_30b_a3b", QWEN_SIZE)])
def test_large_torchtitan_recipes(titan_launchers, name, expected):
    assert titan_launchers("0.4.0").run(1, bind_titan, name) == [expected]


def bind_megatron(folder, name):
    from mx_plugins.megatron.model import bind_model
    from mx_plugins.testing.megatron.built import build_config
    from recipes import megatron

    os.chdir(folder)
    cfg = getattr(megatron, name)()
    settings, bridge = cfg.mx_resolve()
    one_rank = {f"{kind}_parallel_size": 1 for kind in ("tensor_model", "pipeline_model", "expert_model", "context")}
    plain = {
        "sequence_parallel": False,
        "virtual_pipeline_model_parallel_size": None,
        "moe_token_dispatcher_type": "alltoall",
    }
    chunks = build_config(bridge, cfg.model, meta=True, **one_rank, **plain)
    return settings.model_name, size(bind_model(bridge, chunks, None, settings, lambda: False))


@pytest.mark.parametrize(
    ("name", "model", "hf_config", "expected"),
    [
        ("llama31_8b", "meta-llama/Meta-Llama-3.1-8B", LLAMA, LLAMA_SIZE),
        ("qwen3_30b_a3b", "Qwen/Qwen3-30B-A3B", QWEN, QWEN_SIZE),
    ],
)
def test_large_megatron_recipes(megatron, tmp_path, name, model, hf_config, expected):
    (tmp_path / model).mkdir(parents=True)  # A folder of that name stands in for the hub.
    (tmp_path / model / "config.json").write_text(json.dumps(hf_config))
    assert megatron.run(1, bind_megatron, tmp_path, name) == [(model, expected)]


def smollm2_in_titan(folder, url):
    from torchtitan.train import main

    from recipes import torchtitan

    os.chdir(folder)
    config = torchtitan.smollm2_135m()
    config.training.steps, torchtitan.one_step = 1, lambda: config
    settings = json.dumps({"server_url": url, "max_lag_steps": 0})
    sys.argv[1:] = [
        "--module=recipes.torchtitan",
        "--config=one_step",
        f"--override=mx_plugins.torchtitan.publish={settings}",
    ]
    main()


def smollm2_in_megatron(folder, url):
    from mx_plugins.megatron.launch import get_args, main

    os.chdir(folder)
    changes = [f"mx.server_url={url}", "mx.max_lag_steps=0", "train.train_iters=1", "train.global_batch_size=4"]
    main(get_args(["--recipe=recipes.megatron:smollm2_135m", *changes]))


def test_smollm2_in_both_engines_starts_bit_equal_to_its_file_and_to_each_other(
    titan_launchers, megatron, url, tmp_path, smollm2
):
    expected, first = load_file(Path(smollm2, "model.safetensors")), []
    for launcher, train in ((titan_launchers("0.4.0"), smollm2_in_titan), (megatron, smollm2_in_megatron)):
        job = launcher.start(2, train, tmp_path, url)
        versions = follow_until(job.done, url, SMOLLM2)
        job.result()
        assert published_steps(url, SMOLLM2) == [0, 1]
        assert differences(versions[0].tensors, expected) == [] != differences(versions[1].tensors, expected)
        assert versions[0].bytes_read == sum(tensor.nbytes for tensor in expected.values())
        first.append(versions[0].tensors)
    assert_same(*first)
