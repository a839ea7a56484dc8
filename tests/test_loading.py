"""`into=` a transformers model, from each layout that `from_pretrained` takes. That call is the oracle."""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import assert_same, publisher
from transformers import conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter
from transformers.quantizers import AutoHfQuantizer

from mx_plugins import LayoutError, Subscriber
from mx_plugins.checkpoint.loading import Loaded, loaded_shapes, unfilled
from mx_plugins.layout.box import Box
from mx_plugins.layout.scatter import scatter, within
from mx_plugins.layout.trace import Traced

SMALL = {"hidden_size": 32, "intermediate_size": 48, "moe_intermediate_size": 24, "vocab_size": 100, "head_dim": 8}
SMALL |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads"], 4)
SMALL |= dict.fromkeys(["num_hidden_layers", "depth", "encoder_layers", "decoder_layers", "num_layers"], 2)
SMALL |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 12)  # "10" sorts before "2".
SMALL |= dict.fromkeys(["d_model", "out_hidden_size", "q_lora_rank", "kv_lora_rank", "d_ff"], 32)
SMALL |= {"pad_token_id": 0, "first_k_dense_replace": 1, "decoder_vocab_size": 100}


def shrink(config):
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PretrainedConfig):
            shrink(value)
        elif key in SMALL and type(value) is int:
            setattr(config, key, min(value, SMALL[key]))
        elif key.endswith("layer_types") and value:
            setattr(config, key, value[:2])
    return config


def new_model(name, **settings):
    kind = getattr(transformers, name)
    model = kind(shrink(kind.config_class(**settings)))
    for parameter in model.parameters():
        parameter.data.uniform_()
    return model


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def described(checkpoint):
    return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in checkpoint.items()}


def pull(url, checkpoint, target):
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        trainer.bind(checkpoint)
        trainer.publish(1)
        reader.pull(into=target)


def assert_filled_as_by_from_pretrained(url, folder, checkpoint, target, **options):
    target.config.save_pretrained(folder)
    save_file({name: tensor.contiguous().clone() for name, tensor in checkpoint.items()}, folder / "model.safetensors")
    expected, report = type(target).from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"] - set(target._keys_to_ignore_on_save or ())
    pull(url, checkpoint, target)
    assert_same(target.state_dict(), expected.state_dict())


def assert_refused(url, checkpoint, target, message):
    before = {name: tensor.clone() for name, tensor in target.state_dict().items()}
    with pytest.raises(LayoutError, match=message):
        pull(url, checkpoint, target)
    assert_same(target.state_dict(), before)


ARCHITECTURES = {
    "MixtralForCausalLM": "renamed and split experts",
    "DeepseekV3ForCausalLM": "split experts and a buffer",
    "LlavaForConditionalGeneration": "renamed sub-models",
    "NomicBertModel": "a fused qkv",
    "Kimi_K25ForConditionalGeneration": "rows permuted for RoPE",
    "Inkling2ForCausalLM": "interleaved experts",
    "T5ForConditionalGeneration": "four tied names",
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_either_layout_fills_a_model_that_was_loaded_from_the_other(url, tmp_path, name):
    for original in (True, False):
        new_model(name).save_pretrained(tmp_path / f"start{original}", save_original_format=not original)
        target = getattr(transformers, name).from_pretrained(tmp_path / f"start{original}")
        source = new_model(name)
        checkpoint = saved(source, tmp_path / "source", save_original_format=original)
        assert_filled_as_by_from_pretrained(url, tmp_path / f"version{original}", checkpoint, target)
        assert_same(dict(target.named_parameters()), dict(source.named_parameters()))


def transposed_experts(checkpoint):
    return {name: tensor.transpose(1, 2) if ".experts." in name else tensor for name, tensor in checkpoint.items()}


def renamed(old, new):
    return lambda checkpoint: {name.replace(old, new): tensor for name, tensor in checkpoint.items()}


@pytest.mark.parametrize(
    ("source", "change", "target", "settings"),
    [
        ("Qwen3VLMoeForConditionalGeneration", transposed_experts, None, {}),
        ("BertForMaskedLM", renamed("LayerNorm.weight", "LayerNorm.gamma"), None, {}),
        ("Qwen3MoeForCausalLM", dict, "Qwen3MoeModel", {}),
        ("Qwen3MoeModel", dict, "Qwen3MoeForCausalLM", {"tie_word_embeddings": True}),
        ("LlamaForCausalLM", renamed("model.embed_tokens", "lm_head"), None, {"tie_word_embeddings": True}),
        ("MarianMTModel", lambda state: {k: v for k, v in state.items() if k != "final_logits_bias"}, None, {}),
    ],
    ids=["transposed", "legacy", "prefix dropped", "prefix added", "the other tied name", "optional tensors"],
)
def test_layouts_that_only_other_programs_write(url, tmp_path, source, change, target, settings):
    checkpoint = change(saved(new_model(source, **settings), tmp_path / "source"))
    kind = getattr(transformers, target or source)
    assert_filled_as_by_from_pretrained(
        url, tmp_path / "version", checkpoint, kind(shrink(kind.config_class(**settings)))
    )


def test_a_model_loaded_with_a_key_mapping_takes_those_names(url, tmp_path):
    options = {"key_mapping": {"blocks": "layers"}}
    checkpoint = renamed("layers", "blocks")(saved(new_model("MixtralForCausalLM"), tmp_path / "start"))
    save_file(checkpoint, tmp_path / "start/model.safetensors")
    target = transformers.MixtralForCausalLM.from_pretrained(tmp_path / "start", **options)
    checkpoint = {name: tensor + 1 for name, tensor in checkpoint.items()}
    assert_filled_as_by_from_pretrained(url, tmp_path / "version", checkpoint, target, **options)


def test_weights_that_the_config_ties_are_both_filled_after_they_came_apart(url, tmp_path):
    checkpoint = saved(new_model("LlamaForCausalLM", tie_word_embeddings=True), tmp_path / "source")
    target = new_model("LlamaForCausalLM", tie_word_embeddings=True)
    target.lm_head.weight = torch.nn.Parameter(torch.zeros_like(target.lm_head.weight))
    assert_filled_as_by_from_pretrained(url, tmp_path / "version", checkpoint, target)


def test_tied_weights_that_are_stored_apart_must_be_equal(url, tmp_path):
    checkpoint = saved(new_model("LlamaForCausalLM", tie_word_embeddings=True), tmp_path / "source")
    checkpoint["lm_head.weight"] = checkpoint["model.embed_tokens.weight"].clone()
    target = new_model("LlamaForCausalLM", tie_word_embeddings=True)
    assert_filled_as_by_from_pretrained(url, tmp_path / "version", checkpoint, target)
    checkpoint = {name: tensor + 1 for name, tensor in checkpoint.items()}
    checkpoint["lm_head.weight"][-1, -1] += 1
    assert_refused(url, checkpoint, target, "are tied here, but differ in the version")


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("lm_head", "no tensor lm_head.weight$"),
        (
            "1.mlp.experts.11.",
            r"no tensor model.layers.1.mlp.experts.11.gate_proj.weight, .*nor can it fill .*down_proj",
        ),
        (
            "1.mlp.experts.5.up",
            "no tensor model.layers.1.mlp.experts.5.up_proj.weight, which is part of .*gate_up_proj",
        ),
    ],
)
def test_a_version_that_lacks_a_weight_is_refused(url, tmp_path, dropped, message):
    checkpoint = saved(new_model("Qwen3MoeForCausalLM"), tmp_path)
    checkpoint = {name: tensor for name, tensor in checkpoint.items() if dropped not in name}
    assert_refused(url, checkpoint, new_model("Qwen3MoeForCausalLM"), message)


def test_an_optional_buffer_is_not_left_with_values_from_elsewhere(url, tmp_path):
    checkpoint, target = saved(new_model("MarianMTModel"), tmp_path), new_model("MarianMTModel")
    del checkpoint["final_logits_bias"]
    target.final_logits_bias += 1
    assert_refused(url, checkpoint, target, "no tensor final_logits_bias, and it is not zero here")


def test_a_quantised_model_is_refused(url, tmp_path):
    checkpoint, target = saved(new_model("LlamaForCausalLM"), tmp_path), new_model("LlamaForCausalLM")
    target.hf_quantizer = AutoHfQuantizer.from_config(transformers.FineGrainedFP8Config(weight_block_size=(8, 8)))
    target.hf_quantizer.preprocess_model(target)
    target.to_empty(device="cpu")
    with pytest.raises(LayoutError, match=r"the target is quantised, .*no tensor .*q_proj\.weight_scale_inv"):
        pull(url, checkpoint, target)


def test_a_conversion_that_computes_is_refused(url, tmp_path, monkeypatch):
    class Negate(Transpose):
        def convert(self, *args, **options):
            return {name: -tensor for name, tensor in super().convert(*args, **options).items()}

    checkpoint, target = saved(new_model("LlamaForCausalLM"), tmp_path), new_model("LlamaForCausalLM")
    converter = WeightConverter("o_proj.weight", "o_proj.weight", [Negate()])
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "llama", [converter])
    assert_refused(url, checkpoint, target, r"transformers computes \S+o_proj.weight from \S+ with neg")


def test_a_model_on_the_meta_device_says_what_a_checkpoint_would_leave_unfilled(tmp_path):
    source = new_model("MixtralForCausalLM", tie_word_embeddings=True)
    whole = described(saved(source, tmp_path))
    with torch.device("meta"):
        model = type(source)(source.config)
    assert unfilled(model, whole) == {}
    embedding = "model.embed_tokens.weight"
    changed = whole | {embedding: ((107, 32), torch.float32)}
    del changed["model.norm.weight"]
    assert unfilled(model, changed) == {
        embedding: f"{embedding} has the shape (107, 32) in the version but (100, 32) here",
        "model.norm.weight": "the version has no tensor model.norm.weight",
    }
    assert loaded_shapes(model, changed)["model.layers.0.mlp.experts.gate_up_proj"] == (8, 96, 32)


def random_shape(rng, numel):
    shape = []
    for _ in range(rng.randint(0, 2)):
        shape.append(rng.choice([size for size in range(1, numel + 1) if numel % size == 0]))
        numel //= shape[-1]
    return [*shape, numel]


def rearrange(seed, tensor):
    rng = random.Random(seed)
    for _ in range(rng.randint(1, 4)):
        tensor = tensor.reshape(random_shape(rng, tensor.numel()))
        tensor = tensor.permute(rng.sample(range(tensor.ndim), tensor.ndim))
        change = rng.randrange(5)
        if change == 0:
            tensor = tensor[rng.randrange(len(tensor)) :: rng.randint(1, 2)]
        elif change == 1:
            tensor = torch.cat([tensor, tensor[:1]])
        elif change == 2:
            tensor = tensor.expand(2, *tensor.shape)
    return tensor


def test_scattering_the_traced_pieces_equals_running_the_conversion():
    for seed in range(400):
        rng = random.Random(-seed)
        source = torch.arange(1.0, 73.0).reshape(random_shape(rng, 72))
        shape = tuple(source.shape)
        traced = rearrange(seed, Traced.input("x", shape, source.dtype, Loaded.unchanged("x", shape).origin.pieces))
        offset = tuple(rng.choice([0, rng.randrange(size)]) for size in traced.shape)
        box = Box(offset, tuple(size - start for start, size in zip(offset, traced.shape, strict=True)))
        view = torch.empty_permuted((2, *box.shape), rng.sample(range(traced.ndim + 1), traced.ndim + 1)).zero_()[1]
        for piece in within(traced.origin.pieces, box):
            for start, part in scatter(piece, shape, view):
                part += source[Box(start, tuple(part.shape)).within(Box.whole(shape))]  # Adding shows one done twice.
        assert torch.equal(view, rearrange(seed, source)[box.within(Box.whole(traced.shape))]), seed
