"""`into=` a live module: through wrappers and adapters, and never so that its outputs are not the version's."""

import copy
import re
from contextlib import contextmanager
from pathlib import Path

import peft
import pytest
import torch
import transformers
from support import assert_same, publisher
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mx_plugins import LayoutError, Subscriber
from mx_plugins.subscribe.targets import Slice

TOKENS = torch.arange(3, 11)[None]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50, "num_attention_heads": 4}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).eval()


@contextmanager
def reading(url, state):
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        trainer.publish(1)
        yield reader


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "embed_tokens"]} | settings)


def adapted(config, then=lambda model: None):
    model = peft.get_peft_model(llama(), config).eval()
    then(model)
    return model


def stacked():
    model = adapted(lora(modules_to_save=["lm_head"]))
    layers = model.get_base_model().model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    layers[1].mlp = torch.compile(layers[1].mlp, backend="eager")
    return nn.DataParallel(model, device_ids=[])


def injected():
    model = llama()
    model.add_adapter(lora())
    return model.eval()


def second_adapter(model):
    model.add_adapter("idle", lora(init_lora_weights=False))


@pytest.mark.parametrize(
    "target",
    [
        stacked,
        injected,
        lambda: adapted(lora(), second_adapter),
        lambda: adapted(lora(init_lora_weights=False), lambda model: model.disable_adapter_layers()),
        lambda: adapted(lora(init_lora_weights=False), lambda model: model.merge_adapter()),
    ],
    ids=["stacked", "injected", "inactive", "disabled", "merged"],
)
def test_a_model_whose_adapters_add_nothing_gives_the_versions_logits(url, target):
    source, target = llama(), target()
    with reading(url, source.state_dict()) as reader:
        assert reader.pull(into=target).tensors.keys() == source.state_dict().keys()
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(target(TOKENS).logits, source(TOKENS).logits)


def merged_and_disabled(model):
    model.merge_adapter()
    model.disable_adapter_layers()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: adapted(lora(init_lora_weights=False)), "model.embed_tokens has the LoRA adapter 'default', which"),
        (lambda: adapted(lora(init_lora_weights=False), merged_and_disabled), "which is not zero"),
        (lambda: adapted(lora(use_dora=True, target_modules=["q_proj"])), "q_proj has the adapter 'default' .*Dora"),
        (lambda: adapted(lora(trainable_token_indices=[3], target_modules=["q_proj"])), "TrainableTokens"),
        (lambda: adapted(peft.IA3Config()), "k_proj has the adapter 'default' .*ia3"),
        (lambda: adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), "PROMPT_TUNING"),
    ],
    ids=["lora", "about to be unmerged", "dora", "tokens", "ia3", "prompt"],
)
def test_an_adapter_that_would_change_the_outputs_is_refused(url, target, message):
    target = target()
    before = copy.deepcopy(target.state_dict())
    with reading(url, llama().state_dict()) as reader, pytest.raises(LayoutError, match=message):
        reader.pull(into=target, direct=True)
    assert_same(target.state_dict(), before)


def test_an_adapter_that_is_trained_after_the_plan_was_made_is_noticed(url):
    target = adapted(lora())
    with reading(url, llama().state_dict()) as reader:
        reader.pull(into=target)
        pending = reader.prefetch(into=target)
        target.model.model.layers[1].self_attn.q_proj.lora_B.default.weight.data[0, 0] = 1
        for attempt in (pending.install, lambda: reader.pull(into=target)):
            with pytest.raises(LayoutError, match=r"layers\.1\.self_attn\.q_proj has the LoRA adapter"):
                attempt()


def test_the_dict_of_a_wrapped_model_is_filled_under_its_own_keys(url):
    source, target = nn.Linear(3, 2), nn.Linear(3, 2)
    state = nn.DataParallel(checkpoint_wrapper(target), device_ids=[]).state_dict()
    with reading(url, source) as reader:
        assert list(reader.pull(into=state).tensors) == ["module.weight", "module.bias"]
    assert_same(target.state_dict(), source.state_dict())


def test_slices_take_any_boxes_into_any_views(url):
    state = {"q": torch.randn(6, 4), "k": torch.randn(2, 4), "scale": torch.tensor(2.0)}
    fused, scale = torch.zeros(4, 5, dtype=torch.float64), nn.Parameter(torch.zeros(()))
    slices = [Slice("q", (3, 0), fused.t()[:3]), Slice("k", (0, 1), fused[1:].t()[3:]), Slice("scale", (), scale)]
    with reading(url, state) as reader:
        for _ in range(2):
            reader.pull(into=list(slices))
        assert reader.plans_made == 1
    state["k"][:, 0] = 0
    assert torch.equal(fused.t(), torch.cat([state["q"][3:], state["k"]]).double()) and scale == 2


def test_the_documented_slices_hold_the_second_half_of_each_projection(url):
    page = (Path(__file__).parents[1] / "docs/targets.md").read_text()
    example = next(block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "Slice" in block)
    source = llama()
    with reading(url, source) as reader:
        names = {"subscriber": reader, "torch": torch}
        exec(example, names)
    attention = source.model.layers[0].self_attn
    assert torch.equal(names["fused"], torch.cat([attention.q_proj.weight[16:], attention.k_proj.weight[16:]]))


class Counting(nn.BatchNorm1d):
    """It has integers, booleans, an empty tensor, a parameter of a subclass, and extra state."""

    class Tagged(nn.Parameter):
        pass

    def __init__(self, value):
        super().__init__(3)
        self.num_batches_tracked += value * ((1 << 60) + 1)
        self.register_buffer("mask", torch.full((3,), bool(value)))
        self.register_buffer("nothing", torch.zeros(0, 3))
        self.weight = self.Tagged(torch.full((3,), float(value)))

    def get_extra_state(self):
        return torch.zeros(5, dtype=torch.uint8)


def test_every_kind_of_tensor_in_a_module_is_filled(url):
    state, target = Counting(1).state_dict(), Counting(0)
    del state["_extra_state"]
    with reading(url, state) as reader:
        reader.pull(into=target)
    assert_same({name: target.state_dict()[name] for name in state}, state)


def test_integers_are_refused_for_floats_rather_than_left_stale(url):
    target = {"n": torch.zeros(4), "w": torch.zeros(4, dtype=torch.int8)}
    with reading(url, {"w": torch.ones(4), "n": torch.ones(4)}) as reader:
        with pytest.raises(LayoutError, match=r"w is torch\.float32 in the version, which a torch\.int8 tensor cannot"):
            reader.pull(into=target)
        assert not target["n"].any()


def hiding_its_bias():
    model = nn.Linear(4, 4)
    model.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("bias"))
    return model


def with_weight(weight):
    model = nn.Linear(4, 4)
    model.weight = nn.Parameter(weight, requires_grad=False)
    return model


def packed():
    from torch.testing._internal.two_tensor import TwoTensor

    return with_weight(TwoTensor(torch.zeros(4, 4), torch.zeros(4, 4)))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (hiding_its_bias, "leaves out its parameter bias"),
        (packed, "weight is a TwoTensor"),
        (lambda: with_weight(torch.zeros(4, 4).to_sparse()), "weight has the layout torch.sparse_coo"),
        (lambda: with_weight(torch.zeros(4, 4, dtype=torch.float8_e4m3fn)), "cannot hold"),
        (lambda: with_weight(torch.zeros(0)), r"weight has the shape \(4, 4\) in the version but \(0,\) here"),
        (lambda: nn.LazyLinear(4), "weight belongs to a lazy module"),
    ],
)
def test_a_module_that_filling_would_not_make_the_version_is_refused(url, target, message):
    with reading(url, nn.Linear(4, 4)) as reader, pytest.raises(LayoutError, match=message):
        reader.pull(into=target())


def test_a_quantised_version_is_not_cast_without_its_scales(url):
    state = {"weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "weight_scale_inv": torch.tensor(0.5)}
    with reading(url, state) as reader, pytest.raises(LayoutError, match=r"weight is quantised to torch\.float8"):
        reader.pull(into=nn.Linear(4, 4, bias=False))


def test_a_plan_is_not_used_for_other_storage_at_the_same_address(url):
    """An allocator may hand out an address again. Two storages over one array make that certain."""
    array = torch.zeros(4).numpy()
    first = {"w": torch.from_numpy(array)}
    with reading(url, {"w": torch.ones(4)}) as reader:
        reader.pull(into=first)
        first["w"].share_memory_()
        array[:] = 0
        reader.pull(into={"w": torch.from_numpy(array)})
    assert array.tolist() == [1] * 4


def test_a_target_whose_storage_was_freed_is_refused_until_it_has_some_again(url):
    target = {"w": torch.zeros(4)}
    with reading(url, {"w": torch.ones(4)}) as reader:
        reader.pull(into=target)
        target["w"].untyped_storage().resize_(0)
        with pytest.raises(LayoutError, match="storage of w has been freed"):
            reader.pull(into=target)
        target["w"].untyped_storage().resize_(16).fill_(0)
        reader.pull(into=target)
    assert target["w"].tolist() == [1] * 4
