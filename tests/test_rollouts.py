"""What a rollout worker needs: live transformers models, prefetching, and a bound on its lag."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same, cli, on_policy, publish_unpaced, publisher, train_megatron, train_titan, until
from transformers import AutoConfig, AutoModelForCausalLM

from mx_plugins import LayoutError, MxError, Subscriber, WaitTimeout
from mx_plugins.testing.tiny import TinyJob

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 3},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def new_model(kind):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **MODELS[kind])).eval()


@pytest.mark.parametrize("names", ["checkpoint", "live"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_live_model_is_filled_under_either_kind_of_name(url, tmp_path, kind, names):
    source = new_model(kind)
    source.save_pretrained(tmp_path / "source")
    new_model(kind).save_pretrained(tmp_path / "target")
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        trainer.bind(load_file(tmp_path / "source/model.safetensors") if names == "checkpoint" else source)
        trainer.publish(1)
        for target in (new_model(kind), AutoModelForCausalLM.from_pretrained(tmp_path / "target")):
            for direct in (False, True):
                torch._foreach_zero_([parameter.data for parameter in target.parameters()])
                reader.pull(into=target, direct=direct)
                assert_same(target.state_dict(), source.state_dict())
        reader.pull(into=target)
        assert reader.plans_made == 4


def test_a_model_with_a_tensor_that_the_version_lacks_is_refused_whole(url, tmp_path):
    new_model("qwen3_moe").save_pretrained(tmp_path)
    state, target = load_file(tmp_path / "model.safetensors"), new_model("qwen3_moe")
    del state["model.layers.1.mlp.experts.3.up_proj.weight"]
    before = {name: tensor.clone() for name, tensor in target.state_dict().items()}
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        trainer.publish(1)
        with pytest.raises(LayoutError, match=r"no tensor model\.layers\.1\.mlp\.experts\.3\.up_proj"):
            reader.pull(into=target, direct=True)
    assert_same(target.state_dict(), before)


def test_a_prefetch_touches_nothing_until_it_is_installed_and_holds_no_buffer(url):
    state, target = {"w": torch.zeros(1000)}, {"w": torch.zeros(1000)}
    with publisher(url, buffers=1, timeout=3) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        pending = reader.prefetch(into=target, min_step=1)
        assert not pending.done()
        for step in (1, 2):
            state["w"].fill_(step)
            trainer.publish(step)
            until(pending.done)
        assert not target["w"].any()
        assert pending.install().step == 1 and target["w"].unique().tolist() == [1]

        dropped = reader.prefetch(into=target, min_step=99)
        assert reader.pull(into=target).step == 2 and reader.plans_made == 1
        for spent in (pending, dropped):
            with pytest.raises(MxError, match="already installed, or was dropped"):
                spent.install()
        with pytest.raises(WaitTimeout, match="step 9 or later"):
            reader.prefetch(into=target, min_step=9, timeout=0.1).install()
        pending = reader.prefetch(into=target)
        target["w"] = torch.zeros(1000)
        with pytest.raises(LayoutError, match="replaced or moved"):
            pending.install()
        reader.prefetch(min_step=99)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mx-reader")]


def test_a_follower_that_only_pulls_is_waited_for(url):
    with (
        publisher(url, max_lag_steps=1, timeout=0.5) as trainer,
        Subscriber("m", url, follower=True) as slow,
        Subscriber("m", url) as fast,
    ):
        trainer.bind({"w": torch.zeros(4)})
        publish_unpaced(trainer, 0)
        slow.pull()
        trainer.publish(1)
        fast.pull(min_step=1)
        pending = slow.prefetch(min_step=1)
        until(pending.done)
        with pytest.raises(WaitTimeout, match="to install step 1"):
            trainer.publish(2)
        pending.install()
        trainer.pace(2)


def noting_steps(train, folder):
    from mx_plugins.publish.schedule import Schedule

    def after_step(schedule, step):
        with open(folder / "steps", "a") as file:
            print(step, file=file)
        hook(schedule, step)

    hook, Schedule.after_step = Schedule.after_step, after_step
    train(folder)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("engine", ["torchtitan", "megatron"])
@pytest.mark.slow
def test_the_engine_hooks_run_ahead_by_max_lag_steps_and_no_further(
    titan_launchers, megatron, url, tmp_path, engine, lag
):
    def computed():
        """The last step whose weights the trainer has. It began that step with those of the one before."""
        return int((tmp_path / "steps").read_text().split()[-1])

    launcher, train = (megatron, train_megatron) if engine == "megatron" else (titan_launchers("0.4.0"), train_titan)
    TinyJob(steps=6, mx=on_policy(url, max_lag_steps=lag)).write(tmp_path)
    (tmp_path / "steps").write_text("0\n")
    job = launcher.start(1, noting_steps, train, tmp_path)
    with Subscriber("m", url) as reader:
        for weights in reader.follow(until_end=True, timeout=120):
            furthest = min(weights.step + lag + 1, 6)
            until(lambda: computed() >= furthest)  # noqa: B023
            time.sleep(0.2)
            assert computed() == furthest
    job.result()
    assert weights.step == 6


def test_a_compiled_model_is_filled_like_its_original(url):
    source, target = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        trainer.bind(source)
        trainer.publish(1)
        reader.pull(into=torch.compile(target, backend="eager"))
    assert_same(target.state_dict(), source.state_dict())


def test_waits_that_may_be_mistakes_are_logged_once(url, monkeypatch, caplog):
    for module in ("protocol.timing", "subscribe.worker"):
        monkeypatch.setattr(f"mx_plugins.{module}.PATIENCE", 0.1)
    with publisher(url, max_lag_steps=0) as trainer, ThreadPoolExecutor() as pool, Subscriber("m", url) as reader:
        with pytest.raises(WaitTimeout):
            reader.pull(timeout=1)
        trainer.bind({"w": torch.ones(2)})
        publishing = pool.submit(trainer.publish, 1)
        until(lambda: len(caplog.messages) > 1)
        assert "The trainer waits for a first reader" in cli("status", "m", url=url)
        time.sleep(0.5)
        assert [message[:22] for message in caplog.messages] == ["Still waiting for 'm':", "max_lag_steps is set, "]
        reader.pull()  # A first read may take long enough to be a wait of its own.
        publishing.result()
    assert len(set(caplog.messages)) == len(caplog.messages)
