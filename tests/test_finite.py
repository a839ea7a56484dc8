"""Which values may be published, and the checks that run on a job's first versions."""

import logging.handlers

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, publisher
from torch.overrides import TorchFunctionMode

from mx_plugins import ConfigError, MismatchError, Publisher, PublishError, Subscriber
from mx_plugins.publish import finite

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2]


@settings(max_examples=150)
@given(
    st.lists(
        st.sampled_from([0.0, 1.0, -2.0, 7e4, -7e4, 3e38, torch.inf, -torch.inf, torch.nan]), min_size=6, max_size=6
    ),
    st.sampled_from(FLOATS),
    st.sampled_from(FLOATS[:4]),
    st.booleans(),
    st.booleans(),
)
def test_the_check_agrees_with_a_cast_of_every_value(numbers, dtype, wire, is_mask, strided):
    values = torch.tensor(numbers, dtype=torch.float64).to(dtype).view(2, 3)
    values = values[:, 1:] if strided else values
    cast = values.to(wire)
    bad = not (cast.isfinite() | (cast.isneginf() & is_mask)).all()
    assert (
        finite.find_bad([finite.Suspect(torch.ones(2), wire, False), finite.Suspect(values, wire, is_mask)])
        == [1] * bad
    )
    assert not finite.surely_finite([cast.contiguous()]) or cast.isfinite().all()


@pytest.mark.parametrize("staging", ["device", "in_place"])
@pytest.mark.parametrize("buffers", [1, 2])
@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_mask_keeps_its_minus_infinity_and_nothing_else_gets_one(url, staging, buffers, fill):
    state = {"w": torch.ones(4), "mask": torch.full((3, 3), fill).triu(1), "count": torch.tensor([-1])}
    with publisher(url, staging=staging, buffers=buffers, dtype="bfloat16") as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        for step, (name, value) in enumerate([("w", -torch.inf), ("mask", torch.nan), ("mask", torch.inf)]):
            publication = trainer.publish(2 * step)
            expected = {key: each.bfloat16() if key != "count" else each for key, each in state.items()}
            assert_same(reader.pull(min_step=2 * step).tensors, expected)
            if staging == "in_place":
                publication.release()
            state[name].view(-1)[0] = value
            publication = trainer.publish(2 * step + 1)
            with pytest.raises(PublishError, match=f"NaN or Inf in {name}$"):
                publication.wait()
            publication.release()
            state[name].view(-1)[0] = step


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.complex64])
def test_finding_a_nan_makes_no_copy_of_a_tensor(dtype, monkeypatch):
    class Sizes(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.untyped_storage() is not values.untyped_storage():
                made.append(result.numel())
            return result

    monkeypatch.setattr(finite, "_CHUNK", 1000)
    values, made = torch.ones(100_000), []
    values[-1] = torch.nan
    values = values.to(dtype)
    with Sizes():
        assert not finite.surely_finite([values])
        assert finite.find_bad([finite.Suspect(values, dtype, False)]) == [0]
    assert max(made) <= 1000


@pytest.mark.parametrize(
    ("values", "warned"),
    [([1, 1, 1, 1, 1], "0, 1, 2"), ([0, 1, 1, 1, 1], "1, 2, 3"), ([0, 0, 1, 1, 1], None), ([0, 1, 2, 2, 2], None)],
)
@pytest.mark.parametrize("staging", ["device", "in_place"])
def test_first_versions_that_are_all_identical_are_warned_of(url, caplog, values, warned, staging):
    state = {"frozen": torch.ones(4), "w": torch.zeros(4)}
    with publisher(url, staging=staging) as trainer:
        trainer.bind(state)
        for step, value in enumerate(values):
            state["w"].fill_(value)
            trainer.publish(step).release()
    expected = [f"The versions of steps {warned} are identical"] if warned else []
    assert [message.partition(".")[0] for message in caplog.messages] == expected


def diverge_after_the_first_version(url):
    dist.init_process_group("gloo")
    state = {"w": torch.nn.Parameter(torch.ones(4, 4))}
    with publisher(url) as trainer:
        trainer.bind(state)
        trainer.publish(0).wait()
        state["w"].data += dist.get_rank()
        with pytest.raises(MismatchError, match="replicas hold different bytes: w"):
            trainer.publish(1)
        with Subscriber("m", url) as reader:
            return reader.pull().step


def test_an_untrained_first_version_does_not_use_up_the_audit(launcher, url):
    assert launcher.run(2, diverge_after_the_first_version, url) == [0, 0]


def train_on_one_rank_only(url):
    dist.init_process_group("gloo")
    records = logging.handlers.BufferingHandler(10)
    logging.getLogger("mx_plugins").addHandler(records)
    state = {f"w{dist.get_rank()}": torch.zeros(4)}
    with publisher(url) as trainer:
        trainer.bind(state)
        for step in range(5):
            state[f"w{dist.get_rank()}"] += dist.get_rank()
            trainer.publish(step)
    return [record.getMessage() for record in records.buffer]


def test_a_rank_whose_weights_are_frozen_is_no_cause_for_a_warning(launcher, url):
    assert launcher.run(2, train_on_one_rank_only, url) == [[], []]


def test_a_publisher_takes_arguments_as_they_are_typed_or_says_what_it_wants(url):
    import numpy as np

    with pytest.raises(ConfigError, match=r"Publisher\(PublishConfig\(model_name='x'\)\)"):
        Publisher("x")
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        with pytest.raises(ConfigError, match="give the model to bind"):
            Publisher(trainer.config, torch.nn.Linear(1, 1))
        trainer.bind({"w": torch.ones(2)}, keep_fp32="w")
        for step in (np.int64(1), "2", torch.tensor(3)):
            trainer.publish(step, wait="yes").wait("5")
            assert reader.pull().step == int(step)
        with pytest.raises(ConfigError, match="step"):
            trainer.publish(1.5)
