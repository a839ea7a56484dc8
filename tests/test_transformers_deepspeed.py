"""`PublishCallback` under the real DeepSpeed, on CPU ranks."""

import sys
from pathlib import Path

import pytest
from support import follow_job, on_policy
from trainer_jobs import assert_saved, make_trainer, save_base, train_off_and_on

from mx_plugins import LayoutError
from mx_plugins.testing.launch import RankLauncher
from mx_plugins.transformers import PublishCallback

pytestmark = pytest.mark.slow

AUTOMATIC = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
ZERO_1 = AUTOMATIC | {"zero_optimization": {"stage": 1}}


@pytest.fixture(scope="module")
def ranks():
    overlay = Path(sys.prefix, "deepspeed-0.19.8")
    if not overlay.is_dir():
        pytest.skip("DeepSpeed is not installed; scripts/test installs it")
    with RankLauncher(
        "deepspeed", __name__, "transformers.models.llama.modeling_llama", path=[str(overlay)]
    ) as launcher:
        yield launcher


def over_gloo(function, *args):
    """DeepSpeed would first compile collectives of its own."""
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    return function(*args)


def test_zero_2_publishes_what_the_trainer_saves(ranks, url, tmp_path):
    save_base(tmp_path, dtype="bfloat16")
    config = AUTOMATIC | {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
    options = {"deepspeed": config, "bf16": True, "gradient_accumulation_steps": 2}
    training = ranks.start(2, over_gloo, train_off_and_on, tmp_path, on_policy(url), options)
    assert_saved(follow_job(training, url), tmp_path, [0, 1, 2, 3])
    for off, on, classes in training.result():
        assert off == on and len(on) == 3
        assert "DeepSpeedEngine" in classes


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"zero_optimization": {"stage": 3}}, "DeepSpeed ZeRO-3"),
        ({"tensor_parallel": {"autotp_size": 2}}, "DeepSpeed's tensor parallelism"),
        ({"expert_parallel": {"enabled": True, "autoep_size": 2}}, "DeepSpeed's expert parallelism"),
    ],
)
def test_what_splits_the_weights_is_refused_as_the_trainer_is_made(ranks, url, tmp_path, config, name):
    save_base(tmp_path)
    ranks.run(2, over_gloo, refuse_to_make, tmp_path, url, config, name)


def refuse_to_make(folder, url, config, name):
    with pytest.raises(LayoutError, match=name):
        make_trainer(folder, PublishCallback(**on_policy(url)), deepspeed=ZERO_1 | config)


def test_a_callback_that_is_added_later_refuses_zero_3_before_the_first_step(ranks, url, tmp_path):
    save_base(tmp_path)
    assert ranks.run(2, over_gloo, refuse_to_train, tmp_path, url) == [0, 0]


def refuse_to_train(folder, url):
    trainer = make_trainer(folder, deepspeed=AUTOMATIC | {"zero_optimization": {"stage": 3}})
    trainer.add_callback(PublishCallback(**on_policy(url)))
    with pytest.raises(LayoutError, match="DeepSpeed ZeRO-3"):
        trainer.train()
    return trainer.state.global_step
