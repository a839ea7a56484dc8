"""The set-ups of SGLang that cannot be updated exactly."""

from typing import Any

from sglang.srt.runtime_context import get_disagg, get_exec, get_lora, get_memory, get_model, get_parallel


def refusal(updater: Any) -> str:
    """Why this server cannot be updated, or nothing. It is the same on every worker.

    Args:
        updater: The scheduler's weight updater.
    """
    runner = updater.tp_worker.model_runner
    parallel = get_parallel()
    experts = get_exec().moe
    offload = get_exec().offload
    memory = get_memory()
    quantization = runner.model_config.quantization
    modules = list(runner.model.modules())
    in_use = {
        f"quantisation ({quantization})": quantization,
        "--load-format flash_rl": get_model().load_format == "flash_rl",
        "--pp-size": parallel.pp_size > 1,
        "data-parallel attention": parallel.attn_dp_enabled,
        "--dwdp-size": parallel.dwdp_size > 1,
        "--enable-eplb": experts.enable_eplb,
        "--elastic-ep-backend": experts.elastic_ep_backend,
        "--enable-paged-experts": experts.enable_paged_experts,
        "--kt-weight-path": experts.kt_weight_path,
        "offloaded weights": offload.cpu_offload_gb > 0 or offload.offload_group_size > 0,
        "--enable-lora (the trainer publishes its own adapters merged)": get_lora().enable_lora,
        "--disaggregation-mode": get_disagg().disaggregation_mode != "null",
        "a KV cache outside the server, which would keep what older weights computed": (
            memory.hicache_storage_backend
            or memory.enable_lmcache
            or memory.enable_flexkv
            or memory.enable_unified_cache_external_linker
        ),
        "the Rust front end": updater.scheduler.rust_server is not None,
        "weights packed for AMX": any(getattr(each, "use_intel_amx_backend", False) for each in modules),
        "hyper-connection kernels, whose copies of the weights SGLang never renews": any(
            getattr(each, name, None) is not None
            for each in modules
            for name in ("_mix_up_weight_padded", "_mix_flydsl_weights")
        ),
    }
    features = [feature for feature, used in in_use.items() if used]
    if features:
        return f"mx_plugins does not support {', or '.join(features)}"
    return runner.weight_updater.load_rejection("plugin_weight_update") or ""
