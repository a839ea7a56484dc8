"""Walks both engines' models and rewrites the tables in docs/models.md. Run it in the development environment.

Each model is built tiny, published, pulled and compared with its engine's own export. One whose config does not shrink
is built at full size on meta tensors, and only traced.
"""

import os
import pkgutil
import resource
import sys
import textwrap
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from mx_plugins import MxError, PublishConfig, Publisher, Subscriber
from mx_plugins.protocol.server import ControlServer
from mx_plugins.testing.launch import RankLauncher
from mx_plugins.testing.tiny import differences

PAGE = Path(__file__).parents[1] / "docs/models.md"
TINY = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "num_hidden_layers": 4,
    "vocab_size": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
}
TINY_ENCODER = {
    **dict.fromkeys(("depth", "num_hidden_layers", "encoder_layers"), 2),
    **dict.fromkeys(("num_heads", "num_attention_heads", "encoder_attention_heads"), 8),
    **dict.fromkeys(("d_model", "encoder_ffn_dim", "out_hidden_size", "output_dim"), 128),
    **dict.fromkeys(("text_hidden_size", "projection_hidden_dim", "projection_intermediate_size"), 128),
    "deepstack_visual_indexes": [0],
}
"""For the vision and audio parts of a multimodal model."""
HUB_FIELDS = {
    "Ernie4_5_VLMoe": {"text_config": {"moe_intermediate_size": [32, 16], "moe_num_experts": 8}},
    "Gemma4": {"vision_config": {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}},
    "Glm4vMoe": {"text_config": {"head_dim": 16, "use_qk_norm": False}},
    "Glm5Next": {
        "text_config": {
            "linear_attn_config": {"num_heads": 8, "head_dim": 16, "short_conv_kernel_size": 4},
            "scoring_func": "sigmoid",
        },
    },
    "Inkling2": {
        "text_config": {
            **dict.fromkeys(("pre_norm_pre_affine", "final_norm_pre_affine", "q_bias", "o_bias"), False),
            **dict.fromkeys(("use_gate_bias", "use_value_norm_no_gamma", "attn_res_normalize_values"), True),
            "swa_head_dim": 16,
            "swa_num_attention_heads": 8,
            "swa_num_key_value_heads": 4,
            "n_shared_experts": 0,
            "intermediate_size": 32,
            "unpadded_vocab_size": 250,
            "local_layer_ids": [0, 1],
        },
        "vision_config": {"temporal_patch_size": 2, "intermediate_size": 512},
    },
    "Mistral3": {
        "text_config": {"rope_parameters": {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 64}}
    },
    "MuseSpark": {
        "text_config": {"moe_hidden_size": 32},
        "audio_config": {"num_hidden_layers": 4, "hidden_sizes": [8] * 4},
    },
    "Qwen4Exp": {"text_config": {"rope_parameters": {"mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}}},
}
"""What these multimodal families' configs on the hub say, or must keep, beyond the defaults of their classes."""


class Unbuilt(Exception):
    pass


def first_line(error):
    return textwrap.shorten(f"{type(error).__name__}: {error}", 110, placeholder=" ...").replace("|", "/")


def judge(url, bind, export):
    """Returns the support level, the evidence for it, and a note."""
    try:
        binding = bind()
    except MxError as error:
        return "refused", "", first_line(error)
    untraced, names = binding.layout.untraced, binding.layout.shapes
    evidence = "traced on meta"
    if export is not None:
        with Publisher(PublishConfig(model_name="m", server_url=url)) as publisher, Subscriber("m", url) as reader:
            publisher.attach(lambda: binding)
            publisher.publish(0)
            pulled = reader.pull().tensors
        wrong = differences(pulled, export())
        assert not wrong, f"not bit-equal: {wrong}"
        evidence = "bit-equal"
    if untraced:
        name, origin = next(iter(untraced.items()))
        return "partly gathered", evidence, f"{len(untraced)} of {len(names)}, such as `{name}` ({origin.untraced})"
    return "gather-free", evidence, ""


def torchtitan_models():
    import torchtitan.models

    packages = (module.name for module in pkgutil.iter_modules(torchtitan.models.__path__))
    return [name for name in packages if name not in ("base", "common")]


def torchtitan_model(url, name, flavor):
    from torchtitan.config.parallelism import ParallelismConfig

    from mx_plugins.torchtitan.model import bind_model

    try:
        flavors = import_module(f"torchtitan.models.{name}.flavors")
        if flavor is None:
            known = list(flavors.MODEL_FLAVORS)
            return [each for each in known if "debug" in each] or known[:1]
        config = flavors.build_model_config(flavor, parallelism=ParallelismConfig())
        with torch.device("meta"):
            model = config.build()
        adapter = model.state_dict_adapter_cls and model.state_dict_adapter_cls(config, None)
    except Exception as error:
        raise Unbuilt(first_line(error)) from error
    if sum(tensor.numel() for tensor in model.parameters()) > 1e9:
        return judge(url, lambda: bind_model([model], adapter, PublishConfig(dtype="bfloat16")), None)
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.copy_(torch.rand(tensor.shape))
    return judge(
        url,
        lambda: bind_model([model], adapter, PublishConfig(dtype="bfloat16")),
        lambda: adapter.to_hf(model.state_dict()),
    )


def megatron_models(multimodal):
    from megatron.bridge import AutoBridge

    names = [name for name in AutoBridge.list_supported_models() if "Diffusion" not in name and "Flux" not in name]
    return [name for name in names if name.endswith("ForCausalLM") != multimodal]


def tiny_fields(config, wanted):
    """The arguments that make a small config of the same class, with small nested configs."""
    known = config.to_dict()
    fields = {key: value for key, value in wanted.items() if key in known}
    if "kv_lora_rank" in known:
        fields.pop("head_dim", None)
        fields["num_key_value_heads"] = 8
    if "out_hidden_size" in known and "vision_config" in known:  # The width of four merged patches.
        fields["out_hidden_size"] = 4 * TINY["hidden_size"]
    for key in config.sub_configs:
        part = getattr(config, key)
        if part is not None:
            is_encoder = key in ("vision_config", "audio_config")
            fields[key] = tiny_fields(part, TINY | TINY_ENCODER if is_encoder else TINY)
            fields[key] |= {"model_type": part.model_type, "dtype": "bfloat16"}
    return fields


def megatron_model(url, name, tiny):
    import transformers
    from megatron.bridge import AutoBridge

    from mx_plugins.megatron.model import bind_model
    from mx_plugins.testing.megatron.built import build

    if not hasattr(transformers, name):
        raise Unbuilt("its config class is remote code on the hub")
    try:
        kind = getattr(transformers, name).config_class
        sizes = tiny_fields(kind(), TINY) if tiny else {}
        for part, fields in HUB_FIELDS.get(name.removesuffix("ForConditionalGeneration"), {}).items():
            sizes[part] = sizes.get(part, {}) | fields
        bridge = AutoBridge.from_hf_config(kind(architectures=[name], dtype="bfloat16", **sizes))
        ranks = int(os.environ["WORLD_SIZE"])
        chunks = build(
            bridge,
            tensor_model_parallel_size=ranks,
            expert_tensor_parallel_size=1,
            meta=not tiny,
            builder=bool(kind.sub_configs) and bridge._model_bridge.USE_MODEL_CONFIG_FOR_CONVERSION,
            should_pad_vocab=True,
            moe_grouped_gemm=not name.startswith("Ernie4_5_VL"),  # Bridge cannot build that one's grouped experts.
        )
        export = tiny and dict(bridge.export_hf_weights(chunks, show_progress=False))
    except Exception as error:
        raise Unbuilt(first_line(error)) from error
    return judge(
        url,
        lambda: bind_model(bridge, chunks, None, PublishConfig(), lambda: False),
        (lambda: export) if tiny else None,
    )


def quietly(function, *args):
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))  # For configs that do not shrink.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        return function(*args)
    except Unbuilt as reason:
        return "not built here", "", str(reason)


def torchtitan_rows(url):
    with RankLauncher("mx_plugins.testing.torchtitan.recipe") as launcher:
        for name in launcher.run(1, torchtitan_models)[0]:
            flavors = launcher.run(1, quietly, torchtitan_model, url, name, None)[0]
            if isinstance(flavors, tuple):
                yield name, *flavors
                continue
            for flavor in flavors:
                yield f"{name} ({flavor})", *launcher.run(1, quietly, torchtitan_model, url, name, flavor)[0]


def megatron_rows(url, multimodal=False):
    with RankLauncher("mx_plugins.testing.megatron.built") as launcher:
        for name in launcher.run(1, megatron_models, multimodal)[0]:
            for ranks, tiny in ((2, True), (1, True), (1, False)):
                level, evidence, note = launcher.run(ranks, quietly, megatron_model, url, name, tiny)[0]
                if level != "not built here" or "remote code" in note:
                    break
            family = name.removesuffix("ForCausalLM").removesuffix("ForConditionalGeneration").rstrip("_")
            yield family, level, evidence and f"{evidence}, TP{ranks}", note


TABLES = {
    "torchtitan": torchtitan_rows,
    "megatron": megatron_rows,
    "megatron-multimodal": partial(megatron_rows, multimodal=True),
}


def main(engines):
    with ControlServer(port=0) as server:
        for engine in engines:
            lines, levels = ["| Model | Support | Evidence | Note |", "|---|---|---|---|"], []
            for row in TABLES[engine](server.address):
                lines.append("| " + " | ".join(row) + " |")
                levels.append(row[1])
                print(lines[-1], flush=True)
            built = len(levels) - levels.count("not built here")
            lines += ["", f"{levels.count('gather-free')} of the {built} that build here are gather-free."]
            head, start, rest = PAGE.read_text().partition(f"<!-- {engine} -->\n")
            PAGE.write_text(head + start + "\n".join(lines) + "\n" + rest[rest.index("<!-- end -->") :])


if __name__ == "__main__":
    main(sys.argv[1:] or TABLES)
