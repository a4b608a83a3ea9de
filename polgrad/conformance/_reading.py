"""What probing found, in words and numbers, and how two such readings differ."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from polgrad.conformance import _model as m
from polgrad.conformance._batches import Batch, build
from polgrad.conformance._calling import Loss, Result
from polgrad.conformance._comparing import fault, mismatch, slack
from polgrad.conformance._measuring import MASKS, Subject, blur, noise, policy_weights, run, snap
from polgrad.conformance._model import OPEN, Average, Correction, Gate, Model, Penalty, Window
from polgrad.conformance._probing_penalties import with_entropy, with_kl
from polgrad.conformance._probing_policy import read_policy
from polgrad.core import Algorithm

Fact = float | str | None
Facts = Iterator[tuple[str, Fact]]

UNKNOWN = "an unrecognised "
NO_GRADIENT = "no gradient from the advantages"
FIXED_LENGTH = "sequence sum over a fixed length"
_RATIOS = {
    "token": "token ratio",
    "sequence": "sequence ratio",
    "sequence-token": "sequence ratio with a per-token gradient",
    "product": "product of a response's ratios",
    None: f"{UNKNOWN}ratio",
}
_POLICIES = {
    "old_logprobs": None,
    "ref_logprobs": "ratio taken against the reference policy",
    "rollout_logprobs": "ratio taken against the rollout policy",
}
# The facts that hold each part's constants.
_CONSTANTS = {
    "surrogate": re.compile("clip|^weight|temperature|log-ratio clamp"),
    "aggregation": re.compile("fixed length|scale factor|advantage clamp"),
    "rollout correction": re.compile("rollout (floor|cap)"),
    "KL term": re.compile("KL (coefficient|clamp)"),
    "entropy bonus": re.compile("entropy coefficient"),
}


@dataclass(frozen=True)
class Reading:
    """A function's parts."""

    model: Model
    """A loss made of them."""
    leaks: bool
    """Whether masked tokens have a gradient, which the model leaves out."""
    facts: Mapping[str, Fact]
    """Each part or constant by name. None means that the function does without it."""
    differing: Sequence[Batch] = ()
    """The batches on which the model has been found to miss the function."""


def read(fn: Loss) -> Reading:
    """Probe ``fn``. Whatever it raises on the way is passed on."""
    mask = MASKS[1]
    d, x = 1e-4 * noise(2, *mask.shape)
    result = fn(build("a probe", mask, noise(len(mask)), d, x + 0.3))
    leaks = any(weights[~mask].nan_to_num().any() for weights in result[1:])
    live = on_live_tokens(fn)
    model = with_entropy(live, with_kl(live, read_policy(live, fn.per_token)))
    leak = "masked tokens have a gradient" if leaks else None
    return Reading(model, leaks, dict([*_facts(model), ("gradient at masked tokens", leak)]))


@functools.lru_cache(maxsize=64)
def preset_facts(preset: Algorithm, per_token: bool) -> Mapping[str, Fact]:
    """Presets are probed like any other function, so that no table can fall out of step."""
    return read(Loss(preset.loss, preset.needs, per_token=per_token)).facts


def verified(fn: Subject, reading: Reading, batches: Sequence[Batch]) -> Reading:
    """``reading``, less the constants of each part that departs from them on ``batches``.

    A probe holds all but one thing still. A true constant survives when the rest move too.
    """
    live, model, facts = on_live_tokens(fn), run(reading.model), dict(reading.facts)
    if reading.model.normaliser:  # which leaves only rounding errors of equal advantages
        batches = [batch for batch in batches if batch.tensors["advantages"].diff(dim=0).any()]
    differing = [batch for batch in batches if mismatch(live, model, batch, not reading.leaks)]
    differing = [batch for batch in differing if not fault(fn, batch) and not fault(model, batch)]
    for part, pattern in _CONSTANTS.items():
        constants = [name for name in facts if pattern.search(name)]
        # A surrogate with no constants makes a claim too: that it has no edge.
        claims = (
            reading.model.gate.surrogate if part == "surrogate" else any(map(facts.get, constants))
        )
        if claims and any(_departs(live, reading.model, part, batch) for batch in differing):
            facts = {name: fact for name, fact in facts.items() if name not in constants}
            facts[part] = UNKNOWN + part
    return replace(reading, facts=facts, differing=differing)


def _departs(fn: Subject, model: Model, part: str, batch: Batch) -> bool:
    """Whether ``fn`` differs from ``model`` on the batch, when only ``part``'s input is let go."""
    s, ours, now = batch.tensors, run(model), batch.logprobs
    still = batch.replace(old_logprobs=now, ref_logprobs=now, rollout_logprobs=now)
    sampler = ("old_logprobs", "rollout_logprobs", model.gate.against)
    moved = {
        "surrogate": dict.fromkeys(sampler, s["old_logprobs"]),
        "rollout correction": {"rollout_logprobs": now - s["old_logprobs"] + s["rollout_logprobs"]},
        "KL term": {"advantages": 0 * s["advantages"], model.penalty.against: s["ref_logprobs"]},
    }
    trial = still.replace(**moved.get(part, {}))
    exact, field = ours(trial), 2 if part == "entropy bonus" else 1
    if part in ("KL term", "entropy bonus"):
        got, expected = fn(trial)[field], exact[field]
    else:
        got, expected = policy_weights(fn, trial), policy_weights(ours, trial)
    if part in ("surrogate", "rollout correction"):  # a fault of the aggregation is not theirs
        got = got * policy_weights(ours, still) / policy_weights(fn, still)
    error = (got - expected).abs()
    return all((error > allowed[field]).any() for allowed in slack(ours, trial, exact))


def on_live_tokens(fn: Subject) -> Subject:
    """``fn``, less any gradient at masked tokens."""

    def live(batch: Batch) -> Result:
        loss, *weights = fn(batch)
        return Result(loss, *(w.where(batch.tensors["response_mask"], 0.0) for w in weights))

    return live


def differences(
    facts: Mapping[str, Fact], expected: Mapping[str, Fact], source: Callable[[str], str]
) -> dict[str, str]:
    """A phrase for each fact that differs. ``source`` says on whose word a fact is expected."""
    phrases = {}
    for name, fact in facts.items():
        other = expected.get(name)
        if fact == other:
            continue
        phrases[name] = phrase(name, fact)
        if isinstance(other, float):
            phrases[name] += f" ({source(name)} {other:.8g})"
        elif other is not None or (name in expected and isinstance(fact, float)):
            phrases[name] += f" ({source(name)}: {other or 'none'})"
    return phrases


def phrase(name: str, fact: Fact) -> str:
    """One fact, as words."""
    return f"{name} {fact:.8g}" if isinstance(fact, float) else fact or f"no {name}"


def sentence(lead: str, phrases: Iterable[str], width: int = 84) -> str:
    """A list of phrases, in lines that break only between them."""
    lines = [lead]
    for text in phrases:
        if len(lines[-1]) + len(text) + 2 > width and lines != [lead]:
            lines.append("   ")
        lines[-1] += f" {text};"
    return "\n".join(lines).removesuffix(";") + "."


def _facts(model: Model) -> Facts:
    if model.policy.factor:
        yield from _gate_facts(model.gate)
        # Under an unknown surrogate, a constant factor may as well be the surrogate's own.
        known = model.policy if model.gate.surrogate else replace(model.policy, factor=1.0)
        yield from _aggregation_facts(known)
    else:
        yield "surrogate", NO_GRADIENT
    yield "advantage normalisation", model.normaliser and f"advantages {model.normaliser}"
    yield "advantage clamp", _finite(model.max_advantage)
    yield from _correction_facts(model.correction)
    yield from _kl_facts(model.penalty) if model.kl.factor else [("KL term", None)]
    if model.kl.factor and model.penalty.estimator:
        yield from _term_facts("KL", model.kl, model.policy)
    if model.entropy.factor:
        yield from _term_facts("entropy", model.entropy, model.policy)
    else:
        yield "entropy coefficient", None


def _term_facts(name: str, term: Average, policy: Average) -> Facts:
    """A term that shares the policy's aggregation shares its constant factor too."""
    shared = term.aggregation and term.aggregation == policy.aggregation and policy.factor
    if term.aggregation:
        yield f"{name} coefficient", snap(term.factor / (abs(policy.factor) if shared else 1))
    own = f"{name} term under {term.aggregation or UNKNOWN + 'aggregation'}"
    yield f"separate {name} aggregation", None if shared else own


def _gate_facts(gate: Gate) -> Facts:
    yield "surrogate", gate.surrogate or f"{UNKNOWN}surrogate"
    if gate.surrogate == m.SCORE:
        return
    yield "ratio", _RATIOS[gate.level]
    yield "other policy in the ratio", _POLICIES[gate.against]
    yield "inversion", "ratio upside down (old over current)" if gate.inverted else None
    if gate.surrogate == m.GEOMETRIC:
        yield "lower log clip", _finite(snap(-gate.bad[0], blur(gate.bad[0])))
        yield "upper log clip", _finite(snap(gate.good[1], blur(gate.good[1])))
    elif gate.surrogate in (m.CLIP, m.NO_MINIMUM, m.MAXIMUM):
        low, high = (gate.bad, gate.good)[:: -1 if gate.surrogate == m.MAXIMUM else 1]
        yield "lower clip", _of_edge(low[0], lambda r: 1 - r)
        yield "upper clip", _of_edge(high[1], lambda r: r - 1)
    if gate.surrogate in (m.CLIP, m.GEOMETRIC):
        yield "dual clip", _of_edge(gate.bad[1], lambda r: r)
    if gate.surrogate in (m.CAPPED, m.UNDETACHED):
        yield "weight floor", gate.weight[0] or None
        yield "weight cap", _finite(gate.weight[1])
    if gate.surrogate == m.SOFT:
        yield from zip(("positive temperature", "negative temperature"), gate.taus)
    whose = "log-ratio" if gate.clamps_tokens else "response's log-ratio"
    yield "log-ratio clamp", _clamped(whose, gate.clamp)


def _aggregation_facts(policy: Average) -> Facts:
    scale, length = snap(abs(policy.factor)), float(round(1 / abs(policy.factor)))
    whole = length > 1 and abs(length * abs(policy.factor) - 1) < 1e-5
    fixed = policy.aggregation == "sequence sum" and whole
    yield "aggregation", FIXED_LENGTH if fixed else policy.aggregation or f"{UNKNOWN}aggregation"
    if fixed:
        yield "fixed length", length
    yield "scale factor", None if fixed or scale == 1 else scale
    yield "reversal of sign", "the policy term's sign reversed" if policy.factor < 0 else None


def _correction_facts(correction: Correction | None) -> Facts:
    if correction is None or correction.kind is None:
        yield "rollout correction", f"{UNKNOWN}rollout correction" if correction else None
        return
    levels = {"token": "per token", "sequence": "by geometric mean", "product": "per response"}
    where = levels[correction.level]
    turned = ", upside down" * correction.inverted
    yield "rollout correction", f"{correction.kind} rollout weight {where}{turned}"
    yield "rollout floor", correction.bounds[0] or None
    yield "rollout cap", _finite(correction.bounds[1])


def _kl_facts(penalty: Penalty) -> Facts:
    if penalty.estimator is None:
        yield "KL term", f"{UNKNOWN}KL term"
        return
    words = [
        f"KL estimator {penalty.estimator}",
        " to the old policy" * (penalty.against == "old_logprobs"),
        " of the summed log-ratio" * penalty.per_response,
        f" times the {penalty.ratio} ratio" * bool(penalty.ratio),
        " times the rollout weight" * penalty.corrected,
        {"own": "", "none": " with no gradient", "k2": " with k2's gradient"}[penalty.gradient],
    ]
    yield "KL term", "".join(words)
    # A clamp on the estimate shows as a clamp on its argument, at less round numbers.
    edges = [edge for edge in penalty.clamp if math.isfinite(edge)]
    values = m.ESTIMATORS[penalty.estimator](torch.tensor(edges, dtype=torch.float64)).abs()
    caps = {snap(value) for value in values.tolist()}
    if len(caps) == 1 and _digits(*caps) < max(_digits(snap(edge, blur(edge))) for edge in edges):
        yield "KL clamp", f"KL estimate clamped at {caps.pop():g}"
    else:
        yield "KL clamp", _clamped("KL's log-ratio", penalty.clamp)


def _clamped(what: str, clamp: Window) -> str | None:
    low, high = (snap(edge) for edge in clamp)
    return None if clamp == OPEN else f"{what} clamped to [{low:g}, {high:g}]"


def _of_edge(edge: float, constant: Callable[[float], float]) -> float | None:
    ratio = math.exp(edge)
    return snap(constant(ratio), ratio * blur(edge)) if math.isfinite(edge) else None


def _finite(x: float) -> float | None:
    return x if math.isfinite(x) else None


def _digits(x: float) -> int:
    return next(n for n in range(1, 18) if float(f"{x:.{n}g}") == x)
