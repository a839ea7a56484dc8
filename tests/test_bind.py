"""`bind` in one process, against what `save_pretrained` writes."""

import copy
import gc

import pytest
import torch
import transformers
from support import assert_same, manifests, publisher
from tiny_models import SMALL, published, saved, scrambled, tiny, without_aliases
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mx_plugins import LayoutError, PublishConfig
from mx_plugins.checkpoint.binding import bind_plain


def shift(model):
    return lambda: [parameter.data.add_(1) for parameter in model.parameters()]


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe", "Mixtral", "GptOss", "GPTNeoX", "Llava", "DeepseekV4"])
def test_a_transformers_model_is_published_as_it_is_saved(url, family):
    model = tiny(family)
    assert_same(published(url, model, shift(model), shift(model)), saved(model))


def test_a_model_is_published_in_the_format_that_it_was_loaded_from(url, tmp_path):
    tiny("Mixtral").save_pretrained(tmp_path, save_original_format=False)
    model = type(tiny("Mixtral")).from_pretrained(tmp_path)
    assert_same(published(url, model), saved(model))


@pytest.mark.parametrize(("family", "head"), [("Llama", "lm_head.weight"), ("Llava", "language_model.lm_head.weight")])
def test_the_tied_name_that_is_not_saved_is_an_alias(url, family, head):
    model = tiny(family, tie_word_embeddings=True)
    tensors = published(url, model)
    expected = saved(model)
    assert tensors.keys() - expected.keys() == {head}
    assert_same(without_aliases(tensors, expected), expected)
    assert list(bind_plain(model, PublishConfig(), (), ()).layout.aliases) == [head]


def test_wrappers_at_any_depth_change_nothing(url):
    model = tiny("Llava")
    expected = saved(model)
    layers = model.model.language_model.layers
    layers[0] = torch.compile(checkpoint_wrapper(layers[0]))
    model.model.vision_tower = torch.compile(model.model.vision_tower)
    assert_same(published(url, torch.compile(nn.DataParallel(model))), expected)


def test_a_dict_keeps_its_own_names_but_not_its_wrappers(url):
    model = tiny("Mixtral")
    assert_same(published(url, torch.compile(nn.DataParallel(model)).state_dict()), model.state_dict())


def test_a_module_that_holds_a_model_is_published_as_its_state_dict(url, caplog):
    critic = nn.ModuleDict({"body": tiny("Glm4Moe"), "value": nn.Linear(16, 1)})
    tensors = published(url, critic, dtype="bfloat16")
    bias = "body.model.layers.1.mlp.gate.e_score_correction_bias"
    state = critic.state_dict()
    assert_same(tensors, {name: tensor if name == bias else tensor.bfloat16() for name, tensor in state.items()})
    assert "bind its 'body'" in caplog.text


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("Glm4Moe", "bfloat16"), ("DeepseekV4", "bfloat16"), ("GptOss", "float16"), ("OlmoHybrid", "bfloat16")],
)
def test_dtype_spares_what_from_pretrained_keeps_in_fp32(url, tmp_path, family, dtype):
    model = tiny(family, tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    expected = saved(type(model).from_pretrained(tmp_path, dtype=getattr(torch, dtype)))
    assert {torch.float32, getattr(torch, dtype)} <= {tensor.dtype for tensor in expected.values()}
    random_state = torch.get_rng_state()
    assert_same(published(url, model, dtype=dtype), expected)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("arguments", [(), ("more",)])
def test_a_subclass_keeps_its_own_or_its_bases_fp32_tensors(url, arguments):
    base = tiny("OlmoHybrid", tie_word_embeddings=False)

    class Critic(type(base)):
        def __init__(self, config, *given):
            super().__init__(config)
            assert given == arguments
            self.scale = nn.Parameter(torch.ones(1, dtype=torch.float32))

    tensors = published(url, scrambled(Critic(base.config, *arguments)), dtype="bfloat16")
    kept = {name.rpartition(".")[2] for name, tensor in tensors.items() if tensor.dtype == torch.float32}
    assert "A_log" in kept and ("scale" in kept) == (not arguments)


def test_experts_that_can_only_be_converted_together_pass_verify(url):
    text = SMALL | {"moe_num_experts": 2, "moe_k": 1, "moe_intermediate_size": [8, 4], "hidden_size": 32}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
    config = transformers.Ernie4_5_VLMoeConfig(text_config=text, vision_config=vision, tie_word_embeddings=False)
    model = scrambled(transformers.Ernie4_5_VLMoeForConditionalGeneration(config))
    expected = saved(model)
    assert_same(without_aliases(published(url, model), expected), expected)


@pytest.mark.parametrize("pattern", ["*.mlp.gate.weight", "*.block_sparse_moe.gate.weight", "module.*.mlp.gate.weight"])
def test_keep_fp32_takes_the_names_of_the_wrapper_the_model_or_the_checkpoint(url, pattern):
    tensors = published(url, nn.DataParallel(tiny("Mixtral")), dtype="bfloat16", options={"keep_fp32": [pattern]})
    kept = {name for name, tensor in tensors.items() if tensor.dtype == torch.float32}
    assert kept == {f"model.layers.{layer}.block_sparse_moe.gate.weight" for layer in (0, 1)}


def test_rollout_tp_tiles_each_experts_down_projection(url):
    with publisher(url, rollout_tp=2) as trainer:
        trainer.bind(torch.compile(tiny("Qwen3Moe", tie_word_embeddings=True)))
        publication = trainer.publish(0)
        publication.wait()
        (manifest,) = manifests(url, publication.version_id)
    tiled = {tensor["name"].split(".")[-2] for tensor in manifest["tensors"] if len(tensor["shards"]) == 2}
    assert tiled == {"o_proj", "down_proj"}


@pytest.mark.parametrize("staging", ["device", "in_place"])
def test_integer_and_boolean_tensors_are_published_as_they_are(url, staging):
    model = nn.BatchNorm1d(3)
    model.register_buffer("table", torch.tensor([[2**62 + 1, -1], [0, 7]]).t())
    model.register_buffer("mask", torch.tensor([True, False, True]))
    model.register_buffer("bytes", torch.arange(5, dtype=torch.uint8))
    tensors = published(url, model, lambda: model(torch.randn(4, 3)), dtype="float16", staging=staging)
    assert_same(tensors, copy.deepcopy(model).half().state_dict())


def test_what_has_no_elements_by_design_is_not_taken_for_emptied(url):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 0))
    model.marker = nn.Parameter(torch.empty(0))
    model.register_buffer("weight_cache", torch.empty(0, dtype=torch.int32))
    expected = copy.deepcopy(model).bfloat16().state_dict()
    for bound in (model, model.state_dict()):
        assert_same(published(url, bound, dtype="bfloat16"), expected)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.mlp.experts.down_proj"])
def test_a_parameter_that_was_emptied_before_bind_is_refused(url, name, as_dict):
    model = tiny("Mixtral")
    model.get_parameter(name).data = torch.empty(0)
    with pytest.raises(LayoutError, match=f"have been emptied.*: {name};"):
        published(url, model.state_dict() if as_dict else model)


def test_a_head_that_the_config_ties_but_the_model_does_not_is_refused(url):
    model = tiny(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight + 1)
    with pytest.raises(LayoutError, match=r"config ties lm_head\.weight to model\.embed_tokens\.weight"):
        published(url, model)
    model.config.tie_word_embeddings = False
    assert_same(published(url, model), saved(model))


def test_a_tie_that_the_checkpoint_itself_undid_is_no_fault(url, tmp_path):
    model = tiny(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight + 1)
    model.save_pretrained(tmp_path)
    assert_same(published(url, type(model).from_pretrained(tmp_path)), saved(model))


def test_a_state_dict_hook_that_gives_copies_is_asked_at_every_publish(url):
    model = nn.Linear(600, 600)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update({k: 2 * v for k, v in state.items()}))
    assert_same(published(url, model, shift(model), shift(model), shift(model)), model.state_dict())


def test_copies_from_a_hook_do_not_hide_a_tie():
    model = tiny(tie_word_embeddings=True)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update({k: v.clone() for k, v in state.items()}))
    layout = bind_plain(model, PublishConfig(), (), ()).layout
    assert layout.shapes.keys() == saved(model).keys()


def test_unusual_modules_are_published_and_left_alone(url):
    class Owner(nn.Linear):
        def __del__(self):
            closed.append(True)

    closed = []
    model = nn.Sequential(Owner(2, 2), torch.fx.symbolic_trace(nn.Linear(2, 2)), nn.LSTM(2, 2), nn.Linear(2, 2))
    nn.utils.parametrizations.weight_norm(model[3])
    assert_same(published(url, model, gc.collect), model.state_dict())
    assert not closed


DICTS = {
    "renamed": lambda model: {f"net.{name}": tensor for name, tensor in model.state_dict().items()},
    "parameters": lambda model: {"first": model.weight, "second": model.bias.detach()},
    "slices": lambda model: dict(zip("qk", model.weight.detach().chunk(2), strict=True)),
}
MOVES = {
    "cast": lambda model: model.double().float(),
    "new data": lambda model: setattr(model.weight, "data", model.weight + 1),
    "assigned": lambda model: model.load_state_dict(nn.Linear(4, 4).state_dict(), assign=True),
}


@pytest.mark.parametrize(
    ("kind", "move"),
    [("renamed", "cast"), ("renamed", "assigned"), ("parameters", "assigned"), ("slices", "new data")],
)
def test_a_dict_that_no_longer_shows_its_model_is_refused(url, kind, move):
    model = nn.Linear(4, 4)
    bystanders = [model.state_dict(), torch.optim.SGD(model.parameters())]  # They keep the old tensors alive.
    with pytest.raises(LayoutError, match="no longer shows the model"):
        published(url, DICTS[kind](model), shift(model), lambda: MOVES[move](model))
    assert bystanders


def test_a_dict_that_its_owner_keeps_current_is_followed(url):
    model = nn.Linear(4, 4)
    state = model.state_dict() | {"own": torch.zeros(4)}
    views = [state["own"].view(2, 2)]

    def refresh():
        views.clear()
        model.double().float().weight.data += 1
        state.update(model.state_dict())

    def replace():
        state["bias"] = torch.ones(4)

    assert_same(published(url, state, refresh, refresh, replace), state)
