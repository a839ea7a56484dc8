import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mx_plugins import ConfigError, PublishConfig, Publisher, Subscriber
from mx_plugins.protocol.address import named_server, parse_address


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"every_n_step": 2}, "unknown setting 'every_n_step'; did you mean 'every_n_steps'"),
        ({"every_n_steps": "often"}, "every_n_steps='often'"),
        ({"every_n_steps": -1}, "every_n_steps=-1"),
        ({"every_n_steps": True}, "every_n_steps=True"),
        ({"every_n_steps": 1.5}, "every_n_steps=1.5"),
        ({"enabled": "maybe"}, "enabled='maybe'"),
        ({"staging": "inplace"}, "staging='inplace'.*did you mean 'in_place'"),
        ({"dtype": "int8"}, "dtype='int8'.*bfloat16"),
        ({"buffers": 0}, "buffers=0"),
        ({"timeout": float("nan")}, "timeout=nan"),
        ({"model_name": " "}, "model_name"),
        ({"server_url": "localhost"}, "server_url must be host:port"),
        ({"max_lag_steps": 0, "every_n_steps": 2}, "never publishes"),
        ({"max_lag_steps": 3, "every_n_steps": 0}, "never publishes"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        PublishConfig(**settings)


def test_settings_as_people_type_them():
    typed = PublishConfig(
        model_name=" policy ",
        every_n_steps="2",
        on_checkpoint="True",
        staging="In-Place",
        dtype=torch.bfloat16,
        timeout=5,
    )
    assert typed == PublishConfig(
        model_name="policy", every_n_steps=2, on_checkpoint=True, staging="in_place", dtype="bfloat16", timeout=5.0
    )
    assert PublishConfig(dtype="BF16").dtype == "bfloat16"


def test_a_field_assigned_later_is_checked_too():
    config = PublishConfig(model_name="m")
    config.buffers = "two"
    with pytest.raises(ConfigError, match="buffers"):
        Publisher(config)


@pytest.mark.parametrize(
    "text", ["host", "host:", ":80", "host:http", "host:0", "host:65536", "a:1/b", "a:1,b:2", "::1:80", "a b:1", 80]
)
def test_an_address_must_be_host_and_port(text):
    with pytest.raises(ConfigError, match="server_url must be host:port"):
        Subscriber("m", text)


@given(
    st.from_regex(r"[a-z][a-z0-9.-]{0,12}", fullmatch=True) | st.ip_addresses(v=6).map("[{}]".format),
    st.integers(1, 65535),
    st.sampled_from(["{}", " {}\n", "http://{}", "http://{}/", "grpc://{}"]),
)
def test_every_spelling_of_an_address_is_the_same(host, port, form):
    assert parse_address(form.format(f"{host}:{port}"), "x") == f"{host}:{port}"


@given(st.text(":/[]@.a1 #", max_size=12))
def test_any_text_is_an_address_or_a_config_error(text):
    with suppress(ConfigError):
        address = parse_address(text, "x")
        assert parse_address(address, "x") == address


def test_modelexpress_variables_name_the_server_in_its_order(monkeypatch):
    assert named_server(None) is None
    monkeypatch.setenv("MX_SERVER_ADDRESS", "b:2")
    assert named_server(None) == "b:2"
    monkeypatch.setenv("MODEL_EXPRESS_URL", "http://a:1")
    assert (named_server(None), named_server("c:3")) == ("a:1", "c:3")


def test_a_disabled_publisher_loads_no_nixl_and_starts_no_thread():
    script = """
import sys, threading, torch
from mx_plugins import PublishConfig, Publisher
with Publisher(PublishConfig(enabled=False)) as publisher:
    assert publisher.bind({"w": torch.ones(2)}) is None
    publication = publisher.publish(1)
    publication.wait(), publication.release()
    assert publication.version_id is None and threading.active_count() == 1
assert not [name for name in sys.modules if name.startswith("nixl")]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
