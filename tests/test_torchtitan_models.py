"""torchtitan's models and layouts, each against its own export after real steps."""

import pytest
import torch
from support import assert_exported, follow_job, on_policy, train_titan

from mx_plugins.testing.tiny import TinyJob, differences, load_export

DEGREES = {
    "fsdp": "data_parallel_shard_degree",
    "replicate": "data_parallel_replicate_degree",
    "tp": "tensor_parallel_degree",
    "pp": "pipeline_parallel_degree",
    "ep": "expert_parallel_degree",
    "cp": "context_parallel_degree",
    "schedule": "pipeline_parallel_schedule",
}
CASES = {
    "llama's q and k permuted under fsdp2 x tp2": (4, {}, {"fsdp": 2, "tp": 2}),
    "two kv heads cut by four shards": (4, {}, {"fsdp": 4}),
    "hsdp": (4, {}, {"replicate": 2, "fsdp": 2}),
    "interleaved pp": (2, {"hf_config": {"num_hidden_layers": 4}}, {"pp": 2, "schedule": "Interleaved1F1B"}),
    "cp x fsdp2": (4, {}, {"cp": 2, "fsdp": 2}),
    "tied qwen3 under tp": (2, {"recipe": "qwen3:qwen3_debugmodel"}, {"tp": 2}),
    "qwen3-moe under ep x tp": (4, {"recipe": "qwen3:qwen3_moe_debug"}, {"fsdp": 2, "tp": 2, "ep": 2}),
    "deepseek_v3 under ep x pp": (4, {"recipe": "deepseek_v3:deepseek_v3_debugmodel"}, {"fsdp": 2, "pp": 2, "ep": 2}),
    "gpt_oss under ep": (2, {"recipe": "gpt_oss:gpt_oss_debugmodel"}, {"fsdp": 2, "ep": 2}),
}


def degrees(**given):
    return {f"parallelism.{DEGREES[name]}": value for name, value in given.items()}


def train_with_full_recompute(folder):
    from torchtitan.distributed.activation_remat import FullActivationRematConfig

    from mx_plugins.testing.torchtitan import recipe

    tiny = recipe.tiny

    def recomputing():
        config = tiny()
        config.activation_remat = FullActivationRematConfig()
        return config

    recipe.tiny = recomputing
    train_titan(folder)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_each_model_and_layout_is_exact(titan_launchers, url, tmp_path, case):
    ranks, job, layout = CASES[case]
    settings = on_policy(url, verify=True, rollout_tp=2)
    TinyJob(changes=degrees(**layout), mx=settings, export_steps=[0, 2], **job).write(tmp_path)
    train = train_with_full_recompute if case == "hsdp" else train_titan
    versions = follow_job(titan_launchers("0.4.0").start(ranks, train, tmp_path), url)
    assert_exported(versions, tmp_path, [0, 2])
    tensors = versions[2].tensors
    fp32 = {name.rpartition(".")[2] for name, tensor in tensors.items() if tensor.dtype != torch.bfloat16}
    assert fp32 == ({"e_score_correction_bias"} if "deepseek" in case else set())
    assert (tensors["lm_head.weight"] is tensors["model.embed_tokens.weight"]) == ("tied" in case)


def train_and_merge(folder):
    """The oracle is each adapted layer's own forward pass on the identity, put through the engine's export."""
    from mx_plugins.layout.state_dict import gathered
    from mx_plugins.testing.tiny import save_export
    from mx_plugins.testing.torchtitan.recipe import RecordingEngine

    def export(engine):
        (model,) = engine.model_parts
        state = {key: gathered(value) for key, value in model.state_dict().items()}
        with torch.device("meta"):
            whole = engine.model_config.build()
        whole.load_state_dict(state, assign=True)
        for name, layer in whole.named_modules():
            if hasattr(layer, "lora_a"):
                merged = layer._linear(torch.eye(layer.weight.shape[-1]), layer.weight.flatten(0, -2), None)
                state[f"{name}.weight"] = merged.detach().flatten(1).T.reshape(layer.weight.shape)
        state = {key: value for key, value in state.items() if "lora_" not in key}
        save_export(engine.num_completed_steps, engine.state_dict_adapter.to_hf(state))

    RecordingEngine._export = export
    train_titan(folder)


def test_lora_is_merged(titan_launchers, url, tmp_path):
    TinyJob(lora=True, changes=degrees(fsdp=2, tp=2), mx=on_policy(url, dtype="float32", verify=True)).write(tmp_path)
    versions = follow_job(titan_launchers("0.4.0").start(4, train_and_merge, tmp_path), url)
    torch.testing.assert_close(dict(versions[2].tensors), load_export(tmp_path, 2), rtol=1e-6, atol=1e-7)
    assert differences(versions[2].tensors, versions[0].tensors) == sorted(
        name for name in versions[0].tensors if "_proj" in name or "lm_head" in name
    )


def train_with_the_tie_undone(folder):
    from mx_plugins.testing.torchtitan.recipe import RecordingEngine

    load = RecordingEngine.load_checkpoint

    def untie_and_load(engine):
        head = engine.model_parts[0].lm_head
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        return load(engine)

    RecordingEngine.load_checkpoint = untie_and_load
    train_titan(folder)


def test_a_head_that_the_export_would_drop_as_tied_is_refused_if_it_is_not(titan_launchers, url, tmp_path):
    TinyJob(hf_config={"tie_word_embeddings": True}, mx=on_policy(url)).write(tmp_path)
    with pytest.raises(RuntimeError, match=r"leaves out lm_head\.weight as tied to the embedding"):
        titan_launchers("0.4.0").run(1, train_with_the_tie_undone, tmp_path)


def train_with_tables(folder):
    """Gives the Llama an integer, a boolean and an empty buffer, which its export passes on."""
    from torchtitan.models.llama3.state_dict_adapter import Llama3StateDictAdapter as Adapter

    from mx_plugins.testing.torchtitan.recipe import RecordingEngine

    load, to_hf = RecordingEngine.load_checkpoint, Adapter.to_hf

    def add_and_load(engine):
        for name, tensor in TABLES.items():
            engine.model_parts[0].register_buffer(name, tensor)
        return load(engine)

    def export(adapter, state):
        tables = {name: state.pop(name) for name in TABLES if name in state}
        return to_hf(adapter, state) | tables

    RecordingEngine.load_checkpoint = add_and_load
    Adapter.to_hf = export
    train_titan(folder)


TABLES = {"routes": torch.arange(6).view(2, 3), "mask": torch.tensor([True, False]), "unused": torch.ones(0, 4)}


def test_integer_boolean_and_empty_tensors_are_published_as_exported(titan_launchers, url, tmp_path):
    TinyJob(steps=1, mx=on_policy(url, verify=True), export_steps=[1]).write(tmp_path)
    versions = follow_job(titan_launchers("0.4.0").start(2, train_with_tables, tmp_path), url)
    assert_exported(versions, tmp_path, [1])
    assert TABLES.keys() <= versions[1].tensors.keys()
