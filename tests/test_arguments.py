"""Arguments as people type them, and the hints for those that they mistype."""

import math
from contextlib import suppress
from datetime import timedelta
from enum import StrEnum
from typing import Literal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mx_plugins import ConfigError
from mx_plugins.arguments import Address, MinStep, Seconds, Step, Texts, Timeout, clean
from mx_plugins.errors import suggestion

Mode = Literal["keep", "in_place", "none"]
KINDS = [bool, str, Mode, Address, MinStep, Seconds, Step, Texts, Timeout]


@pytest.mark.parametrize(
    ("kind", "spellings", "meant"),
    [
        (Step, [5, " 5 ", "05", "+5", "5.0", 5.0, np.int32(5), np.uint8(5), torch.tensor(5), torch.tensor([5.0])], 5),
        (Step, ["1_000", "1e3"], 1000),
        (MinStep, [-1, "-1"], -1),
        (Seconds, [".5", np.float32(0.5), torch.tensor(0.5).bfloat16(), timedelta(milliseconds=500)], 0.5),
        (Seconds, [0, "0"], 0.0),
        (Seconds | None, ["inf", math.inf], math.inf),
        (Seconds | None, [None, "none", "NULL", " None "], None),
        (Address | None, ["none"], None),
        (str | None, ["none", np.str_("none")], "none"),
        (Mode | None, ["None"], "none"),
        (Mode, ["KEEP", " keep", StrEnum("Modes", ["KEEP"]).KEEP], "keep"),
        (Mode, ["In-Place", "in place"], "in_place"),
        (bool, ["yes", "ON", "True", "1", 1, np.True_, torch.tensor(True)], True),
        (bool, ["no", "off", "FALSE", "0", 0, np.False_], False),
        (Texts, ["ab", ["ab"], {"ab"}, {"ab": 1}.keys(), np.array(["ab"])], ("ab",)),
    ],
)
def test_every_spelling_gives_the_same_plain_value(kind, spellings, meant):
    cleaned = [clean("x", spelling, kind) for spelling in spellings]
    assert [(type(value), value) for value in cleaned] == [(type(meant), meant)] * len(spellings)


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        (Step, [-1, 1.5, "1.5", True, np.True_, None, "none", "", 2**63, math.inf, torch.ones(2)], "a whole number"),
        (Seconds, [-1, math.nan, "nan", "5 minutes", True, 10**400], "a number of seconds"),
        (Timeout, [0, math.inf, None], "above 0"),
        (bool, ["maybe", 2, None, "", [True]], "true or false"),
        (Mode, ["abort", 1, None], "one of keep, in_place, none"),
        (Texts, [5, [5], None], "a list of strings"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(kind, values, expected):
    for value in values:
        with pytest.raises(ConfigError, match=f"^argument=.* is not valid: expected .*{expected}"):
            clean("argument", value, kind)


@given(st.sampled_from(KINDS), st.text() | st.floats() | st.integers() | st.binary() | st.lists(st.text()))
def test_any_value_is_cleaned_for_good_or_refused(kind, value):
    with suppress(ConfigError):
        cleaned = clean("x", value, kind | None)
        assert clean("x", cleaned, kind | None) == cleaned


@pytest.mark.parametrize(
    ("typed", "choice"),
    [
        ("enable", "enabled"),
        ("verfiy", "verify"),
        ("lag_steps", "max_lag_steps"),
        ("modelName", "model_name"),
        ("module.model.norm.weight", "model.norm.weight"),
        ("layers.3.mlp.up_proj.weigth", "model.layers.3.mlp.up_proj.weight"),
        ("llama3_8b_pretrain", "llama3_8b_pretrain_config"),
    ],
)
def test_a_slip_gets_a_hint(typed, choice):
    assert suggestion(typed, ["other", choice]) == f"; did you mean {choice!r}?"


@pytest.mark.parametrize(
    "pair",
    [
        ("ignore", "raise"),
        ("no_raise", "raise"),
        ("discontinue", "continue"),
        ("disabled", "enabled"),
        ("no_verify", "verify"),
        ("noverify", "verify"),
        ("skip_audit", "audit"),
        ("audit_off", "audit"),
        ("no_checkpoint", "on_checkpoint"),
        ("min_lag_steps", "max_lag_steps"),
        ("out_of_place", "in_place"),
        ("async", "sync"),
        ("bfloat16", "float16"),
        ("encoder.norm.weight", "decoder.norm.weight"),
        ("mlp.up_proj.weight", "mlp.down_proj.weight"),
        ("attn.q_proj.weight", "attn.k_proj.weight"),
        ("layers.1.weight", "layers.11.weight"),
        ("proj.weight_scale", "proj.weight_scale_inv"),
        ("llama3_8b_pretrain_config", "llama3_70b_pretrain_config"),
        ("llama3_8b_pretrain_config", "llama3_8b_sft_config"),
    ],
)
def test_an_opposite_or_a_sibling_is_never_suggested(pair):
    assert suggestion(pair[0], [pair[1]]) == suggestion(pair[1], [pair[0]]) == ""
