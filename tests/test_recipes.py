"""Every recipe builds. The small ones train, and the large ones bind on meta tensors."""

import json
import os
import shutil
import sys
from math import prod
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same, follow_job, follow_until, published_steps

from mx_plugins.testing.tiny import TinyJob, differences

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
@pytest.mark.slow
def test_large_megatron_recipes(megatron, tmp_path, name, model, hf_config, expected):
    (tmp_path / model).mkdir(parents=True)  # A folder of that name stands in for the hub.
    (tmp_path / model / "config.json").write_text(json.dumps(hf_config))
    assert megatron.run(1, bind_megatron, tmp_path, name) == [(model, expected)]


NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 2}
NARROW_QWEN = QWEN | NARROW | {"vocab_size": 151936, "num_experts": 16, "moe_intermediate_size": 8}
FUSIONS = (
    "apply_rope bias_activation bias_dropout cross_entropy_loss gradient_accumulation masked_softmax moe_permute "
    "moe_router"
)
ON_ONE_CPU = f"""model.transformer_impl=local model.persist_layer_norm=false model.seq_length=8 dataset.seq_length=8
    model.context_parallel_size=1 model.expert_model_parallel_size=1 model.moe_grouped_gemm=false
    model.moe_token_dispatcher_type=alltoall model.cuda_graph_impl=none model.cuda_graph_scope=null
    dataset.num_workers=0 dataset.pin_memory=false dataset.persistent_workers=false train.train_iters=1
    train.global_batch_size=1 scheduler.lr_warmup_iters=0 validation.eval_iters=0 checkpoint.save=null
    checkpoint.load=null checkpoint.async_save=false dist.distributed_backend=gloo ddp.average_in_collective=false
    optimizer.use_precision_aware_optimizer=false ddp.grad_reduce_in_fp32=true
    {" ".join(f"model.{name}_fusion=false" for name in FUSIONS.split())}""".split()


def launch_megatron(folder, *arguments):
    from mx_plugins.megatron.launch import get_args, main

    os.chdir(folder)
    main(get_args([*ON_ONE_CPU, *arguments]))


def stand_in_for_hub(folder, model, hf_config):
    """A folder of the model's name, with its config and a tokenizer that has fewer tokens than the model has rows."""
    TinyJob().write(folder)
    shutil.copytree(folder / "assets", folder / model)
    (folder / model / "config.json").write_text(json.dumps(hf_config))


@pytest.mark.parametrize(
    ("recipe", "model", "hf_config"),
    [
        ("recipes.megatron:llama31_8b", "meta-llama/Meta-Llama-3.1-8B", LLAMA | NARROW),
        ("llama31_8b_pretrain_config", "meta-llama/Meta-Llama-3.1-8B", LLAMA | NARROW),
        ("recipes.megatron:qwen3_30b_a3b", "Qwen/Qwen3-30B-A3B", NARROW_QWEN),
    ],
)
def test_narrowed_megatron_recipes_publish_the_whole_model(megatron, url, tmp_path, recipe, model, hf_config):
    from transformers import AutoConfig, AutoModelForCausalLM

    stand_in_for_hub(tmp_path, model, hf_config)
    settings = ("mx.model_name=m", f"mx.server_url={url}", "mx.max_lag_steps=0", "mx.verify=true", "mx.on_error=raise")
    pulled = follow_job(megatron.start(1, launch_megatron, tmp_path, f"--recipe={recipe}", *settings), url)[1].tensors
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / model)).save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    assert {name: each.shape for name, each in pulled.items()} == {name: each.shape for name, each in saved.items()}
    assert len(pulled["lm_head.weight"]) == hf_config["vocab_size"]


@pytest.mark.slow
def test_a_tokenizer_of_the_users_own_keeps_its_vocabulary_and_needs_a_config_to_match(megatron, url, tmp_path):
    stand_in_for_hub(tmp_path, "meta-llama/Meta-Llama-3.1-8B", LLAMA | NARROW)
    stand_in_for_hub(tmp_path, "mine", LLAMA | NARROW | {"vocab_size": 128})
    own = ("tokenizer.tokenizer_type=HuggingFaceTokenizer", "tokenizer.tokenizer_model=assets")
    arguments = ("--recipe=llama31_8b_pretrain_config", *own, "mx.model_name=m", f"mx.server_url={url}")
    with pytest.raises(RuntimeError, match="has 128 rows, but the Hugging Face config has vocab_size=128256"):
        megatron.run(1, launch_megatron, tmp_path, *arguments)
    job = megatron.start(1, launch_megatron, tmp_path, *arguments, "model.hf_model_id=mine", "mx.max_lag_steps=0")
    assert len(follow_job(job, url)[1].tensors["lm_head.weight"]) == 128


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


@pytest.mark.slow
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
