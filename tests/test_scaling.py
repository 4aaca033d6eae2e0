"""Each scaling rule against its published formula, in plain floats, and against transformers."""

import dataclasses
import math
import pickle

import pytest
import torch

from torch_rope.scaling import NTK, DynamicNTK, LengthDependent, Linear, Llama3, LongRoPE, Proportional, YaRN

DIM, THETA, ORIGINAL = 64, 50_000.0, 2048
PAIRS = range(DIM // 2)
SHORT, LONG = [1 + pair / 100 for pair in PAIRS], [1.0 + pair for pair in PAIRS]


def plain(theta=THETA):
    return [theta ** (-2 * pair / DIM) for pair in PAIRS]


def scaled(rule, length=None):
    frequencies = torch.tensor(plain(), dtype=torch.float64)
    if length is None or not isinstance(rule, LengthDependent):
        return rule.scale(frequencies, THETA).tolist()
    return rule.scale_at(frequencies, THETA, torch.tensor([float(length)], dtype=torch.float64)).tolist()


def exactly(expected):
    return pytest.approx(expected, rel=1e-13, abs=0)


def test_linear():
    assert scaled(Linear(4.0)) == exactly([frequency / 4 for frequency in plain()])


def test_ntk_raises_theta():
    assert scaled(NTK(8.0)) == exactly(plain(THETA * 8 ** (DIM / (DIM - 2))))


@pytest.mark.parametrize("length", [1, ORIGINAL, ORIGINAL + 1, 10**6])
def test_dynamic_ntk(length):
    stretch = max(1, 4 * length / ORIGINAL - 3)
    assert scaled(DynamicNTK(4.0, ORIGINAL), length) == exactly(plain(THETA * stretch ** (DIM / (DIM - 2))))


@pytest.mark.parametrize("truncate", [True, False])
def test_yarn(truncate):
    low, high = (DIM * math.log(ORIGINAL / (math.tau * turns)) / (2 * math.log(THETA)) for turns in (32, 1))
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    ramp = [min(1, max(0, (pair - low) / (high - low))) for pair in PAIRS]
    expected = [frequency * (1 - share + share / 8) for frequency, share in zip(plain(), ramp, strict=True)]
    assert scaled(YaRN(8.0, ORIGINAL, truncate=truncate)) == exactly(expected)


@pytest.mark.parametrize(
    ("options", "table", "softmax"),
    [
        ({}, 1.3688879454, 1.0),
        ({"attention_factor": 0.5}, 0.5, 1.0),
        ({"mscale": 1.0, "mscale_all_dim": 1.0}, 1.0, 1.8738542071),
        ({"mscale": 1.0, "mscale_all_dim": 1.0, "scale_softmax": False}, 1.0, 1.0),
    ],
)
def test_yarn_factors(options, table, softmax):
    rule = YaRN(40.0, ORIGINAL, **options)
    assert (rule.table_factor(), rule.softmax_factor()) == pytest.approx((table, softmax))


def test_llama3():
    def by_wavelength(frequency):
        wavelength = math.tau / frequency
        if wavelength < ORIGINAL / 4:
            return frequency
        if wavelength > ORIGINAL:
            return frequency / 8
        smooth = (ORIGINAL / wavelength - 1) / 3
        return (1 - smooth) * frequency / 8 + smooth * frequency

    assert scaled(Llama3(8.0, ORIGINAL)) == exactly([by_wavelength(frequency) for frequency in plain()])


def test_llama3_without_a_band_is_a_step():
    expected = [frequency / (8 if math.tau / frequency > ORIGINAL else 1) for frequency in plain()]
    assert scaled(Llama3(8.0, ORIGINAL, high_freq_factor=1.0)) == exactly(expected)


@pytest.mark.parametrize(("length", "divisors"), [(None, SHORT), (ORIGINAL, SHORT), (ORIGINAL + 1, LONG)])
def test_longrope(length, divisors):
    rule = LongRoPE(SHORT, LONG, ORIGINAL, factor=32.0)
    assert scaled(rule, length) == exactly(
        [f / divisor for f, divisor in zip(plain(), divisors, strict=True)]
    )
    assert rule.table_factor() == exactly(math.sqrt(1 + 5 / 11))


def test_proportional():
    assert scaled(Proportional(0.25, 2.0)) == exactly([frequency / 2 for frequency in plain()[:8]] + [0] * 24)


BASE = {"factor": 8.0, "original_max_position_embeddings": ORIGINAL}
IN_TRANSFORMERS = [
    (Linear(8.0), {"rope_type": "linear", "factor": 8.0}),
    (DynamicNTK(8.0, ORIGINAL), {"rope_type": "dynamic", "factor": 8.0}),
    (YaRN(8.0, ORIGINAL), {"rope_type": "yarn", **BASE}),
    (
        YaRN(8.0, ORIGINAL, beta_fast=16.0, beta_slow=1e-4, truncate=False, mscale=0.7, mscale_all_dim=0.3),
        {"rope_type": "yarn", **BASE, "beta_fast": 16.0, "beta_slow": 1e-4, "truncate": False}
        | {"mscale": 0.7, "mscale_all_dim": 0.3},
    ),
    (Llama3(8.0, ORIGINAL), {"rope_type": "llama3", **BASE, "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
    (
        LongRoPE(SHORT, LONG, ORIGINAL, factor=8.0),
        {"rope_type": "longrope", **BASE, "short_factor": SHORT, "long_factor": LONG},
    ),
    (Proportional(0.3), {"rope_type": "proportional", "partial_rotary_factor": 0.3}),
]
RULES = [rule for rule, _ in IN_TRANSFORMERS] + [NTK(8.0)]


@pytest.mark.parametrize("length", [100, 5000])
@pytest.mark.parametrize(("rule", "parameters"), IN_TRANSFORMERS)
def test_agrees_with_transformers(rule, parameters, length):
    transformers = pytest.importorskip("transformers")
    if parameters["rope_type"] not in transformers.ROPE_INIT_FUNCTIONS:
        pytest.skip(f"transformers {transformers.__version__} lacks this rule")
    config = transformers.LlamaConfig(
        head_dim=DIM, max_position_embeddings=ORIGINAL, rope_theta=THETA, rope_scaling=dict(parameters)
    )
    frequencies, factor = transformers.ROPE_INIT_FUNCTIONS[parameters["rope_type"]](
        config, "cpu", seq_len=length
    )
    assert scaled(rule, length) == pytest.approx(frequencies.tolist(), rel=1e-5, abs=0)
    assert rule.table_factor() == pytest.approx(factor)


@pytest.mark.parametrize("rule", RULES)
def test_rules_are_values(rule):
    assert {pickle.loads(pickle.dumps(rule))} == {rule}
    with pytest.raises(dataclasses.FrozenInstanceError):
        rule.factor = 2.0


@pytest.mark.parametrize("rule", RULES)
def test_turning_the_other_way_scales_alike(rule):
    frequencies = torch.tensor(plain(), dtype=torch.float64)
    assert torch.equal(rule.scale(-frequencies, THETA), -rule.scale(frequencies, THETA))


@pytest.mark.parametrize("rule", [rule for rule in RULES if isinstance(rule, LengthDependent)])
def test_each_row_has_its_own_length(rule):
    lengths = [10, ORIGINAL, 9000]
    rows = rule.scale_at(
        torch.tensor(plain(), dtype=torch.float64), THETA, torch.tensor(lengths).double()[:, None]
    )
    for row, length in zip(rows.tolist(), lengths, strict=True):
        assert row == exactly(scaled(rule, rule.representative(length)))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Linear(0), "factor=0"),
        (lambda: NTK(math.nan), "factor=nan"),
        (lambda: DynamicNTK(2.0, 0), "original_length=0"),
        (lambda: YaRN(2.0, 64, beta_fast=0.5), "beta_fast=0.5"),
        (lambda: Llama3(2.0, high_freq_factor=0.5), "high_freq_factor=0.5"),
        (lambda: LongRoPE([1.0], [-1.0], 64), "long_factor=-1"),
        (lambda: scaled(LongRoPE([1.0], [1.0], 64)), "one per pair"),
        (lambda: Proportional(1.5), "fraction=1.5"),
    ],
)
def test_bad_settings_name_themselves(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
