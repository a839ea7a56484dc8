"""Bridge's less usual exports: multimodal models, tensors that are not floats, and uses of the original checkpoint."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import save_file
from support import publisher
from test_megatron_built import TP2, built, pull_and_export

from mx_plugins import PublishConfig, Subscriber
from mx_plugins.testing.tiny import differences

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
VISION = {"hidden_size": 32, "intermediate_size": 48}
MULTIMODAL = {
    "MuseSpark": {
        "text_config": TEXT | {"moe_hidden_size": 32},
        "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
        "audio_config": {"out_hidden_size": 64, "hidden_sizes": [8] * 4, "depths": [1] * 4},
        "out_hidden_size": 128,
        "projector_hidden_size": 32,
    },
    "Qwen3VLMoe": {
        "text_config": TEXT,
        "vision_config": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]},
    },
}


def built_multimodal(name, **options):
    import transformers
    from megatron.bridge import AutoBridge

    from mx_plugins.testing.megatron.built import build

    kind = getattr(transformers, f"{name}Config")
    config = kind(**MULTIMODAL[name], architectures=[f"{name}ForConditionalGeneration"], dtype="bfloat16")
    bridge = AutoBridge.from_hf_config(config)
    return bridge, build(bridge, builder=True, **options)


def collectives(bridge, chunks):
    from mx_plugins.megatron.model import bind_model

    return bind_model(bridge, chunks, None, PublishConfig(), lambda: False).collectives


def multimodal(url, name):
    bridge, chunks = built_multimodal(name, pipeline_model_parallel_size=2)
    assert any("vis" in name for name in pull_and_export(url, bridge, chunks))
    return collectives(bridge, chunks)


@pytest.mark.parametrize("name", ["MuseSpark", pytest.param("Qwen3VLMoe", marks=pytest.mark.slow)])
def test_multimodal_models_are_exact_over_pipeline_stages(megatron, url, name):
    assert megatron.run(2, multimodal, url, name) == [(), ()]


def odd_tensors(url):
    from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry
    from megatron.bridge.models.conversion.param_mapping import ReplicatedMapping
    from megatron.bridge.models.llama.llama_bridge import LlamaBridge

    odd = {
        "table": torch.tensor([[2**40 + 1, -3]]),
        "mask": torch.tensor([True, False]),
        "count": torch.tensor(7, dtype=torch.int32),
        "nothing": torch.empty(0, 4, dtype=torch.bfloat16),
    }
    stock = LlamaBridge.mapping_registry
    extra = [ReplicatedMapping(f"decoder.{name}", f"model.{name}") for name in odd]
    LlamaBridge.mapping_registry = lambda self: MegatronMappingRegistry(*stock(self).mappings, *extra)
    bridge, chunks = built("Llama", **TP2)
    for name, tensor in odd.items():
        chunks[0].module.decoder.register_buffer(name, tensor)
    pulled = pull_and_export(url, bridge, chunks, lambda: odd["table"].add_(1))
    return [pulled[f"model.{name}"].tolist() for name in odd]


def test_integer_and_boolean_tensors_are_published(megatron, url):
    assert megatron.run(2, odd_tensors, url)[0] == [[[2**40 + 2, -2]], [True, False], 7, []]


def save_checkpoint(folder, config, files):
    """Write a sharded checkpoint, and return a bridge for it."""
    from megatron.bridge import AutoBridge

    config.save_pretrained(folder)
    for filename, tensors in files.items():
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / filename)
    weight_map = {name: filename for filename, tensors in files.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return AutoBridge.from_hf_pretrained(str(folder))


def quantised_original(url, folder):
    from megatron.bridge.models.deepseek.deepseek_v4_bridge import DeepSeekV4Bridge
    from megatron.bridge.models.llama.llama_bridge import LlamaBridge

    import mx_plugins.megatron

    bridge, chunks = built("Llama")
    plain = dict(bridge.export_hf_weights(chunks, show_progress=False))
    scales = {"model.layers.0.self_attn.o_proj.scale": torch.ones(1, 1)}
    bridge = save_checkpoint(folder, bridge.hf_pretrained, {"a.safetensors": plain | scales})
    LlamaBridge.maybe_modify_converted_hf_weight = DeepSeekV4Bridge.maybe_modify_converted_hf_weight
    assert torch.float8_e4m3fn in {each.dtype for _, each in bridge.export_hf_weights(chunks, show_progress=False)}
    with publisher(url, verify=True) as trainer, Subscriber("m", url) as reader:
        mx_plugins.megatron.bind(trainer, bridge, chunks)
        trainer.publish(1)
        assert differences(reader.pull().tensors, plain) == []
    return collectives(bridge, chunks)


def test_an_export_that_would_quantise_again_gives_the_trained_values(megatron, url, tmp_path):
    assert megatron.run(1, quantised_original, url, tmp_path) == [()]


def passed_through(url, folder):
    bridge, chunks = built("Llama")
    name = "model.layers.1.self_attn.rotary_emb.inv_freq"
    tensors = dict(bridge.export_hf_weights(chunks, show_progress=False)) | {name: torch.arange(4) / 7}
    bridge = save_checkpoint(folder, bridge.hf_pretrained, {"a.safetensors": tensors})
    return pull_and_export(url, bridge, chunks)[name].tolist(), collectives(bridge, chunks)


def test_tensors_that_only_the_original_checkpoint_has_are_published_without_a_gather(megatron, url, tmp_path):
    assert megatron.run(1, passed_through, url, tmp_path) == [((torch.arange(4) / 7).tolist(), ())]


@pytest.fixture
def hub(tmp_path):
    """Serves the files of `tmp_path / "original"` as the hub does. Gives its address, and the files sent whole."""
    whole = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            data = (tmp_path / "original" / self.path.rpartition("/")[2]).read_bytes()
            if span := self.headers["Range"]:
                start, last = map(int, span.removeprefix("bytes=").split("-"))
                data = data[start : last + 1]
            self.send_response(206 if span else 200)
            for name, value in {"Content-Length": len(data), "ETag": len(data), "X-Repo-Commit": "0" * 40}.items():
                self.send_header(name, str(value))
            self.end_headers()
            return data

        def do_GET(self):
            if not self.headers["Range"]:
                whole.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", whole
        server.shutdown()


def shapes_from_the_hub(url, folder, endpoint):
    from megatron.bridge.models.hf_pretrained.state import SafeTensorsStateSource

    import mx_plugins.megatron

    bridge, chunks = built_multimodal("Qwen3VLMoe")
    tensors = dict(bridge.export_hf_weights(chunks, show_progress=False))
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for layer in range(2):  # The export follows whichever way round the checkpoint has its fused experts.
        tensors[f"model.language_model.layers.{layer}.mlp.experts.gate_up_proj"] = torch.zeros(4, 64, 32)
        tensors[f"model.language_model.layers.{layer}.mlp.experts.down_proj"] = torch.zeros(4, 64, 16)
    bridge = save_checkpoint(folder / "original", bridge.hf_pretrained, {"a.safetensors": tensors})
    expected = dict(bridge.export_hf_weights(chunks, show_progress=False))
    assert all(expected[name].shape == tensor.shape for name, tensor in tensors.items())
    options = {"endpoint": endpoint, "cache_dir": folder / "cache", "token": False}
    bridge.hf_pretrained.state.source = SafeTensorsStateSource("some/model", hub_kwargs=options)
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        mx_plugins.megatron.bind(trainer, bridge, chunks)
        trainer.publish(1)
        assert differences(reader.pull().tensors, expected) == []


def test_an_export_that_asks_for_the_checkpoints_shapes_downloads_no_weights(megatron, url, tmp_path, hub):
    endpoint, downloaded = hub
    megatron.run(1, shapes_from_the_hub, url, tmp_path, endpoint)
    assert downloaded == ["model.safetensors.index.json"]
