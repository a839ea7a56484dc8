"""Versions as streams of whole tensors, in buckets."""

import os
import shutil
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
import torch
from support import assert_same, publisher

from mx_plugins import ConfigError, WaitTimeout
from mx_plugins.subscribe.stream import Streamer


def streamer(url, **options):
    return closing(
        Streamer("m", url, **{"timeout": 20, "bucket_bytes": 150_000, "device": torch.device("cpu")} | options)
    )


def read(streamer, *args, **options):
    stream = streamer.start(*args, **options)
    return {name: view.clone() for bucket in iter(stream.next_bucket, {}) for name, view in bucket.items()}


@contextmanager
def training(url, **settings):
    """Yields the weights, and a function that publishes a step and returns the bytes that deltas had saved by then."""
    state = {f"w{number}": torch.randn(128, 256).bfloat16() for number in range(7)}
    with publisher(url, rollout_tp=2, **settings) as trainer:
        trainer.bind(state, row_parallel=["w1", "w4"])  # These arrive in narrow rows.

        def step(number):
            for tensor in state.values():
                tensor.view(-1)[number::100] += 1
            trainer.publish(number).wait()
            return trainer.stats.bytes_saved

        yield state, step


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("bucket_bytes", [0, 5000, 1 << 31])
def test_every_kind_of_tensor_comes_through_and_so_does_a_new_layout(url, bucket_bytes, device):
    large = torch.randn(100, 100)
    kinds = {"a": torch.empty(0, 3), "head": large, "count": torch.tensor(7), "mask": torch.rand(5) > 0.5, "z": large}
    with streamer(url, bucket_bytes=bucket_bytes, device=torch.device(device)) as reader:
        for state in (kinds, {"other": torch.randn(3, 3).half()}):
            with publisher(url) as trainer:
                trainer.bind(state)
                trainer.publish(1)
                assert_same(read(reader, 1), state)


def test_a_bucket_lasts_until_the_next_is_asked_for_and_all_are_of_one_version(url):
    with training(url) as (state, step), streamer(url) as reader:
        step(0)
        first = {name: tensor.clone() for name, tensor in state.items()}
        stream = reader.start()
        got = {}
        for number, bucket in enumerate(iter(stream.next_bucket, {})):
            step(number + 1)  # The reader has time to run ahead, and the trainer to overwrite.
            got |= {name: view.clone() for name, view in bucket.items()}
            assert sum(view.nbytes for view in bucket.values()) <= 150_000
        assert_same(got, first)


def spill_files(folder):
    paths = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    return [path for path in paths if os.path.realpath(path).startswith(f"{folder}/")]


def test_deltas_patch_the_file_and_a_damaged_one_only_costs_a_full_read(url, tmp_path):
    with training(url, deltas="on") as (state, step), streamer(url, delta_dir=str(tmp_path)) as reader:
        nbytes = sum(tensor.nbytes for tensor in state.values())
        saved = []
        for number in range(5):
            saved.append(step(number))
            if number == 2:
                with open(*spill_files(tmp_path), "r+b") as file:
                    file.write(b"\xff" * nbytes)
            assert_same(read(reader, number), state)
        assert saved[2] > 0.9 * nbytes and saved[4] - saved[3] > 0.9 * nbytes
        assert not os.listdir(tmp_path)
    assert not spill_files(tmp_path)


def test_nothing_is_written_unless_deltas_pay(url, tmp_path):
    with training(url) as (state, step), streamer(url, delta_dir=str(tmp_path)) as reader:
        for number in range(3):
            step(number)
            assert_same(read(reader, number), state)
            assert not spill_files(tmp_path)


def test_a_full_disk_is_warned_of_once(url, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000))
    with training(url, deltas="on") as (state, step), streamer(url, delta_dir=str(tmp_path)) as reader:
        for number in range(3):
            assert step(number) == 0
            assert_same(read(reader, number), state)
    assert len([message for message in caplog.messages if "Name another folder as delta_dir" in message]) == 1


def test_a_missing_delta_dir_is_named(url, tmp_path):
    with pytest.raises(ConfigError, match=r"delta_dir must be a folder .*absent"):
        streamer(url, delta_dir=str(tmp_path / "absent"))


def test_a_stuck_or_absent_consumer_does_not_stop_later_streams(url):
    with training(url) as (state, step), streamer(url, timeout=1) as reader:
        step(0)
        stream = reader.start()
        stream.next_bucket()
        time.sleep(1.5)
        with pytest.raises(WaitTimeout, match="consumer"):
            list(iter(stream.next_bucket, {}))
        reader.start().next_bucket()
        step(1)
        assert_same(read(reader, 1), state)
        with pytest.raises(WaitTimeout, match="a newer version"):
            read(reader, after=2)
