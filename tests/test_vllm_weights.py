"""What the plugin leaves in a worker, against vLLM's own load of the same checkpoint. Run it with scripts/test-vllm."""

import json
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from support import publisher
from vllm_models import MODELS, checkpoint, weights_of, without_weights

from mx_plugins import ConfigError, LayoutError
from mx_plugins.serving.fp8 import quantise
from mx_plugins.serving.model import BlockFormat
from mx_plugins.testing.launch import RankLauncher

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not find_spec("vllm"), reason="runs in vLLM's environment")]

WITH_EXPERTS = [kind for kind, changes in MODELS.items() if "num_experts_per_tok" in changes]
LAYOUTS = {
    "tp1": (1, {}),
    "tp2": (2, {"tensor_parallel_size": 2}),
    "ep2": (2, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    "pp2": (2, {"pipeline_parallel_size": 2}),
    "tp4": (4, {"tensor_parallel_size": 4}),
}
FP8 = {"quantization": "fp8_per_block", "moe_backend": "triton"}


@pytest.fixture(scope="module")
def ranks():
    with RankLauncher("vllm_ranks") as launcher:
        yield launcher


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gives three checkpoints of one architecture."""
    root = tmp_path_factory.mktemp("models")

    def models(kind, **changes):
        folders = [checkpoint(root, kind, seed, **changes) for seed in range(3)]
        without_weights(folders[0])
        return folders

    return models


def from_trainer(url, folder, options, **settings):
    import vllm_ranks

    settings = {"model_name": "m", "server_url": url} | settings
    options = options | {"load_format": "mx_plugins", "model_loader_extra_config": settings}
    return vllm_ranks.load(without_weights(folder), **options)


def follow_checkpoints(url, folders, options, settings):
    """The ranks are the trainer too. Returns the share of the version that this one reads."""
    import vllm_ranks as vllm

    vllm.join(folders[0], **options)
    state = weights_of(folders[0])
    with publisher(url) as trainer:
        trainer.bind(state)
        trainer.publish(0).wait()
        model = from_trainer(url, folders[0], options, **settings)
        addresses = {name: each.data_ptr() for name, each in vllm.tensors_of(model).items()}
        for step, folder in enumerate(folders):
            expected = vllm.bits_of(vllm.load(folder, **options))
            if step:
                assert vllm.differing(vllm.bits_of(model), expected)
                for name, tensor in weights_of(folder).items():
                    state[name].copy_(tensor)
                publication = trainer.publish(step)
                publication.wait()
                answer = vllm.swap(model, publication)
            wrong = vllm.differing(vllm.bits_of(model), expected)
            assert not wrong, wrong
            dist.barrier()
    # CUDA graphs hold these addresses. Only the CPU's kernels pack convolutions into new memory.
    moved = [name for name, each in vllm.tensors_of(model).items() if each.data_ptr() != addresses[name]]
    assert [name for name in moved if not name.endswith("_cpu") and "conv" not in name] == []
    return answer.traffic.bytes_read / sum(each.nbytes for each in state.values())


CASES = [
    *((kind, layout) for layout in ("tp1", "tp2") for kind in MODELS),
    *((kind, "pp2") for kind in MODELS if kind != "mamba2"),  # vLLM has no pipeline for it.
    *((kind, "ep2") for kind in WITH_EXPERTS),
    ("llama", "tp4"),
]


@pytest.mark.parametrize(("kind", "layout"), CASES)
def test_weights_equal_a_cold_load_over_two_updates(ranks, models, url, kind, layout):
    size, options = LAYOUTS[layout]
    shares = ranks.run(size, follow_checkpoints, url, models(kind), options, {})
    assert max(shares) <= (1 if size == 1 else 0.75)


@pytest.mark.parametrize("prefetch", ["device", "off"])
@pytest.mark.parametrize(("kind", "layout"), [("qwen3_next", "tp2"), ("gpt_oss", "ep2"), ("qwen2", "tp1")])
def test_each_place_for_the_prefetch_is_as_exact(ranks, models, url, kind, layout, prefetch):
    size, options = LAYOUTS[layout]
    ranks.run(size, follow_checkpoints, url, models(kind), options, {"prefetch": prefetch})


@pytest.mark.parametrize(
    ("kind", "layout", "prefetch"),
    [
        ("qwen3", "tp1", "host"),
        ("qwen3", "tp2", "off"),
        ("qwen3_moe", "tp1", "off"),
        ("qwen3_moe", "tp2", "host"),
        ("qwen3_moe", "ep2", "host"),
        ("deepseek_v3", "ep2", "host"),
    ],
)
def test_fp8_from_a_bf16_trainer_equals_what_vllm_quantises_itself(ranks, models, url, kind, layout, prefetch):
    size, options = LAYOUTS[layout]
    ranks.run(size, follow_checkpoints, url, models(kind), options | FP8, {"prefetch": prefetch})


def compare_quantisers():
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    torch.manual_seed(0)
    weights = (torch.randn(576, 300) * torch.logspace(-8, 3, 576)[:, None]).bfloat16()
    for power_of_two in (False, True):
        ours = quantise(weights, BlockFormat(128, 128, torch.bfloat16, power_of_two))
        theirs = per_block_cast_to_fp8(weights, [128, 128], use_ue8m0=power_of_two)
        assert torch.equal(ours[0].view(torch.uint8), theirs[0].view(torch.uint8)) and torch.equal(ours[1], theirs[1])


def test_the_quantiser_equals_vllms_at_the_edges_and_with_scales_for_deepgemm(ranks):
    ranks.run(1, compare_quantisers)


def load_stored_fp8(url, folders, tmp_path):
    import vllm_ranks as vllm
    from safetensors.torch import save_file
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    weights = weights_of(folders[0])
    for name in [name for name in weights if "_proj" in name]:
        weights[name], weights[f"{name}_scale_inv"] = per_block_cast_to_fp8(weights[name])
    stored = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json.loads((folders[0] / "config.json").read_text()) | {"quantization_config": stored}
    (folder := tmp_path / "fp8").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    vllm.join(folder)
    with publisher(url) as trainer:
        trainer.bind(weights_of(folders[0]))
        trainer.publish(0).wait()
        assert vllm.differing(vllm.bits_of(from_trainer(url, folder, {})), vllm.bits_of(vllm.load(folder))) == []


def test_the_config_of_an_fp8_checkpoint_is_served_from_a_bf16_trainer(ranks, models, url, tmp_path):
    ranks.run(1, load_stored_fp8, url, models("qwen3"), tmp_path)


def load_with_a_draft(url, folders):
    import vllm_ranks as vllm

    vllm.join(folders[0])
    drafting = {"method": "draft_model", "model": str(folders[1]), "num_speculative_tokens": 2}
    config = vllm.configure(without_weights(folders[0]), load_format="mx_plugins", speculative_config=drafting)
    with vllm.set_current_vllm_config(config):
        draft = vllm.get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
    assert vllm.differing(vllm.bits_of(draft), vllm.bits_of(vllm.load(folders[1]))) == []


def test_a_draft_model_comes_from_its_own_files(ranks, models, url):
    ranks.run(1, load_with_a_draft, url, models("llama"))


def without(part):
    return lambda weights: {name: each for name, each in weights.items() if part not in name}


def resized(part, rows):
    return lambda weights: (
        weights | {name: each.new_ones(rows, *each.shape[1:]) for name, each in weights.items() if part in name}
    )


def added(name, *shape):
    return lambda weights: weights | {name: torch.ones(shape, dtype=torch.bfloat16)}


BAD_VERSIONS = {
    "no k_proj": ("llama", without("1.self_attn.k_proj"), "k_proj"),
    "no norm": ("llama", without("model.norm"), "model.norm.weight"),
    "one expert short": ("qwen3_moe", without("experts.3."), "experts"),
    "half an expert short": ("qwen3_moe", without("1.mlp.experts.0.up_proj"), "layers.1.mlp.experts"),
    "a short expert": ("qwen3_moe", resized("0.mlp.experts.1.up_proj", 128), "layers.0.mlp.experts"),
    "no tensor that takes more than a copy": ("mamba2", without("1.mixer.A_log"), "layers.1.mixer.A"),
    "a larger vocabulary": ("llama", resized("embed_tokens", 304), "embed_tokens"),
    "a smaller vocabulary": ("llama", resized("lm_head", 290), "lm_head"),
    "a wider layer": ("llama", resized("0.mlp.up_proj", 384), "up_proj"),
    "one more layer": ("llama", added("model.layers.2.input_layernorm.weight", 256), "layers.2"),
    "a bias": ("llama", added("model.layers.0.self_attn.o_proj.bias", 256), "o_proj.bias"),
    "a trained head on a tied model": ("qwen2", added("lm_head.weight", 300, 256), "lm_head.weight"),
}


def refuse_bad_version(url, folders, case, options):
    import vllm_ranks as vllm

    _, spoil, cause = BAD_VERSIONS[case]
    vllm.join(folders[0], **options)
    with publisher(url) as trainer:
        trainer.bind(weights_of(folders[0]))
        trainer.publish(0).wait()
        model = from_trainer(url, folders[0], options)
    before = vllm.bits_of(model)
    with publisher(url) as trainer:
        trainer.bind(spoil(weights_of(folders[1])))
        publication = trainer.publish(1)
        publication.wait()
        with pytest.raises(LayoutError, match=cause):
            vllm.swap(model, publication)
        assert vllm.differing(vllm.bits_of(model), before) == []
        with pytest.raises(LayoutError, match=cause):
            from_trainer(url, folders[0], options)
        dist.barrier()


@pytest.mark.parametrize(("case", "layout"), [*((case, "tp1") for case in BAD_VERSIONS), ("a wider layer", "tp2")])
def test_a_version_that_does_not_fit_is_refused_later_and_at_start(ranks, models, url, case, layout):
    size, options = LAYOUTS[layout]
    ranks.run(size, refuse_bad_version, url, models(BAD_VERSIONS[case][0]), case, options)


def take_harmless_differences(url, folders):
    import vllm_ranks as vllm

    vllm.join(folders[0])
    head = {"v_head.summary.weight": torch.ones(1, 256), "v_head.summary.bias": torch.ones(1)}
    with publisher(url) as trainer:
        trainer.bind(weights_of(folders[0]) | head)
        trainer.publish(0).wait()
        model = from_trainer(url, folders[0], {})
    assert vllm.differing(vllm.bits_of(model), vllm.bits_of(vllm.load(folders[0]))) == []
    weights = weights_of(folders[1])
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    with publisher(url, dtype="float32") as trainer:
        trainer.bind({name: each.float() for name, each in weights.items()} | {"score.weight": torch.ones(1, 256)})
        publication = trainer.publish(1)
        publication.wait()
        assert vllm.swap(model, publication).skipped == ["score.weight"]
    assert vllm.differing(vllm.bits_of(model), vllm.bits_of(vllm.load(folders[1]))) == []


def test_value_heads_are_skipped_and_an_equal_head_or_fp32_is_taken(ranks, models, url):
    ranks.run(1, take_harmless_differences, url, models("qwen2"))


def load_beside_files_with_a_head(url, folders, tmp_path):
    import vllm_ranks as vllm
    from safetensors.torch import save_file

    weights = weights_of(folders[0])
    (tmp_path / "config.json").write_text((folders[0] / "config.json").read_text())
    save_file({"lm_head.weight": weights["model.embed_tokens.weight"]}, tmp_path / "model.safetensors")
    vllm.join(folders[0])
    with publisher(url) as trainer:
        trainer.bind(weights)
        trainer.publish(0).wait()
        settings = {"model_name": "m", "server_url": url}
        model = vllm.load(tmp_path, load_format="mx_plugins", model_loader_extra_config=settings)
    assert vllm.differing(vllm.bits_of(model), vllm.bits_of(vllm.load(folders[0]))) == []


def test_a_tied_model_stays_tied_though_its_files_hold_a_head(ranks, models, url, tmp_path):
    ranks.run(1, load_beside_files_with_a_head, url, models("qwen2"), tmp_path)


UNSUPPORTED = {
    "enable-lora": {"enable_lora": True},
    "offloading": {"cpu_offload_gb": 1},
    "fp8_per_tensor": {"quantization": "fp8_per_tensor"},
    "use --quantization fp8_per_block": {"quantization": "fp8"},
    "did you mean 'prefetch'": {"model_loader_extra_config": {"prefech": "off"}},
    "only block-wise FP8": {
        "hf_overrides": {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    },
}


def refuse_set_up(url, folders, cause):
    import vllm_ranks as vllm

    vllm.join(folders[0])
    options = {"load_format": "mx_plugins", "model_loader_extra_config": {"model_name": "m", "server_url": url}}
    with publisher(url) as trainer:
        trainer.bind(weights_of(folders[0]))
        trainer.publish(0).wait()
        with pytest.raises((ConfigError, LayoutError), match=cause):
            vllm.load(without_weights(folders[0]), **options | UNSUPPORTED[cause])


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_what_cannot_be_updated_exactly_is_refused_by_name(ranks, models, url, cause):
    ranks.run(1, refuse_set_up, url, models("llama"), cause)
