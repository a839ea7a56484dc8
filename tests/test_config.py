import ast
import inspect
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields
from itertools import pairwise
from pathlib import Path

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
        ({"timeout": "inf"}, "timeout='inf'.*at most 1000000"),
        ({"timeout": 0}, "timeout=0.*above 0"),
        ({"timeout": "none"}, "timeout='none'"),
        ({"max_lag_steps": ""}, "max_lag_steps=''"),
        ({"on_error": "ignore"}, "expected one of continue, raise$"),
        ({"disabled": True}, "unknown setting 'disabled'; the settings are enabled, model_name"),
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
    assert PublishConfig(dtype="auto").dtype is None


def test_none_unsets_a_setting_but_is_a_name_like_any_other():
    config = PublishConfig(model_name="None", server_url="none", dtype="None", max_lag_steps="null")
    assert config == PublishConfig(model_name="None") and config.model_name == "None"


def test_a_setting_without_its_name_is_shown_with_it():
    with pytest.raises(ConfigError, match=r"PublishConfig\(model_name='x'\)"):
        PublishConfig("x")


def test_the_settings_page_says_what_the_fields_say():
    body = ast.parse(inspect.getsource(PublishConfig)).body[0].body
    meanings = [" ".join(text.value.value.split()) for field, text in pairwise(body) if type(field) is ast.AnnAssign]
    page = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    table = re.sub(r"\[(.*?)]\(.*?\)", r"\1", page.partition("\n## ")[0])
    rows = re.findall(r"^\| `(\w+)` \| `?(.*?)`? \| (.*) \|$", table, re.MULTILINE)
    defaults = [(field.name, str(field.default).lower().removesuffix(".0")) for field in fields(PublishConfig)]
    assert rows == [(*default, meaning) for default, meaning in zip(defaults, meanings, strict=True)]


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
