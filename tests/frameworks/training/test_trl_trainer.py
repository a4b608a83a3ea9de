"""AlgorithmTrainer under a real ``train()``. This file is also the script of its two processes."""

import datetime
import gc
import logging
import math
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import polgrad
from polgrad import advantages, aggregation, kl, ratios, tokens
from polgrad.integrations.trl import AlgorithmTrainer
from polgrad.rewards import RewardFunction

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

ALPHABET = "._0123+="
WIDTH, GROUP, LR, TEMPERATURE = 5, 4, 0.1, 0.8
PROMPTS = ["1=", "2+0=", "3=", "0+1=", "1+2=", "2=", "0=", "3+0="]


def save_model(folder, experts=False):
    """A random one-layer model whose tokens are single characters. `.` ends a response."""
    characters = Tokenizer(models.WordLevel({c: i for i, c in enumerate(ALPHABET)}, unk_token="_"))
    characters.pre_tokenizer, characters.decoder = (
        pre_tokenizers.Split("", "isolated"),
        decoders.Fuse(),
    )
    special = {"eos_token": ".", "pad_token": "_"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters, **special).save_pretrained(
        folder
    )
    kind = transformers.MixtralConfig if experts else transformers.LlamaConfig
    config = kind(
        vocab_size=len(ALPHABET),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=0,
        pad_token_id=1,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def digit_sum(response):
    return sum(int(c) for c in response if c.isdigit()) / 3


def brevity(response):
    return None if response.startswith("3") else -len(response) / WIDTH


def build(model, algorithm=None, *, kind=trl.GRPOTrainer, extra=None, **settings):
    """Plain SGD with no gradient clipping, so that a wrong factor on the loss shows."""
    config = trl.RLOOConfig if kind is trl.RLOOTrainer else trl.GRPOConfig
    usual = {
        "output_dir": f"{model}/output",
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "logging_steps": 1,
        "optim": "sgd",
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "max_steps": 6,
        "num_generations": GROUP,
        "num_iterations": 3,
        "per_device_train_batch_size": 8,
        "max_completion_length": WIDTH,
        "temperature": TEMPERATURE,
        "shuffle_dataset": False,
    }
    keywords = {
        "reward_funcs": [RewardFunction(digit_sum), RewardFunction(brevity)],
        "train_dataset": Dataset.from_dict({"prompt": PROMPTS}),
        "args": config(**usual | settings),
        **(extra or {}),
    }
    if algorithm is None:
        return kind(model, **keywords)
    return AlgorithmTrainer(model, algorithm=algorithm, **keywords)


def flat(network):
    return torch.cat([p.detach().flatten() for p in network.parameters()])


def movement(trainer):
    before = flat(trainer.model)
    trainer.train()
    return flat(trainer.model) - before


def distance(a, b):
    assert b.norm() > 1e-3
    return ((a - b).norm() / b.norm()).item()


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def accumulating(steps):
    return {"gradient_accumulation_steps": steps, "per_device_train_batch_size": 8 // steps}


def with_trls_epsilon(name, **constants):
    return polgrad.algorithm(name, **constants).replace(advantage=advantages.GRPO(eps=1e-4))


SAME = {
    "grpo": (
        with_trls_epsilon("grpo"),
        {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False},
    ),
    "grpo, KL times the ratio": (
        with_trls_epsilon("grpo").replace(kl=kl.InLoss(0.04, ratio=ratios.token)),
        {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": True},
    ),
    "dr_grpo": (
        polgrad.algorithm("dr_grpo", max_length=WIDTH),
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
    ),
    "dapo": (with_trls_epsilon("dapo"), {"loss_type": "dapo", "epsilon_high": 0.28}),
    "gspo": (
        with_trls_epsilon("gspo", eps_low=0.1, eps_high=0.1),
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.1},
    ),
    "cispo": (
        with_trls_epsilon("cispo", max_weight=1.1),
        {"loss_type": "cispo", "epsilon_high": 1.1},
    ),
    "sapo": (with_trls_epsilon("sapo"), {"loss_type": "sapo"}),
}


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("name", SAME)
def test_it_reaches_the_parameters_that_trl_does(model, name, steps):
    algorithm, settings = SAME[name]
    shared = {**accumulating(steps), "reward_weights": [1.0, 0.5]}
    theirs = movement(build(model, **settings, **shared))
    assert distance(movement(build(model, algorithm, **shared)), theirs) < 1e-4


def test_the_comparison_tells_the_closest_algorithms_apart(model):
    theirs = movement(build(model, **SAME["dapo"][1]))
    assert distance(movement(build(model, with_trls_epsilon("dapo", eps_high=0.2))), theirs) > 1e-2
    theirs = movement(build(model, **SAME["grpo, KL times the ratio"][1]))
    assert distance(movement(build(model, SAME["grpo"][0])), theirs) > 1e-3


def test_rloo_reaches_the_parameters_of_trls_other_trainer(model):
    shared = {**accumulating(2), "num_iterations": 1}
    theirs = movement(build(model, kind=trl.RLOOTrainer, beta=0.03, **shared))
    assert distance(movement(build(model, polgrad.algorithm("rloo"), **shared)), theirs) < 1e-4


def test_several_steps_on_one_generation_match(model):
    algorithm, settings = SAME["sapo"]
    shared = {**accumulating(2), "steps_per_generation": 4, "max_steps": 8}
    theirs = movement(build(model, **settings, **shared))
    assert distance(movement(build(model, algorithm, **shared)), theirs) < 1e-4


def test_the_entropy_bonus_matches(model):
    theirs = movement(build(model, entropy_coef=0.5, **SAME["dapo"][1]))
    ours = movement(build(model, with_trls_epsilon("dapo", entropy_coef=0.5)))
    assert distance(ours, theirs) < 1e-4


def test_a_mixture_of_experts_keeps_its_router_loss(tmp_path):
    model, (algorithm, settings) = save_model(tmp_path, experts=True), SAME["dapo"]
    shared = {**accumulating(2), "router_aux_loss_coef": 0.5, "max_steps": 2}
    theirs = movement(build(model, **settings, **shared))
    assert distance(movement(build(model, algorithm, **shared)), theirs) < 1e-4


# One fixed generation. The 1 marks a token that a tool wrote, and the last row is unscored.
SCRIPT = ["12.", "3+013", "0.", "2=2.", ".", "1+1.", "22222", "30."]
TOOL = ["000", "01100", "00", "0100", "0", "0000", "00000", "000"]
SCORES = [1.0, 0.0, 0.5, 2.0, 0.0, 1.0, 3.0, math.nan]


def encode(text):
    return [ALPHABET.index(c) for c in text]


def engine_logprobs(text):
    return [-1.0 - 0.4 * t for t in range(len(text))]


def scripted(prompts, trainer):
    first = trainer.accelerator.process_index * len(prompts)
    rows = range(first, first + len(prompts))
    return {
        "prompt_ids": [encode(prompt) for prompt in prompts],
        "completion_ids": [encode(SCRIPT[i]) for i in rows],
        "logprobs": [engine_logprobs(SCRIPT[i]) for i in rows],
        "env_mask": [[int(c == "0") for c in TOOL[i]] for i in rows],
        "score": [SCORES[i] for i in rows],
    }


SCRIPTED = {"rollout_func": scripted, "reward_funcs": RewardFunction(lambda response, score: score)}


def by_hand(model, algo, updates=3):
    """The same updates with no trainer: the whole batch at once, and no padding in the model."""
    network = transformers.AutoModelForCausalLM.from_pretrained(model)

    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(x) for x in rows], True)

    def read():
        rows = []
        for i, text in enumerate(SCRIPT):
            ids = torch.tensor([encode(PROMPTS[i // GROUP] + text)])
            both = tokens.logprobs_and_entropies(network(ids).logits, ids, temperature=TEMPERATURE)
            rows.append([x[0, -len(text) :] for x in both])
        return [padded(x) for x in zip(*rows)]

    before, old = flat(network), read()[0].detach()
    mask = padded([[c == "0" for c in row] for row in TOOL])
    streams = {"response_mask": mask, "old_logprobs": old, "ref_logprobs": old}
    streams["advantages"] = algo.advantages(torch.tensor(SCORES), group_size=GROUP, **streams)
    streams["rollout_logprobs"] = padded(map(engine_logprobs, SCRIPT))
    optimizer = torch.optim.SGD(network.parameters(), lr=LR / 3)
    for _ in range(updates):
        logprobs, entropies = read()
        optimizer.zero_grad()
        algo.loss(logprobs, entropies=entropies, **streams).backward()
        optimizer.step()
    return flat(network) - before


def by_trainer(model, algo, rows):
    settings = {"max_steps": 3, "num_iterations": 3, "learning_rate": LR / 3}
    settings |= {"gradient_accumulation_steps": 2, "per_device_train_batch_size": rows}
    return movement(build(model, algo, extra=SCRIPTED, **settings))


CRITIC_FREE = {
    name: polgrad.algorithm(name, **({"max_length": WIDTH} if name == "dr_grpo" else {}))
    for name in polgrad.ALGORITHMS
    if name != "ppo"
}
CRITIC_FREE["a reader's own"] = polgrad.Algorithm(
    advantage=lambda rewards, mask: (rewards - rewards.nanmean())[:, None] * mask.cumsum(-1),
    surrogate=lambda log_ratio, advantages: log_ratio.tanh() * advantages,
    aggregation=lambda mask, totals: mask / totals.tokens.sqrt(),
    kl=kl.InLoss(0.1, kl.k2, aggregation=aggregation.sequence_sum),
    entropy_coef=0.1,
)


@pytest.mark.parametrize("name", CRITIC_FREE)
def test_any_critic_free_algorithm_makes_its_own_update(model, name):
    algo = CRITIC_FREE[name]
    assert distance(by_trainer(model, algo, rows=4), by_hand(model, algo)) < 1e-4


SHARED = ["dapo", "reinforce_pp", "quatro", "a reader's own"]


def work(rank, model, folder):
    gc.freeze()  # as conftest.py does
    store, patience = dist.FileStore(f"{folder}/store", 2), datetime.timedelta(minutes=10)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
    moved = {name: by_trainer(model, CRITIC_FREE[name], rows=2) for name in SHARED}
    torch.save(moved, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_make_the_update_of_one(model, tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1"}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, rank, model, tmp_path],
            env=env | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [worker.wait(900) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for name in SHARED:
        expected = by_hand(model, CRITIC_FREE[name])
        for rank in "01":
            assert distance(torch.load(tmp_path / f"{rank}.pt")[name], expected) < 1e-4, name


def test_quatro_raises_the_reward(model):
    settings = {"optim": "adamw_torch", "learning_rate": 0.02, "max_steps": 60}
    extra = {"reward_funcs": RewardFunction(lambda response: response.count("2") / WIDTH)}
    trainer = build(model, polgrad.algorithm("quatro", delta=0.1), extra=extra, **settings)
    trainer.train()
    rewards = logged(trainer, "reward")
    assert rewards[0] < 0.3
    assert min(rewards[-3:]) > 0.7


def test_each_step_logs_the_diagnostics_of_its_whole_batch(model):
    algorithm, settings = SAME["dapo"]
    ours, theirs = build(model, algorithm, **accumulating(4)), build(model, **settings)
    for trainer in (ours, theirs):
        transformers.set_seed(0)
        trainer.train()
    assert logged(ours, "diagnostics/responses") == [8] * 6
    assert logged(ours, "entropy") == pytest.approx(logged(theirs, "entropy"), rel=1e-4)
    clipped = logged(theirs, "clip_ratio/region_mean")
    assert logged(ours, "diagnostics/clipping/clipped") == pytest.approx(clipped)
    assert max(clipped) > 0
    assert not any(key.startswith("diagnostics/mismatch") for key in ours.state.log_history[0])


def test_an_engines_gap_is_logged_and_the_table_holds_our_advantages(model):
    trainer = build(model, CRITIC_FREE["quatro"], extra=SCRIPTED, max_steps=1)
    trainer.train()
    assert logged(trainer, "diagnostics/problem/engine") == [1]
    expected = advantages.quatro(torch.tensor(SCORES), group_size=GROUP)
    assert list(trainer._logs["advantages"]) == pytest.approx(expected.tolist())


def test_evaluation_has_its_own_group_size_and_trls_loss(model):
    algorithm, settings = SAME["dapo"]
    shared = {"num_generations_eval": 2, "per_device_eval_batch_size": 4}
    results = []
    for trainer in (build(model, algorithm, **shared), build(model, **settings, **shared)):
        transformers.set_seed(0)
        results.append(trainer.evaluate(Dataset.from_dict({"prompt": PROMPTS})))
    assert results[0]["eval_loss"] == pytest.approx(results[1]["eval_loss"], rel=1e-4)
    assert results[0]["eval_diagnostics/responses"] == 4


def test_lora_takes_the_base_model_as_its_reference(model):
    from peft import LoraConfig

    def run(algorithm=None, **settings):
        transformers.set_seed(0)
        extra = {"peft_config": LoraConfig(r=2, target_modules=["v_proj"])}
        return movement(build(model, algorithm, extra=extra, **settings))

    algorithm, settings = SAME["grpo"]
    assert distance(run(algorithm), run(**settings)) < 1e-4


def test_a_run_resumes_from_a_checkpoint(model, tmp_path):
    settings = {
        **accumulating(2),
        "output_dir": tmp_path,
        "save_strategy": "steps",
        "save_steps": 3,
    }
    whole, resumed = (build(model, CRITIC_FREE["dapo"], extra=SCRIPTED, **settings) for _ in "12")
    expected, start = movement(whole), flat(resumed.model)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert distance(flat(resumed.model) - start, expected) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "bnpo"},
        {"epsilon": 0.1},
        {"epsilon_high": 0.28},
        {"beta": 0.1},
        {"scale_rewards": "batch"},
        {"importance_sampling_level": "sequence"},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {"top_entropy_quantile": 0.2},
        {"entropy_coef": 0.01},
        {"off_policy_mask_threshold": 0.5},
        {"vllm_importance_sampling_correction": True, "use_vllm": True},
        {"gradient_accumulation_steps": 4, "steps_per_generation": 2},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_it_cannot_honour_is_refused_by_name(model, settings):
    name, value = next(iter(settings.items()))
    with pytest.raises(ValueError, match=f"{name} got {value!r}"):
        build(model, polgrad.algorithm("grpo"), **settings)


@pytest.mark.parametrize(("name", "beta"), [("grpo", 0.04), ("dapo", 0.0)])
def test_it_says_once_what_it_takes_from_the_algorithm(model, caplog, name, beta):
    algorithm = polgrad.algorithm(name, eps_low=0.15)
    trainer = build(model, algorithm, beta=0.0, max_steps=2)
    trainer.train()
    (record,) = (r for r in caplog.records if r.name.startswith("polgrad"))
    assert record.levelno >= logging.lastResort.level and trainer.beta == beta
    assert f"trains with {name}, and takes beta={beta} from it" in record.message
    assert f"surrogate={algorithm.surrogate}, in place of GRPOConfig's epsilon," in record.message


def test_a_critic_or_a_bare_name_is_refused(model):
    with pytest.raises(ValueError, match="ppo, whose advantage needs a critic"):
        build(model, polgrad.algorithm("ppo"))
    with pytest.raises(TypeError, match="algorithm got 'dapo'"):
        build(model, "dapo")


@pytest.mark.parametrize("version", ["0.29.1", "1.2.0", "1.21.0", "2.0.0"])
def test_an_untested_release_is_refused_by_name(monkeypatch, version):
    monkeypatch.setattr(trl, "__version__", version)
    with pytest.raises(ImportError, match=f"does not support TRL {version}: pip install"):
        runpy.run_path(sys.modules[AlgorithmTrainer.__module__].__file__)


def test_the_books_listing_trains(model, tmp_path):
    train = runpy.run_path(Path(__file__).parents[3] / "examples/train_with_trl.py")["train"]
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1}
    trainer = train(model, output_dir=tmp_path, max_steps=12, learning_rate=0.01, **settings)
    assert max(logged(trainer, "rewards/correct/mean")) > 0
    start = flat(transformers.AutoModelForCausalLM.from_pretrained(model))
    assert 0 < (flat(trainer.model) - start).norm() < math.inf


if __name__ == "__main__":
    work(int(sys.argv[1]), *sys.argv[2:])
