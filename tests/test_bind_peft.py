"""PEFT models, against PEFT's own merge and against what the adapted model computes."""

import copy

import peft
import pytest
import torch
from support import assert_same
from tiny_models import TOKENS, published, saved, tiny
from torch import nn

from mx_plugins import LayoutError
from mx_plugins.layout.box import Box
from mx_plugins.layout.lora import Update, merge_updates


def adapted(model, name="default", **options):
    config = peft.LoraConfig(
        **{"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | options
    )
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
        return model.eval()
    return peft.get_peft_model(model, config).eval()


@torch.no_grad()
def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.05)


def assert_computes_the_same(tensors, model):
    reader = tiny()
    reader.load_state_dict(tensors)
    torch.testing.assert_close(reader(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=1e-4)


EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "rslora and a rank of its own": ("Llama", {}, {"use_rslora": True, "rank_pattern": {"down_proj": 3}}),
    "embedding and head": ("Llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "modules_to_save": ("Llama", {}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "biases": ("Llama", {"attention_bias": True, "mlp_bias": True}, {"lora_bias": True, "bias": "all"}),
    "fan_in_fan_out": ("GPT2", {"tie_word_embeddings": False}, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "fused experts": ("Qwen3Moe", {}, EXPERTS),
    "transposed experts": ("GptOss", {}, EXPERTS),
    "a convolution": ("Llava", {}, {"target_modules": ["patch_embedding", "q_proj"]}),
    "replicated layers": ("Llama", {}, {"layer_replication": [(0, 2), (1, 2)]}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_lora_is_merged_as_peft_merges_it_and_the_model_is_untouched(url, case, dtype):
    family, changes, options = CASES[case]
    model = adapted(tiny(family, **changes).to(dtype), **options)
    before = {}

    def step():
        train(model)
        before.update(copy.deepcopy(model.state_dict()))

    tensors = published(url, model, step, step)
    assert_same(model.state_dict(), before)
    if case == "replicated layers":  # PEFT's merge would add both copies' adapters to the weight that they share.
        model.load_state_dict({name: tensor.clone() for name, tensor in before.items()}, assign=True)
    ulp = torch.finfo(dtype).eps
    torch.testing.assert_close(tensors, saved(model.merge_and_unload()), rtol=ulp, atol=1e-7)


@pytest.mark.parametrize("box", [Box((5, 100), (1, 200)), Box((298, 0), (2, 300)), Box((0, 7), (300, 1))])
def test_a_thin_shard_is_merged_within_one_unit_of_the_whole(box):
    torch.manual_seed(0)
    base, b, a = torch.randn(300, 300), torch.randn(300, 16), torch.randn(16, 300)
    index = box.within(Box.whole(base.shape))
    expected = (base + b @ a * 0.5)[index]
    assert torch.equal(torch.nextafter(merge_updates(base[index], box, [Update(b, a, 0.5)]), expected), expected)


def test_what_is_published_follows_the_adapters_state(url):
    model = adapted(adapted(tiny(), modules_to_save=["lm_head"]), "other", target_modules=["q_proj", "v_proj"], r=3)
    train(model)
    tuner = model.base_model
    query = tuner.model.model.layers[0].self_attn.q_proj
    for change in (
        lambda: model.set_adapter("other"),
        lambda: tuner.set_adapter(["default", "other"]),
        lambda: query.scale_layer(0.5),
        tuner.merge_adapter,
        tuner.disable_adapter_layers,
        tuner.enable_adapter_layers,
    ):
        assert_computes_the_same(published(url, model, change), model)


def test_an_adapter_that_transformers_added_in_place_is_merged(url):
    model = tiny()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    with torch.autocast("cpu", torch.bfloat16):
        tensors = published(url, model)
    assert_computes_the_same(tensors, model)


@pytest.mark.parametrize("options", [{"target_modules": ["embed_tokens"]}, {"modules_to_save": ["embed_tokens"]}])
def test_a_head_that_peft_keeps_tied_stays_an_alias(url, options):
    model = adapted(tiny(tie_word_embeddings=True), ensure_weight_tying=True, **options)
    tensors = published(url, model, lambda: train(model))
    assert tensors["lm_head.weight"] is tensors["model.embed_tokens.weight"]
    assert_computes_the_same(tensors, model)


@pytest.mark.parametrize(
    "options", [{"target_modules": ["lm_head"]}, {"target_modules": ["embed_tokens"]}, {"modules_to_save": ["lm_head"]}]
)
def test_a_head_that_is_trained_apart_from_its_tied_embedding_needs_an_untied_config(url, options):
    model = adapted(tiny(tie_word_embeddings=True), **options)
    train(model)
    with pytest.raises(LayoutError, match=r"would ignore lm_head\.weight"):
        published(url, model)
    model.config.tie_word_embeddings = False
    assert_computes_the_same(published(url, model), model)


QUERY = {"target_modules": ["q_proj"]}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.LoraConfig(use_dora=True, **QUERY), "DoRA"),
        (peft.LoraConfig(alora_invocation_tokens=[1], task_type="CAUSAL_LM", **QUERY), "ALora"),
        (peft.LoraConfig(trainable_token_indices=[1], **QUERY), "TRAINABLE_TOKENS"),
        (peft.IA3Config(feedforward_modules=[], **QUERY), "IA3"),
        (peft.AdaLoraConfig(total_step=1, **QUERY), "ADALORA"),
        (peft.LoHaConfig(**QUERY), "LOHA"),
        (peft.LNTuningConfig(target_modules=["norm"]), "LN_TUNING"),
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PROMPT_TUNING"),
    ],
)
def test_other_adapters_are_refused_by_name(url, config, name):
    model = peft.get_peft_model(tiny(), config)
    with pytest.raises(LayoutError, match=name):
        published(url, model)
    if not config.is_prompt_learning:
        with pytest.raises(LayoutError, match=name):
            published(url, model.get_base_model())


def test_lora_on_quantised_or_grouped_weights_is_refused(url):
    model = adapted(tiny())
    layer = model.base_model.model.model.layers[0].self_attn.q_proj.base_layer
    layer.weight = nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
    with pytest.raises(LayoutError, match=r"quantised weight model\.layers\.0\.self_attn\.q_proj\.weight"):
        published(url, model)
    with pytest.raises(LayoutError, match="grouped convolution"):
        published(url, adapted(nn.Sequential(nn.Conv2d(4, 4, 3, groups=2)), target_modules=["0"]))


def test_adapters_that_come_or_go_after_bind_are_refused(url):
    bare = tiny()
    with pytest.raises(LayoutError, match="adapters were added to the model or unloaded after bind"):
        published(url, bare, lambda: adapted(bare))
    model = adapted(tiny())
    with pytest.raises(LayoutError, match=r"added or removed after bind: .*lora_A\.other"):
        published(url, model, lambda: adapted(model, "other"))
    with pytest.raises(LayoutError, match="unloaded after bind"):
        published(url, model, model.merge_and_unload)


def test_a_peft_models_state_dict_is_refused(url):
    with pytest.raises(LayoutError, match="from a PEFT model"):
        published(url, adapted(tiny()).state_dict())
