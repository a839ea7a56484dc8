"""Megatron models that would publish stale or partial weights are refused, and other differences are said."""

import logging.handlers

import pytest
import torch
import torch.distributed as dist
from support import publisher
from test_megatron_built import TP2, built, pull_and_export

from mx_plugins import ConfigError, LayoutError, MismatchError, MxError, Subscriber

TIED = {"tie_word_embeddings": True}
PP2 = {"pipeline_model_parallel_size": 2}


def bind(trainer, bridge, chunks):
    import mx_plugins.megatron

    mx_plugins.megatron.bind(trainer, bridge, chunks)


def with_lora(chunks, **options):
    from megatron.bridge.peft.lora import LoRA

    return LoRA(dim=4, alpha=8, **options)(chunks, training=True)


def mlp(chunks):
    return chunks[0].module.decoder.layers[1].mlp


def replace_parameter(module):
    new = torch.nn.Parameter(module.weight.detach() + 1)
    vars(new).update(vars(module.weight))
    module.weight = new


def assign_state(chunks):
    state = {name: tensor + 1 for name, tensor in mlp(chunks).named_parameters()}
    mlp(chunks).load_state_dict(state, strict=False, assign=True)


CHANGES = {
    r"replaced \S+output_layer.weight": lambda chunks, _: replace_parameter(chunks[0].module.output_layer),
    r"replaced \S+linear_fc1.weight": lambda chunks, _: assign_state(chunks),
    r"replaced \S+linear_fc2.weight": lambda chunks, new: setattr(mlp(chunks), "linear_fc2", mlp(new).linear_fc2),
    r"replaced \S+word_embeddings.weight": lambda chunks, new: chunks.__setitem__(0, new[0]),
    r"removed \S+layers.1.": lambda chunks, _: chunks[0].module.decoder.layers.pop(1),
    r"added \S+mlp.count": lambda chunks, _: mlp(chunks).register_buffer("count", torch.zeros(1)),
    r"added \S+to_wrap.weight, \S+adapter": lambda chunks, _: with_lora(chunks),
}
CHANGES_UNDER_LORA = {
    r"replaced \S+adapter.linear_in.weight": lambda chunks, _: replace_parameter(
        mlp(chunks).linear_fc2.adapter.linear_in
    ),
    r"removed \S+to_wrap.weight": lambda chunks, _: setattr(mlp(chunks), "linear_fc2", mlp(chunks).linear_fc2.to_wrap),
}


def change_after_bind(url, adapted):
    for message, change in (CHANGES_UNDER_LORA if adapted else CHANGES).items():
        bridge, chunks = built("Llama", transformer_impl="local")
        _, new = built("Llama", transformer_impl="local")
        chunks = with_lora(chunks) if adapted else chunks
        with publisher(url) as trainer, Subscriber("m", url) as reader:
            bind(trainer, bridge, chunks)
            trainer.publish(1).wait()
            change(chunks, new)
            for step in (2, 3):
                with pytest.raises(LayoutError, match=f"the model changed after bind .*{message}"):
                    trainer.publish(step).wait()
            assert reader.pull().step == 1


@pytest.mark.parametrize("adapted", [False, True])
def test_a_model_that_changes_after_bind_is_refused_and_its_last_version_stays(megatron, url, adapted):
    megatron.run(1, change_after_bind, url, adapted)


def wrap_after_bind(url):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    bridge, chunks = built("Llama")
    overlap = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
    )
    with publisher(url) as trainer:
        bind(trainer, bridge, chunks)
        wrapped = [DistributedDataParallel(chunk.config, overlap, chunk) for chunk in chunks]
        with pytest.raises(LayoutError, match="overlap_param_gather that bind was not given"):
            trainer.publish(1)
    with publisher(url) as trainer, pytest.raises(LayoutError, match="overlap_param_gather that bind was not given"):
        bind(trainer, bridge, chunks)
    pull_and_export(url, bridge, wrapped)
    wrapped[0].ddp_config.reuse_grad_buf_for_mxfp8_param_ag = True
    with publisher(url) as trainer, pytest.raises(ConfigError, match="pass the optimizer to bind"):
        bind(trainer, bridge, wrapped)


def test_bind_must_be_given_what_an_overlapped_gather_needs(megatron, url):
    megatron.run(1, wrap_after_bind, url)


def harmless_changes(url):
    bridge, chunks = built("Llama")

    def change():
        mlp(chunks).register_buffer("cache", torch.ones(2), persistent=False)
        mlp(chunks).probe = torch.nn.Identity()
        weight = mlp(chunks).linear_fc2.weight
        weight.data = torch.full_like(weight, 3)

    return pull_and_export(url, bridge, chunks, change)["model.layers.1.mlp.down_proj.weight"].unique().tolist()


def test_new_storage_and_modules_without_weights_are_followed(megatron, url):
    assert megatron.run(1, harmless_changes, url) == [[3]]


def offloaded(url):
    bridge, chunks = built("Llama", transformer_impl="local", **TP2)
    weight = mlp(chunks).linear_fc1.weight
    values = weight.data
    weight.data = values.new_empty(0)
    with publisher(url) as trainer, pytest.raises(LayoutError, match=r"linear_fc1\.weight has been emptied"):
        bind(trainer, bridge, chunks)
    weight.data = values.clone()
    weight.untyped_storage().resize_(0)
    with publisher(url) as trainer, pytest.raises(LayoutError, match=r"linear_fc1\.weight has been freed"):
        bind(trainer, bridge, chunks)
    weight.data = values
    chunks = with_lora(chunks)
    with (
        pytest.raises(MxError, match=r"the adapter of \S+linear_fc1\.weight has been freed"),
        publisher(url) as trainer,
    ):
        bind(trainer, bridge, chunks)
        mlp(chunks).linear_fc1.adapter.linear_in.weight.untyped_storage().resize_(0)
        trainer.publish(1)


def test_offloaded_parameters_and_adapters_are_refused(megatron, url):
    megatron.run(2, offloaded, url)


def adapt_tied_head(url, options):
    bridge, chunks = built("Llama", TIED, transformer_impl="local", **options)
    with publisher(url) as trainer, pytest.raises(LayoutError, match="output_layer has an adapter, but it is tied"):
        bind(trainer, bridge, with_lora(chunks, target_modules=["output_layer"]))


@pytest.mark.parametrize(("ranks", "options"), [(1, {}), (2, PP2)])
def test_lora_on_a_tied_head_is_refused(megatron, url, ranks, options):
    megatron.run(ranks, adapt_tied_head, url, options)


def own_head(url):
    bridge, chunks = built("Llama", TIED, share_embeddings_and_output_weights=False)
    with publisher(url) as trainer, pytest.raises(LayoutError, match=r"trains its own lm_head\.weight"):
        bind(trainer, bridge, chunks)
    chunks[0].module.config.share_embeddings_and_output_weights = True
    with publisher(url) as trainer, pytest.raises(LayoutError, match=r"output_layer\.weight has values of its own"):
        bind(trainer, bridge, chunks)


def test_a_head_of_its_own_that_a_tie_would_hide_is_refused(megatron, url):
    megatron.run(1, own_head, url)


def drifting_head(url):
    bridge, chunks = built("Llama", TIED, **PP2)
    pull_and_export(url, bridge, chunks)
    with pytest.raises(MismatchError, match=r"word_embeddings\.weight \(ranks 0, 1\)"), publisher(url) as trainer:
        bind(trainer, bridge, chunks)
        if dist.get_rank() == 1:
            chunks[0].module.output_layer.weight.data += 1
        for step in (1, 2):
            trainer.publish(step).wait()


def test_a_last_stages_tied_head_must_equal_the_embedding(megatron, url):
    megatron.run(2, drifting_head, url)


def warnings_at_bind(url, options):
    records = logging.handlers.BufferingHandler(100)
    logging.getLogger("mx_plugins.megatron").addHandler(records)
    pull_and_export(url, *built("Llama", **options))
    return [record.getMessage() for record in records.buffer]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"should_pad_vocab": True, "make_vocab_size_divisible_by": 96}, None),
        ({"vocab_size": 258}, "vocabulary of 258, but the Hugging Face config has vocab_size=256"),
        ({"ffn_hidden_size": 64}, "model.layers.0.mlp.gate_proj.weight is (64, 128), not ("),
        ({"num_layers": 1}, "model.layers.1.* is missing"),
    ],
)
def test_other_shapes_than_the_configs_are_said_once(megatron, url, options, expected):
    first, second = megatron.run(2, warnings_at_bind, url, TP2 | options)
    assert second == []
    assert len(first) == (1 if expected else 0)
    assert all(expected in message for message in first)


def small_vocabulary(url):
    bridge, chunks = built("Llama", vocab_size=128, **TP2)
    with publisher(url) as trainer, pytest.raises(LayoutError, match=r"has 128 rows, but .* vocab_size=256"):
        bind(trainer, bridge, chunks)


def test_a_vocabulary_that_readers_could_not_load_is_refused(megatron, url):
    megatron.run(2, small_vocabulary, url)
