"""Both entropy tests on skewed, spiky and held series, and the monitor over a long run.

Run with ``-s`` to see the measured rates.
"""

import math
import pickle

import numpy as np
import pytest
from scipy import signal

from polgrad.diagnostics import EntropyMonitor, _monitor, entropy_trend

T = np.arange(200)


def remembered(shocks, memory):
    return signal.lfilter([math.sqrt(1 - memory**2)], [1, -memory], shocks)[100:]


def normal(rng, n, memory=0.0):
    return remembered(rng.standard_normal(n + 100), memory)


def level(rng, n, memory=0.0):
    return 2 + 0.1 * normal(rng, n, memory)


def bursts(rng, n, share, length):
    return np.convolve(rng.random(n) < share, np.ones(length))[:n]


def held(x, k):
    return x.repeat(k)[: len(x)]


LEVEL = {
    "lognormal": lambda rng, n: np.exp(normal(rng, n)),
    "skewed downwards": lambda rng, n: 5 - rng.exponential(size=n),
    "heavy tails": lambda rng, n: rng.standard_cauchy(n),
    "spikes": lambda rng, n: level(rng, n) + 50 * bursts(rng, n, 0.03, 1),
    "bursts": lambda rng, n: level(rng, n) - 1.5 * bursts(rng, n, 0.01, 4),
    "skewed, with memory": lambda rng, n: np.exp(normal(rng, n, 0.9)),
    "skewed shocks": lambda rng, n: remembered(rng.exponential(size=n + 100), 0.8),
    "held for 2": lambda rng, n: held(level(rng, n), 2),
    "held for 10": lambda rng, n: held(level(rng, n), 10).astype(np.float32),
    "held for 50": lambda rng, n: held(level(rng, n), 50),
    "held unevenly": lambda rng, n: held(level(rng, n), rng.geometric(0.1, n)),
    "held, few values": lambda rng, n: held(rng.choice([1.9, 2.0, 2.1], n), 5),
    "held and skewed": lambda rng, n: held(np.exp(normal(rng, n)), 8),
    "held, with memory": lambda rng, n: held(level(rng, n, 0.9), 4),
}


def watch(series):
    monitor = EntropyMonitor()
    return [monitor.update(x) for x in np.asarray(series, float).tolist()]


def share(name, outcomes):
    print(f"\n{name}: {np.mean(outcomes):.1%} of {len(outcomes)}", end="")
    return np.mean(outcomes)


@pytest.mark.parametrize("noise", LEVEL)
def test_one_look_keeps_its_level(noise):
    rng = np.random.default_rng(0)
    alarms = [entropy_trend(LEVEL[noise](rng, n)).alarm for n in [30, 60, 200, 400] * 30]
    assert share(f"trend, {noise}", alarms) <= 0.08


def test_the_monitor_keeps_its_level():
    rng = np.random.default_rng(0)
    alarms = np.array([[watch(x(rng, 120))[-1].alarm for _ in range(20)] for x in LEVEL.values()])
    assert share("monitor, untidy", alarms.ravel()) <= 0.05 and alarms.sum(1).max() <= 3


def test_a_long_held_run_is_judged_against_the_levels_that_it_has_had():
    # The last 500 steps alone are two plateaus, but the run has been at both levels before.
    earlier = np.tile([2.0, 1.0], 30).repeat(10)
    assert not watch([*earlier, *[2] * 500, *[1] * 40])[-1].alarm
    assert watch([*earlier, *[2] * 500, *[0.1] * 40])[-1].changepoint == 1100


SHAPES = {
    "early": T >= 20,
    "step": T >= 100,
    "late": T >= 180,
    "slope": T / 200,
    "decay": 1 - np.exp(-T / 25),
    "plunge": np.exp((T - 200) / 15),
}
NOISES = {
    "skewed": lambda rng, x: x + 0.05 * np.exp(normal(rng, 200)),
    "spiky": lambda rng, x: x + 0.1 * normal(rng, 200) + 1e3 * bursts(rng, 200, 0.02, 1),
    "memory": lambda rng, x: x + 0.1 * normal(rng, 200, 0.7),
    "held": lambda rng, x: (x + 0.05 * normal(rng, 200))[::4].repeat(4),
}


@pytest.mark.parametrize("noise", NOISES)
def test_both_tests_find_a_collapse_under_untidy_noise(noise):
    rng = np.random.default_rng(0)
    runs = [NOISES[noise](rng, 2 - 1.8 * shape) for shape in SHAPES.values() for _ in range(10)]
    for name, trends in (
        ("trend", map(entropy_trend, runs)),
        ("monitor", (watch(x)[-1] for x in runs[::3])),
    ):
        assert share(f"{name}'s power, {noise}", [t.alarm and t.shift < 0 for t in trends]) >= 0.95


def test_the_monitor_reports_a_plain_collapse_at_its_next_looks():
    rng = np.random.default_rng(0)
    runs = (normal(rng, 130, 0.5) - 6 * (T[:130] >= 120) for _ in range(20))
    assert share("monitor, within ten steps", [watch(x)[-1].alarm for x in runs]) >= 0.9


def test_a_small_drop_is_found_under_spikes():
    rng = np.random.default_rng(0)
    runs = (LEVEL["spikes"](rng, 200) - 0.1 * (T >= 100) for _ in range(60))
    assert share("power, one deviation, spikes", [entropy_trend(x).alarm for x in runs]) >= 0.9


RNG = np.random.default_rng(0)
STEPS = {
    "noiseless": ([2] * 50 + [1] * 50, 50, -1),
    "a last spike": ([2] * 50 + [1] * 49 + [9], 50, -1),
    "small": ([2] * 100 + [1.8] * 100, 100, -0.2),
    "early": ([2] * 5 + [1] * 95, 5, -1),
    "many spikes": (2.0 - (T >= 100) + 9 * (T % 12 == 5), 100, -1),
    "a vast spike": (level(RNG, 200) - (T >= 100) + 1e30 * (T == 150), 100, -1),
    "to a floor": (level(RNG, 200) * (T < 100), 100, -2),
    "held": (held(level(RNG, 200), 10) - (T >= 100), 100, -1),
    "held, to a floor": (held(level(RNG, 200), 10) * (T < 100), 100, -2),
    "held, four readings": (np.repeat([2.05, 1.95, 0.45, 0.55], 50), 100, -1.5),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_placed_and_measured(name):
    series, at, shift = STEPS[name]
    trends = watch(series)
    assert not trends[at].alarm
    for trend in (entropy_trend(series), trends[-1]):
        assert trend.alarm and (trend.changepoint, trend.recovery) == (at, None)
        assert trend.shift == pytest.approx(shift, rel=0.15) and trend.slope < 0
        assert str(trend).startswith("Entropy fell by")


def test_a_staircase_and_a_drift_finer_than_rounding_are_changes():
    assert entropy_trend(np.repeat([2, 1.5, 1, 0.5], 25)).alarm
    assert entropy_trend(np.linspace(2, 1.999, 5000)).alarm


@pytest.mark.parametrize("jitter", [0, 0.3])
def test_a_dip_that_recovers_raises_the_alarm(jitter):
    series = np.repeat([2, 0.1, 2], [80, 40, 80]) + jitter * normal(np.random.default_rng(0), 200)
    trend = entropy_trend(series)
    assert (trend.changepoint, trend.recovery) == pytest.approx((80, 120), abs=1 if jitter else 0)
    assert trend.shift == pytest.approx(-1.9, abs=0.15)
    assert f"came back around step {trend.recovery}" in str(trend)
    assert watch(series)[-1].changepoint == 80


@pytest.mark.parametrize("jitter", [0, 0.05])
@pytest.mark.parametrize("decay", [(2, 1.5), (3, 0.6), (1, 1.5)], ids=str)
def test_a_healthy_change_does_not_hide_a_later_collapse(decay, jitter):
    series = np.array([*np.linspace(*decay, 100), *[decay[1]] * 100, *[0.01] * 100])
    series += jitter * normal(np.random.default_rng(0), 300)
    series[[7, 150]] = np.nan
    trends = watch(series)
    alarms = [trend.alarm for trend in trends]
    assert alarms[100] and alarms == sorted(alarms)
    assert trends[-1].changepoint == 200
    assert trends[-1].shift == pytest.approx(0.01 - decay[1], abs=0.05)


def test_a_slip_after_a_collapse_does_not_take_over_the_report():
    assert watch(np.repeat([2, 0.02, 0.001], 100))[-1].changepoint == 100


def test_the_monitor_finds_a_drift_that_its_window_cannot_see():
    series = normal(np.random.default_rng(0), 3000) - np.linspace(0, 0.6, 3000)
    assert not any(entropy_trend(x, 0.001).alarm for x in series.reshape(-1, 500))
    trend = watch(series)[-1]
    assert trend.alarm and trend.slope == pytest.approx(-0.6 / 3000, rel=0.5)


def test_the_monitors_work_memory_and_budget_are_bounded(monkeypatch):
    looks = []

    def look(x, at, alpha, **options):
        looks.append((step, len(x), alpha))
        return _monitor.EntropyTrend(len(x))

    monkeypatch.setattr(_monitor, "look", look)
    monitor, sizes = EntropyMonitor(0.05), {}
    for step, x in enumerate(np.random.default_rng(0).random(63_000).tolist()):
        monitor.update(x)
        if step in (990, 62_990):
            sizes[step] = len(pickle.dumps(monitor))
    steps, lengths, levels = np.array(looks).T
    assert len(set(steps)) == len(steps) and lengths.max() < 1000
    assert (steps > 62_000).sum() == ((steps > 1000) & (steps < 2000)).sum()
    assert sizes[62_990] < 1.1 * sizes[990]
    assert 0.048 < levels.sum() <= 0.05
