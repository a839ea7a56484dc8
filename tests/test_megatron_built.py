"""`mx_plugins.megatron.bind` on models that a CPU can build but not train, against `export_hf_weights`."""

import tracemalloc

import psutil
import pytest
import torch
import torch.distributed as dist
from support import publisher

from mx_plugins import LayoutError, PublishConfig, Subscriber
from mx_plugins.testing.tiny import LLAMA, differences

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS = {
    "Llama": {},
    "Qwen3Moe": EXPERTS | {"num_experts": 4, "head_dim": 16},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "DeepseekV3": EXPERTS
    | {
        "num_key_value_heads": 8,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
        "num_nextn_predict_layers": 0,
    },
}
TP2, EP2 = {"tensor_model_parallel_size": 2}, {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1}


def built(name, hf_config=None, **options):
    import transformers
    from megatron.bridge import AutoBridge

    from mx_plugins.testing.megatron.built import build

    fields = {key: value for key, value in LLAMA.items() if key != "model_type"} | MODELS[name] | (hf_config or {})
    config = getattr(transformers, f"{name}Config")(**fields | {"architectures": [f"{name}ForCausalLM"]})
    bridge = AutoBridge.from_hf_config(config)
    return bridge, build(bridge, **options)


def pull_and_export(url, bridge, chunks, change=lambda: None):
    import mx_plugins.megatron

    with publisher(url, verify=True) as trainer, Subscriber("m", url) as reader:
        mx_plugins.megatron.bind(trainer, bridge, chunks)
        change()
        trainer.publish(1)
        pulled = reader.pull().tensors
        dist.barrier()
    export = dict(bridge.export_hf_weights(chunks, show_progress=False))
    assert differences(pulled, export) == []
    assert {name: tensor.dtype for name, tensor in export.items()} == {name: pulled[name].dtype for name in export}
    return pulled


def exact(url, name, options):
    bridge, chunks = built(name, **options)
    pull_and_export(url, bridge, chunks)
    return [name for name, _ in chunks[0].named_parameters()]


@pytest.mark.parametrize(
    ("name", "options", "sign"),
    [
        ("Llama", {"context_parallel_size": 2}, "linear_qkv.weight"),
        ("Llama", TP2, "linear_qkv.layer_norm_weight"),
        ("Qwen3Moe", TP2 | EP2 | {"moe_grouped_gemm": False}, "local_experts.1.linear_fc1.weight"),
        ("Qwen3Moe", TP2 | EP2, "experts.linear_fc1.weight1"),
        ("Qwen3Moe", TP2 | {"expert_tensor_parallel_size": 2}, "experts.linear_fc2.weight3"),
        ("GptOss", TP2 | EP2, "experts.linear_fc2.bias1"),
        ("DeepseekV3", TP2 | EP2, "linear_kv_up_proj.layer_norm_weight"),
    ],
)
def test_built_models_are_exact(megatron, url, name, options, sign):
    assert any(parameter.endswith(sign) for parameter in megatron.run(2, exact, url, name, options)[0])


def router_bias(url):
    bridge, chunks = built("DeepseekV3", **EP2)
    (router,) = [module for module in chunks[0].modules() if getattr(module, "expert_bias", None) is not None]
    router.expert_bias = router.expert_bias.float()

    def replace_it():
        router.expert_bias = 7 + torch.arange(4, device=router.expert_bias.device) / 1000

    return pull_and_export(url, bridge, chunks, replace_it)["model.layers.1.mlp.gate.e_score_correction_bias"].tolist()


def test_an_fp32_router_bias_arrives_unrounded_even_if_replaced(megatron, url):
    assert megatron.run(2, router_bias, url)[0] == (7 + torch.arange(4) / 1000).tolist()


class Quantised(torch.Tensor):
    """Like Transformer Engine's: it claims the model's dtype, but its values come only from `dequantize`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def dequantize(self, dtype):
        return (self.codes.float() * 0.25).to(dtype)


def quantised(url, known):
    from megatron.bridge.models.conversion import param_mapping
    from megatron.core import fp8_utils

    bridge, chunks = built("Llama", **TP2)
    for module in (param_mapping, fp8_utils) if known else ():
        module.HAVE_TE_FP8_TENSOR_CLASS, module.FP8_TENSOR_CLASS = True, Quantised
    for name, module in chunks[0].named_modules():
        if name.endswith(("linear_qkv", "linear_fc1", "linear_proj")):
            weight = torch.Tensor._make_subclass(Quantised, torch.full_like(module.weight, torch.nan))
            vars(weight).update(
                vars(module.weight), codes=(module.weight.detach() * 64).to(torch.float8_e4m3fn), _is_param=True
            )
            module.weight = weight
    if known:
        return pull_and_export(url, bridge, chunks)["model.layers.0.self_attn.q_proj.weight"].any().item()
    with pytest.raises(LayoutError, match=r"layers\.0\.\S+weight is a Quantised"):
        pull_and_export(url, bridge, chunks)


def test_fp8_parameters_are_dequantised_and_unknown_tensor_types_refused(megatron, url):
    assert megatron.run(2, quantised, url, True) == [True, True]
    megatron.run(2, quantised, url, False)


def other_adapters(url):
    from megatron.bridge.peft.canonical_lora import CanonicalLoRA

    bridge, chunks = built("Llama")
    with pytest.raises(LayoutError, match=r"linear_\S+ has a ModuleDict adapter; only plain LoRA"):
        pull_and_export(url, bridge, CanonicalLoRA(dim=4)(chunks, training=True))


def test_adapters_that_cannot_be_merged_are_refused_by_name(megatron, url):
    megatron.run(1, other_adapters, url)


def bind_memory():
    from mx_plugins.megatron.model import bind_model

    bridge, chunks = built("Llama", **TP2)
    peaks = []
    for words in (1 << 10, 1 << 10, 1 << 28):
        bridge.hf_pretrained.vocab_size = 2 * words
        for module in (chunks[0].module.embedding.word_embeddings, chunks[0].module.output_layer):
            module.weight = torch.nn.Parameter(torch.empty(words, 128, dtype=torch.bfloat16, device="meta"))
        before = psutil.Process().memory_info().rss
        tracemalloc.start()
        layout = bind_model(bridge, chunks, None, PublishConfig(), lambda: False).layout
        peaks.append(tracemalloc.get_traced_memory()[1] + psutil.Process().memory_info().rss - before)
        tracemalloc.stop()
    return layout.shapes["lm_head.weight"], peaks[2] - peaks[1]


def test_binding_a_128_gib_tensor_takes_no_more_memory_than_a_small_one(megatron):
    for shape, growth in megatron.run(2, bind_memory):
        assert shape == (1 << 29, 128) and growth < 4 << 20


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"),
    [("Llama", {}), ("Qwen3Moe", {"moe_grouped_gemm": True}), ("Llama", {"fp8": "hybrid", "fp8_param": True})],
)
def test_real_transformer_engine_models_are_exact(megatron, url, name, options):
    pytest.importorskip("transformer_engine")
    assert any("layer_norm_weight" in parameter for parameter in megatron.run(1, exact, url, name, options)[0])


def partly_gathered(url):
    from megatron.bridge.models.llama.llama_bridge import LlamaBridge

    from mx_plugins.megatron.model import bind_model

    def modify(_, task, tensors, __):
        if task.global_param_name != "decoder.layers.1.self_attention.linear_proj.weight":
            return tensors
        return {name: tensor.cumsum(1) for name, tensor in tensors.items()} | {"table": torch.arange(4).bfloat16()}

    LlamaBridge.maybe_modify_converted_hf_weight = modify
    bridge, chunks = built("Llama", pipeline_model_parallel_size=2, **TP2)
    pull_and_export(url, bridge, chunks)
    return bind_model(bridge, chunks, None, PublishConfig(), bool).collectives


def test_what_cannot_be_traced_goes_through_bridges_export_on_its_own_stage(megatron, url):
    named = ("gathering model.layers.1.self_attn.o_proj.weight, table",)
    assert megatron.run(4, partly_gathered, url) == [(), (), named, named]
