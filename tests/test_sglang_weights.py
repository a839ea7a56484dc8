"""After an update, each SGLang worker holds what SGLang's own load gives it. Run it with scripts/test-sglang."""

import re
from contextlib import closing

import pytest
from sglang_server import Sglang, python
from vllm_models import EXPERTS, MODELS, checkpoint
from vllm_server import Checkpoints

from mx_plugins import Sync

pytestmark = pytest.mark.sglang

KINDS = ["llama", "qwen2", "gemma3_text", "qwen3_moe", "deepseek_v3", "gpt_oss"]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 128}
NEEDS = {
    "deepseek_v3": {"json_model_override_args": {"rope_parameters": YARN, "moe_layer_freq": 1}},
    "qwen3_next": {"json_model_override_args": {"full_attention_interval": 2}, "max_mamba_cache_size": 16},
    "gpt_oss": {"attention_backend": "intel_amx"},
}
"""For SGLang to start these on a CPU. No token is asked of them."""
CASES = [
    *((kind, {"tp_size": ranks}) for kind in KINDS for ranks in (1, 2)),
    ("qwen3_next", {"tp_size": 2}),
    ("phi3", {"tp_size": 2}),
    ("mixtral", {"tp_size": 2}),
    ("qwen3_moe", {"tp_size": 2, "ep_size": 2}),
]


@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_weights_equal_sglangs_own_load(forker, url, tmp_path, kind, options):
    folders = [checkpoint(tmp_path, kind, seed) for seed in range(3)]
    trainer = Checkpoints(url, folders)
    with (
        closing(trainer.publisher),
        closing(Sglang(forker.start, folders[0], tmp_path / "log", **options | NEEDS.get(kind, {}))) as server,
        Sync("m", url, sglang=server.started().url) as fleet,
    ):
        cold = server.checksums()
        updated = {}
        for step in (1, 2, 3):
            trainer.publish(step)
            assert fleet.sync() == {server.url: step}, fleet.errors
            updated[step] = server.checksums()
        assert len(cold) == options["tp_size"] and updated[3] == cold

        whole = re.findall(r"(\d+) of them go to the loader whole", server.log.read_text())
        assert len(whole) == options["tp_size"] and max(map(int, whole)) <= len(trainer.state) / 2
        assert "type=Transformers" not in server.log.read_text()
        assert set(whole) == {"0"} or kind not in ("llama", "qwen2", "qwen3_moe")
        assert kind != "deepseek_v3" or "model.layers.0.self_attn.w_kc" in cold[0]

        for step in (1, 2):
            server.post("/update_weights_from_disk", model_path=str(folders[step]))
            assert updated[step] == server.checksums() != cold


def test_shared_kv_layers_need_no_weights_and_a_folded_router_is_folded_again(forker, url, tmp_path, monkeypatch):
    gemma = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 64}
    gemma |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 64}
    gemma |= EXPERTS | {"enable_moe_block": True, "top_k_experts": 2, "tie_word_embeddings": True}
    monkeypatch.setitem(MODELS, "gemma4_text", gemma)
    folders = [checkpoint(tmp_path, "gemma4_text", seed) for seed in range(3)]
    trainer = Checkpoints(url, folders)
    with (
        closing(trainer.publisher),
        closing(Sglang(forker.start, folders[0], tmp_path / "log", **NEEDS["gpt_oss"])) as server,
        closing(Sglang(forker.start, folders[1], tmp_path / "judge", **NEEDS["gpt_oss"])) as judge,
        Sync("m", url, sglang=server.started().url) as fleet,
    ):
        (cold,) = server.checksums()
        trainer.publish(1)
        assert fleet.sync() == {server.url: 1}, fleet.errors
        (updated,) = server.checksums()
        (wanted,) = judge.started().checksums()
    never_filled = re.compile(r"layers\.[23]\.self_attn\.qkv_proj")
    assert all(never_filled.search(name) for name in wanted if updated[name] != wanted[name])
    assert updated["model.layers.0.router.norm.weight"] != cold["model.layers.0.router.norm.weight"]


@pytest.mark.parametrize("name", ["_mix_up_weight_padded", "_mix_flydsl_weights"])
def test_sglang_still_has_the_caches_that_are_refused(name):
    (source,) = python().parents[1].glob("lib/*/site-packages/sglang/srt/layers/hyperconnection.py")
    assert f"self.{name} = None" in source.read_text()
