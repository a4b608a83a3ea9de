"""Seeded Monte Carlo of every test's error rates. Run with ``-s`` to see the measured rates.

Each bound is a promise, with room for the simulation's own error where the promise is nominal.
"""

import functools

import numpy as np
import pytest
import torch
from scipy import signal

from polgrad import diagnostics


def rate(name, outcomes):
    outcomes = list(outcomes)
    print(f"\n{name}: {np.mean(outcomes):.1%} of {len(outcomes)}", end="")
    return np.mean(outcomes)


def noise(memory, runs, steps=200, seed=0):
    """Stationary AR(1) series with a standard deviation of 1."""
    shocks = np.random.default_rng(seed).standard_normal((runs, steps + 100))
    return signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], shocks)[:, 100:]


def first_alarm(series):
    monitor = diagnostics.EntropyMonitor()
    return next((t for t, x in enumerate(series) if monitor.update(x).alarm), None)


@pytest.mark.parametrize(
    ("memory", "jitter", "bound"), [(0, 0, 0.06), (0.5, 0, 0.06), (0.9, 0, 0.07), (0.9, 1, 0.08)]
)
def test_a_level_entropy_rarely_raises_the_alarm_or_excludes_a_zero_slope(memory, jitter, bound):
    series = 2 + noise(memory, 1000) + jitter * noise(0, 1000, seed=1)
    trends = [diagnostics.entropy_trend(x) for x in series]
    name = f"memory {memory}, jitter {jitter}"
    assert 0.01 < rate(f"trend, {name}", (t.alarm for t in trends)) <= bound
    misses = (not t.slope_low <= 0 <= t.slope_high for t in trends)
    assert 0.01 < rate(f"slope interval, {name}", misses) <= bound


@pytest.mark.parametrize("steps", [20, 50])
@pytest.mark.parametrize("memory", [0, 0.9])
def test_a_short_series_stays_near_the_level(steps, memory):
    alarms = (diagnostics.entropy_trend(x).alarm for x in noise(memory, 500, steps))
    assert rate(f"trend, {steps} steps, memory {memory}", alarms) <= 0.09


@pytest.mark.parametrize("at", [50, 100, 150])
def test_a_drop_of_two_deviations_is_found_and_placed(at):
    series = noise(0.5, 200) - 2 * (np.arange(200) >= at)
    trends = [diagnostics.entropy_trend(x) for x in series]
    assert rate(f"power, drop at {at}", (t.alarm for t in trends)) >= 0.95
    assert np.median([abs(t.changepoint - at) for t in trends if t.alarm]) <= 2


@pytest.mark.parametrize("memory", [0, 0.5, 0.9])
def test_the_monitor_keeps_its_level_when_asked_after_every_step(memory):
    alarms = (first_alarm(x) is not None for x in noise(memory, 200))
    assert rate(f"monitor, memory {memory}", alarms) <= 0.05


def test_the_monitor_finds_a_drop_after_it_happens():
    series = noise(0.5, 60) - 3 * (np.arange(200) >= 100)
    assert rate("monitor's power", ((first_alarm(x) or 0) >= 100 for x in series)) >= 0.9


def test_a_steady_fall_in_a_short_run_is_not_taken_for_memory():
    fall = 0.6 - 0.2 * np.tanh((np.arange(60) - 22) / 18)
    series = fall + 0.01 * noise(0, 100, 60)
    assert rate("power, steady fall", (diagnostics.entropy_trend(x).alarm for x in series)) >= 0.95


def length_alarms(runs, groups, size, *, slope=0.0, binary=False, labelled=True, within=True):
    """Prompts differ in typical length and, independently, in typical reward."""
    rng, rows = np.random.default_rng(0), groups * size
    for _ in range(runs):
        typical, level = (rng.standard_normal(groups).repeat(size) for _ in range(2))
        lengths = np.exp(3 + 0.5 * typical + 0.3 * rng.standard_normal(rows)).round()
        rewards = level + slope * lengths + rng.standard_normal(rows) * lengths / 20
        if binary:
            rewards = 2 * level + rng.standard_normal(rows) > 0
        mask = torch.arange(lengths.max()) < torch.from_numpy(lengths)[:, None]
        given = {"group_size": size, "within": within} if labelled else {}
        yield diagnostics.length_bias(torch.from_numpy(rewards), response_mask=mask, **given).alarm


@pytest.mark.parametrize(
    ("groups", "size", "options"),
    [
        (32, 8, {}),
        (8, 8, {}),
        (32, 8, {"binary": True}),
        (8, 8, {"binary": True}),
        (32, 8, {"within": False}),
        (8, 8, {"within": False}),
        (200, 1, {"labelled": False}),
    ],
    ids=str,
)
def test_a_reward_blind_to_length_rarely_raises_the_alarm(groups, size, options):
    alarms = length_alarms(1500, groups, size, **options)
    assert rate(f"length, {groups} x {size}, {options}", alarms) <= 0.07


def test_the_length_test_needs_its_groups_and_has_power_with_them():
    assert rate("length, groups withheld", length_alarms(300, 32, 8, labelled=False)) > 0.1
    assert rate("length's power", length_alarms(300, 32, 8, slope=0.1)) > 0.9


@functools.cache
def engine_draws(runs, rows):
    """Three sets of normal logits and a uniform for each token, with the vocabulary first."""
    generator, normal, uniform = torch.Generator().manual_seed(0), [], []
    for _ in range(runs):
        normal.append(torch.randn(3, rows, 32, 8, generator=generator).movedim(-1, 1))
        uniform.append(torch.rand(rows, 32, generator=generator))
    return [x.contiguous() for x in normal], uniform


def engine_alarms(runs, *, engine=0.0, trainer=0.0, temperature=1.0, top_k=8, rows=32, scale=2):
    """Both programs add noise of their own to shared logits, and the engine draws the tokens."""
    mask = torch.ones(rows, 32)
    for (base, a, b), uniform in zip(*engine_draws(runs, rows)):
        drawn_by = (scale * base + engine * a) / temperature
        if top_k < 8:
            drawn_by[drawn_by < drawn_by.topk(top_k, 0).values[-1]] = -torch.inf
        tokens = (drawn_by.softmax(0).cumsum(0)[:-1] < uniform).sum(0, keepdim=True)
        old, rollout = (
            x.log_softmax(0).gather(0, tokens)[0] for x in (scale * base + trainer * b, drawn_by)
        )
        yield diagnostics.mismatch(old, rollout_logprobs=rollout, response_mask=mask).alarm


@pytest.mark.parametrize(
    "options",
    [
        {"engine": 0.02, "trainer": 0.02},
        {"engine": 0.5, "trainer": 0.5},
        {"engine": 0.1},
        {"trainer": 0.1},
        {"engine": 0.1, "scale": 0},
        {"engine": 0.1, "scale": 0.15},
        {"engine": 0.1, "trainer": 0.1, "rows": 4},
    ],
    ids=str,
)
def test_noise_between_the_programs_is_rarely_called_systematic(options):
    assert rate(f"mismatch, {options}", engine_alarms(400, **options)) <= 0.05


def test_a_gap_shared_by_a_group_counts_once():
    generator, mask = torch.Generator().manual_seed(0), torch.ones(64, 16)
    gaps = 0.05 * torch.randn(400, 8, 1, generator=generator).repeat_interleave(8, 1)
    middle = -3 * torch.rand(64, 16, generator=generator) - 0.2

    def alarms(**groups):
        for gap in gaps:
            given = {"rollout_logprobs": middle - gap / 2, "response_mask": mask, **groups}
            yield diagnostics.mismatch(middle + gap / 2, **given).alarm

    assert rate("mismatch, shared by groups", alarms(group_size=8)) <= 0.05
    assert rate("mismatch, groups withheld", alarms()) > 0.2


@pytest.mark.parametrize(
    "fault",
    [{"temperature": 0.95}, {"temperature": 1.05}, {"temperature": 0.5}, {"top_k": 4}],
    ids=str,
)
def test_a_sampling_setting_is_called_systematic(fault):
    alarms = engine_alarms(100, engine=0.02, trainer=0.02, **fault)
    assert rate(f"mismatch's power, {fault}", alarms) >= 0.95


@pytest.mark.parametrize(("rows", "spread"), [(8, 0.5), (64, 2.0), (4096, 1.5)])
def test_the_ess_reference_holds_at_the_real_size(rows, spread):
    generator, inside = torch.Generator().manual_seed(0), []
    for n in range(rows, rows + 8):  # each size has simulated draws of its own
        for d in spread * torch.randn(25, n, 1, generator=generator):
            result = diagnostics.ess(d, old_logprobs=0 * d, response_mask=torch.ones(n, 1))
            inside.append(result.reference_low <= result.share <= result.reference_high)
    assert 0.9 <= rate(f"ESS reference's coverage, {rows} rows", inside) <= 0.99
