"""`mx_plugins.vllm.update`, for callers who own the timing. Run it with scripts/test-vllm."""

import asyncio
import os
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from support import publisher
from vllm_models import OPTIONS, checkpoint, weights_of, without_weights
from vllm_server import CLOSE, PROMPT, Checkpoints, errors

import mx_plugins
from mx_plugins import ConfigError, LayoutError, MxError, WaitTimeout
from mx_plugins.testing.launch import RankLauncher

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not find_spec("vllm"), reason="runs in vLLM's environment")]


@pytest.fixture(scope="module")
def ranks():
    with RankLauncher("vllm_ranks") as launcher:
        yield launcher


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = [checkpoint(root, "llama", seed) for seed in range(3)]
    without_weights(folders[0])
    return folders


def arguments(url, folders, **settings):
    return OPTIONS | {
        "model": str(without_weights(folders[0])),
        "load_format": "mx_plugins",
        "model_loader_extra_config": {"model_name": "m", "server_url": url} | settings,
        "worker_cls": "vllm_faults.Worker",
    }


def sampling():
    from vllm import SamplingParams

    return SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=0, detokenize=False)


def assert_from_step(result, folders, step):
    from transformers import AutoModelForCausalLM

    (output,) = result.outputs
    scores = [each[token].logprob for each, token in zip(output.logprobs, output.token_ids, strict=True)]
    choice = {"token_ids": list(output.token_ids), "logprobs": {"token_logprobs": scores}}
    model = AutoModelForCausalLM.from_pretrained(folders[step % 3], dtype=torch.float32)
    assert errors(model, choice).max() < CLOSE
    assert [span.version.partition("@")[0] for span in output.weight_versions] == [str(step)]


def assert_serves(llm, folders, step):
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, sampling(), use_tqdm=False)
    assert_from_step(result, folders, step)


def share_a_device(url, folders, fire, prefetch):
    from vllm import LLM

    os.environ["FAIL_SWAPS"] = str(fire)
    state = weights_of(folders[0])
    with publisher(url, staging="host") as trainer:
        trainer.bind(state)
        trainer.publish(0).wait()
        llm = LLM(**arguments(url, folders, prefetch=prefetch))
        assert_serves(llm, folders, 0)
        assert mx_plugins.vllm.update(llm).bytes_read == 0

        for step in (1, 2):
            llm.sleep(level=2)
            for name, tensor in weights_of(folders[step]).items():
                state[name].untyped_storage().resize_(tensor.nbytes)
                state[name].copy_(tensor)
            trainer.publish(step).wait()
            for tensor in state.values():
                tensor.untyped_storage().resize_(0)
            with pytest.raises(MxError, match="asleep"):
                mx_plugins.vllm.update(llm)
            llm.wake_up(tags=["weights"] if step == 1 else None)
            if step == 2:
                with pytest.raises(MxError, match="discarded by a sleep"):
                    assert_serves(llm, folders, 1)
            assert mx_plugins.vllm.update(llm, min_step=str(step)).step == step
            if step == 1:
                assert llm.llm_engine.is_sleeping()
                llm.wake_up(tags=["kv_cache"])
            assert_serves(llm, folders, step)
        with pytest.raises(WaitTimeout, match="step 3 or later"):
            mx_plugins.vllm.update(llm, min_step=3, timeout=0.1)

    bad = Checkpoints(url, folders, "k_proj")
    with bad.publisher:
        bad.publish(3)
        with pytest.raises(LayoutError, match="k_proj"):
            mx_plugins.vllm.update(llm)
    assert_serves(llm, folders, 2)

    good = Checkpoints(url, folders)
    with good.publisher:
        good.publish(1)
        fire.touch()
        with pytest.raises(MxError, match="on fire"):
            mx_plugins.vllm.update(llm)
        with pytest.raises(MxError, match="mixed"):
            assert_serves(llm, folders, 1)
        fire.unlink()
        mx_plugins.vllm.update(llm)
    assert_serves(llm, folders, 1)


@pytest.mark.parametrize("prefetch", ["host", "off"])
def test_publish_to_host_free_the_trainer_then_update(ranks, url, folders, tmp_path, prefetch):
    ranks.run(1, share_a_device, url, folders, tmp_path / "fire", prefetch)


def take_deltas(url, folders, fire):
    from vllm import LLM

    from mx_plugins.serving.changes import ChangedValues

    def scores():
        (result,) = llm.generate({"prompt_token_ids": PROMPT}, sampling(), use_tqdm=False)
        return [entry.logprob for each in result.outputs[0].logprobs for entry in each.values()]

    os.environ["FAIL_SWAPS"] = str(fire)
    sparse = []
    write = ChangedValues.write
    ChangedValues.write = lambda self: sparse.append(write(self)) or sparse[-1]
    state = weights_of(folders[0])
    goal = weights_of(folders[1])
    nbytes = sum(tensor.nbytes for tensor in state.values())
    with publisher(url, deltas="on") as trainer:
        trainer.bind(state)
        trainer.publish(0).wait()
        llm = LLM(**arguments(url, folders))
        for step in range(1, 17):  # Each replaces a sixteenth of the values.
            for name, tensor in state.items():
                tensor.view(-1)[step - 1 :: 16] = goal[name].view(-1)[step - 1 :: 16]
            trainer.publish(step).wait()
            if step == 8:
                llm.sleep(level=2)
                llm.wake_up()
            assert mx_plugins.vllm.update(llm).bytes_read < nbytes / 4
        assert sparse == [True] * 16
        assert_serves(llm, folders, 16)
        from_deltas = scores()
        llm.sleep(level=2)
        llm.wake_up()
        mx_plugins.vllm.update(llm)  # From the prefetched copy, whole.
        assert scores() == from_deltas


def test_deltas_alone_turn_one_model_into_another_across_a_deep_sleep(ranks, url, folders, tmp_path):
    ranks.run(1, take_deltas, url, folders, tmp_path / "fire")


def update_on_each_rank(url, folders, fire):
    from vllm import LLM

    os.environ["FAIL_SWAPS"] = str(fire)
    dist.init_process_group("gloo")
    trainer = Checkpoints(url, folders)
    with trainer.publisher:
        trainer.publish(0)
        llm = LLM(**arguments(url, folders), tensor_parallel_size=2, distributed_executor_backend="external_launcher")
        trainer.publish(1)
        update = mx_plugins.vllm.update(llm)
        with pytest.raises(WaitTimeout):
            mx_plugins.vllm.update(llm, min_step=2, timeout=0.1 * (1 + dist.get_rank()))
    assert_serves(llm, folders, 1)
    return update.version_id


def test_ranks_of_one_script_take_the_same_version(ranks, url, folders, tmp_path):
    assert len(set(ranks.run(2, update_on_each_rank, url, folders, tmp_path / "fire"))) == 1


def update_when_told(url, folders, fire):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    async def use(engine):
        for step in (0, 1):
            async for result in engine.generate({"prompt_token_ids": PROMPT}, sampling(), str(step)):
                last = result
            assert_from_step(last, folders, step)
            assert (await mx_plugins.vllm.update_async(engine)).step == 1
        with pytest.raises(ConfigError, match="update_async"):
            mx_plugins.vllm.update(engine)

    os.environ.update(FAIL_SWAPS=str(fire), VLLM_ENABLE_V1_MULTIPROCESSING="1")
    trainer = Checkpoints(url, folders)
    with trainer.publisher:
        trainer.publish(0)
        options = arguments(url, folders, follow="no") | {"distributed_executor_backend": "mp"}
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**options))
        try:
            trainer.publish(1)
            asyncio.run(use(engine))
        finally:
            engine.shutdown()


def test_an_async_engine_that_does_not_follow_moves_only_when_told(ranks, url, folders, tmp_path):
    ranks.run(1, update_when_told, url, folders, tmp_path / "fire")
