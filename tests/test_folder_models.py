"""A pulled folder's names and config, with `save_pretrained` and `from_pretrained` as the judges."""

import json
import sys

import pytest
import torch
import transformers
from folders import files_in, step_of, stored, texts, write
from safetensors.torch import load_file
from support import assert_same, cli, publisher

from mx_plugins import ConfigError
from mx_plugins.checkpoint import folder_assets

BODY = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
DECODER = BODY | {"num_key_value_heads": 2, "head_dim": 8}
SEQ2SEQ = {"d_model": 16, "vocab_size": 50, "pad_token_id": 1, "bos_token_id": 1, "eos_token_id": 2} | {
    f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 112}
MODELS = {
    "LlamaForCausalLM": DECODER | {"tie_word_embeddings": True},
    "GPT2LMHeadModel": BODY,
    "GPTNeoXForCausalLM": BODY | {"tie_word_embeddings": True},
    "BertForMaskedLM": BODY,
    "RobertaForMaskedLM": BODY,
    "T5ForConditionalGeneration": {"d_model": 16, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 50},
    "BartForConditionalGeneration": SEQ2SEQ,
    "WhisperForConditionalGeneration": SEQ2SEQ,
    "MixtralForCausalLM": DECODER | {"num_local_experts": 3},
    "Gemma3ForConditionalGeneration": {"text_config": DECODER, "vision_config": VISION, "mm_tokens_per_image": 4},
}


def new(name="LlamaForCausalLM", **changes):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS.get(name, DECODER) | changes))


def version(model):
    """The names that a trainer publishes: a checkpoint's, and the tied ones."""
    return transformers.core_model_loading.revert_weight_conversion(model, model.state_dict())


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


def assert_loads_as(folder, model):
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded.state_dict(), model.state_dict())
    return loaded


@pytest.fixture
def out(tmp_path):
    return tmp_path / "m"


@pytest.fixture
def assets(tmp_path):
    return tmp_path / "assets"


@pytest.fixture(params=["known", "unknown type", "no transformers"])
def knowledge(request, monkeypatch):
    """Prepares assets, and this process, so that the config's model can or cannot be built."""

    def prepare(assets):
        if request.param == "unknown type":
            files_in(assets, {"custom.py": "raise SystemExit('remote code ran')"})
            edit_config(assets, model_type="custom", auto_map={"AutoConfig": "custom.C", "AutoModel": "custom.M"})
        if request.param == "no transformers":
            monkeypatch.setitem(sys.modules, "transformers", None)

    return prepare


@pytest.mark.parametrize("name", MODELS)
def test_the_names_are_those_of_save_pretrained_with_assets_or_without(tmp_path, out, assets, name):
    model = new(name)
    expected = saved(model, assets)
    write(tmp_path / "bare", version(model))
    assert_same(stored(tmp_path / "bare"), expected)
    write(out, version(model), assets=assets)
    assert_same(stored(out), expected)
    assert config_of(out) == config_of(assets)

    model.resize_token_embeddings(64, mean_resizing=False)
    write(out, version(model.bfloat16()), assets=assets)
    assert_same(stored(out), saved(model, tmp_path / "resized"))
    assert config_of(out).get("text_config", config_of(out))["vocab_size"] == 64
    assert_loads_as(out, type(model).from_pretrained(tmp_path / "resized"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "openai/whisper-tiny"])
def test_a_published_checkpoint_keeps_its_names(url, out, name):
    from huggingface_hub import hf_hub_download

    config = transformers.AutoConfig.from_pretrained(name)
    model = getattr(transformers, config.architectures[0]).from_pretrained(name)
    with publisher(url) as trainer:
        trainer.bind(model)
        trainer.publish(0)
        cli("pull", "m", out, "--assets", name, url=url)
    published = load_file(hf_hub_download(name, "model.safetensors"))
    assert_same(stored(out), {key: tensor for key, tensor in published.items() if key in model.state_dict()})


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "BertForMaskedLM"])
def test_ties_and_odd_tensors_reach_the_folder_from_a_trainer(url, out, assets, name):
    model = new(name)
    model.register_buffer("ids", torch.arange(3))
    model.register_buffer("mask", torch.tensor([True, False]))
    model.register_buffer("empty", torch.ones(0, 4))
    with publisher(url) as trainer:
        trainer.bind(model)
        trainer.publish(0)
        cli("pull", "m", out, url=url)
    assert_same(stored(out), saved(model, assets))


def test_odd_tensors_and_unusual_ties_keep_every_name(out, assets):
    shared = torch.ones(3)
    state = {"a": shared, "b": shared, "ids": torch.arange(3), "mask": torch.ones(2).bool()}
    state |= {"empty": torch.ones(0, 4), "also empty": torch.ones(0, 4).long()}
    files_in(assets, {"config.json": '{"quantization_config": {}}'})
    for file_bytes in (0, 1 << 20):
        write(out, state, assets=assets, file_bytes=file_bytes)
        assert_same(stored(out), state)
    assert config_of(out) == {}
    write(out, {"w.weight": torch.ones(2).to(torch.float8_e4m3fn)}, assets=assets)
    assert config_of(out) == {"quantization_config": {}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, r"has no tensor model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"no place for model\.layers\.1\."),
        ({"intermediate_size": 16}, r"mlp\.gate_proj\.weight has the shape \(24, 16\)"),
        ({"hidden_size": "16"}, "hidden_size is '16', which is not an integer"),
        ({"attention_bias": True}, r"has no tensor .*q_proj\.bias"),
        ({"architectures": ["LlamaForSequenceClassification"]}, r"has no tensor score\.weight"),
        ({"architectures": None, "num_hidden_layers": 3}, r"has no tensor layers\.2\."),
        ({"vocab_size": 100, "eos_token_id": [2, 99]}, "eos_token_id is 99, but the weights have only 50 of their 100"),
    ],
)
def test_weights_that_do_not_fit_the_assets_change_nothing(out, assets, changes, message):
    model = new()
    model.save_pretrained(assets)
    write(out, version(model), 1, assets)
    before = texts(out)
    edit_config(assets, **changes)
    with pytest.raises(ConfigError, match=f"another model's: .*{message}"):
        write(out, version(model), 2, assets)
    assert step_of(out) == 1 and texts(out) == before


def test_a_missing_expert_is_refused_and_an_extra_head_is_not(out, assets):
    model = new("MixtralForCausalLM")
    state = saved(model, assets) | {"v_head.summary.weight": torch.ones(1, 16)}
    write(out, state, assets=assets)
    assert_same(stored(out), state)
    del state["model.layers.1.block_sparse_moe.experts.2.w2.weight"]
    with pytest.raises(ConfigError, match=r"experts\.2\.w2"):
        write(out, state, assets=assets)


def test_the_config_follows_the_weights_whether_or_not_its_model_can_be_built(out, assets, knowledge):
    new().save_pretrained(assets)
    model = new(tie_word_embeddings=False, vocab_size=60).half()
    state = version(model)
    knowledge(assets)
    write(out, state, assets=assets)
    assert config_of(out) == config_of(assets) | {"vocab_size": 60, "dtype": "float16", "tie_word_embeddings": False}
    assert_same(stored(out), state)
    edit_config(assets, num_hidden_layers=3)
    with pytest.raises(ConfigError, match=r"no (layer |tensor model\.layers\.)2"):
        write(out, state, assets=assets)


def test_untying_never_changes_what_a_model_computes(out, assets):
    model = new("T5ForConditionalGeneration").eval()
    model.save_pretrained(assets)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(50, 16))
    write(out, version(model), assets=assets)
    inputs = {"input_ids": torch.tensor([[3, 4]]), "decoder_input_ids": torch.tensor([[0, 5]])}
    assert torch.equal(assert_loads_as(out, model)(**inputs).logits, model(**inputs).logits)


def test_code_that_a_config_names_is_neither_fetched_nor_run(out, assets):
    model = new()
    model.save_pretrained(assets)
    files_in(assets, {"custom.py": "raise SystemExit('remote code ran')"})
    auto_map = {"AutoConfig": "custom.C", "AutoModel": "custom.M"}
    edit_config(assets, auto_map=auto_map, attn_implementation="no/such-kernel", attention_bias=True)
    with pytest.raises(ConfigError, match=r"q_proj\.bias"):
        write(out, version(model), assets=assets)


def test_without_assets_the_folder_keeps_its_own_for_as_long_as_they_fit(out, assets):
    model = new()
    model.save_pretrained(assets)
    write(out, version(model), assets=assets)
    model.resize_token_embeddings(64, mean_resizing=False)
    write(out, version(model))
    assert_loads_as(out, model)
    files_in(out, {"notes": "mine"})
    write(out, version(new("BertForMaskedLM")))
    assert texts(out) == {"notes": "mine"}


@pytest.mark.parametrize("again", [True, False])
def test_a_config_that_the_user_edited_is_kept_and_must_fit(out, assets, again):
    model = new()
    model.save_pretrained(assets)
    write(out, version(model), 1, assets)
    edit_config(out, max_position_embeddings=9, tie_word_embeddings=False)
    edited = texts(out)
    write(out, version(model), 2, assets if again else None)
    assert texts(out) == edited and assert_loads_as(out, model).config.max_position_embeddings == 9
    model.resize_token_embeddings(64, mean_resizing=False)
    with pytest.raises(ConfigError, match=r"your own .*config\.json does not fit .* another vocab_size"):
        write(out, version(model), 3, assets if again else None)
    assert step_of(out) == 2 and texts(out) == edited


def test_the_check_is_made_once_and_unchanged_assets_are_not_written_again(out, assets, monkeypatch):
    model = new()
    expected = saved(model, assets)
    write(out, version(model), 1, assets)
    before = {name: (out / name).stat().st_mtime_ns for name in texts(out)}
    monkeypatch.delattr(folder_assets, "fit")
    write(out, version(model), 2, assets)
    assert {name: (out / name).stat().st_mtime_ns for name in texts(out)} == before
    assert_same(stored(out), expected)
