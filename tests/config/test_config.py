"""The config's meanings, the flags, and the errors."""

from pathlib import Path

import attrs
import pytest
import yaml

from rltrain import UserError
from rltrain.config.loading import load_config, parse_override


def load(text, *assignments):
    Path("c.yaml").write_text(text)
    return load_config("c.yaml", map(parse_override, assignments))


def test_defaults_are_those_of_ml_agents():
    config = load("behaviors:\n  P:\n  S: {trainer_type: sac}")
    ppo = config.behaviors["P"]
    sac = config.behaviors["S"].hyperparameters
    expected = {"batch_size": 1024, "buffer_size": 10240, "learning_rate": 3e-4, "beta": 5e-3, "epsilon": 0.2}
    expected |= {"lambd": 0.95, "num_epoch": 3, "shared_critic": False, "learning_rate_schedule": "linear"}
    assert expected.items() <= attrs.asdict(ppo.hyperparameters).items()
    assert ppo.max_steps == 500_000
    assert ppo.time_horizon == 64
    assert ppo.summary_freq == 50_000
    assert ppo.keep_checkpoints == 5
    assert ppo.network_settings.hidden_units == 128
    assert ppo.network_settings.num_layers == 2
    assert {name: (each.gamma, each.strength) for name, each in ppo.reward_signals.items()} == {"extrinsic": (0.99, 1)}
    assert sac.batch_size == 128
    assert sac.buffer_size == 50_000
    assert sac.tau == 0.005
    assert sac.learning_rate_schedule == "constant"
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        ppo.max_steps = 1


def test_omitted_schedules_follow_the_learning_rate():
    text = "behaviors: {A: {hyperparameters: {learning_rate_schedule: constant, beta_schedule: linear}}}"
    settings = load(text).behaviors["A"].hyperparameters
    assert settings.beta_schedule == "linear"
    assert settings.epsilon_schedule == "constant"


def test_behaviors_are_laid_over_default_settings():
    config = load("""
default_settings: {max_steps: 7, hyperparameters: {beta: 0.5, batch_size: 8}, network_settings: {num_layers: 4}}
behaviors:
  A: {hyperparameters: {batch_size: 16}, network_settings: , reward_signals: {rnd: }}
  B: {trainer_type: sac}
""")
    first, second = config.behaviors.values()
    assert first.max_steps == 7
    assert first.hyperparameters.beta == 0.5
    assert first.hyperparameters.batch_size == 16
    assert first.network_settings.num_layers == 4
    assert set(first.reward_signals) == {"extrinsic", "rnd"}
    assert second.hyperparameters.batch_size == 8


def test_without_default_settings_the_listed_signals_are_all():
    assert list(load("behaviors: {A: {reward_signals: {rnd: }}}").behaviors["A"].reward_signals) == ["rnd"]


def test_set_reaches_any_key():
    config = load(
        "behaviors: {A.v2: {max_steps: 1}, B: {max_steps: 2}}",
        "behaviors.*.network_settings.memory.memory_size=8",
        "behaviors.A.v2.max_steps=1e3",
        "env_settings.env_kwargs={g: 9.8, n: 3, s: '3', rate: 1e-3, on: true}",
    )
    assert [each.max_steps for each in config.behaviors.values()] == [1000, 2]
    assert {each.network_settings.memory.memory_size for each in config.behaviors.values()} == {8}
    assert config.env_settings.env_kwargs == {"g": 9.8, "n": 3, "s": "3", "rate": 0.001, "on": True}


@pytest.mark.parametrize("assignment", ["behaviors.A.network_settings.hiden_units=3", "max_steps", "debug=maybe"])
def test_a_wrong_set_is_named(assignment):
    with pytest.raises(UserError, match=f"^--set {assignment}"):
        load("behaviors: {A: }", assignment)


def test_every_mlagents_learn_flag_sets_its_key(cli):
    Path("c.yaml").write_text("behaviors: {A: }\nengine_settings: {width: 1}")
    flags = """--env B --load --resume --deterministic --force --run-id 007 --initialize-from I --seed 3 --train
        --inference --base-port 6000 --num-envs 2 --num-areas 4 --debug --max-lifetime-restarts -1
        --restarts-rate-limit-n 5 --restarts-rate-limit-period-s 6 --torch --tensorflow --results-dir R --timeout-wait 7
        --width 8 --height 9 --quality-level 1 --time-scale 2.5 --target-frame-rate 30 --capture-frame-rate 0
        --no-graphics --no-graphics-monitor --torch-device cpu --env-args --seed 1e3 -x"""
    printed = yaml.safe_load(cli("check", "c.yaml", *flags.split()).out)
    expected = yaml.safe_load("""
engine_settings: {width: 8, height: 9, quality_level: 1, time_scale: 2.5, target_frame_rate: 30, capture_frame_rate: 0,
    no_graphics: true, no_graphics_monitor: true}
checkpoint_settings: {run_id: "007", checkpoint: latest, initialize_from: I, load_model: true, resume: true,
    force: true, train_model: true, inference: true, results_dir: R}
env_settings: {env_path: B, env_args: [--seed, "1e3", -x], base_port: 6000, num_envs: 2, num_areas: 4, timeout_wait: 7,
    seed: 3, max_lifetime_restarts: -1, restarts_rate_limit_n: 5, restarts_rate_limit_period_s: 6}
""")
    assert printed["engine_settings"] == expected["engine_settings"]
    assert printed["checkpoint_settings"] == expected["checkpoint_settings"] | {
        "save_every_minutes": 5,
        "export_to": None,
    }
    assert {key: printed["env_settings"][key] for key in expected["env_settings"]} == expected["env_settings"]
    assert printed["behaviors"]["A"]["network_settings"]["deterministic"] is True
    assert printed["debug"] is True
    assert printed["torch_settings"]["device"] == "cpu"


HEAD = "behaviors:\n  A:\n"


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (
            HEAD + "    hyperparameters:\n      batchsize: 4",
            4,
            "behaviors.A.hyperparameters.batchsize: unknown key. Did you mean 'batch_size'",
        ),
        (HEAD + "    batch_size: 4", 3, "belongs under 'hyperparameters'"),
        ("behaviours:\n  A:", 1, "Did you mean 'behaviors'"),
        (HEAD + "    trainer_type: pop", 3, "Did you mean 'ppo'"),
        (HEAD + "    max_steps: 1\n    max_steps: 2", 4, "already set at c.yaml, line 3"),
        (HEAD + "    reward_signals:\n      extrinsic:\n        gamma: 0,99", 5, "without commas"),
        (HEAD + "    reward_signals:\n      extrinsic:\n        gamma: 1.5", 5, "from 0 to 1"),
        (HEAD + "    reward_signals:\n      curiousity:", 4, "Did you mean 'curiosity'"),
        (HEAD + "    reward_signals:\n      gail:", 4, "demo_path: is required"),
        (HEAD + "    reward_signals: {}", 3, "nothing to learn from"),
        (HEAD + "\tmax_steps: 1", 3, "tab"),
        ("```yaml\n" + HEAD + "```", 1, "backtick"),
        (HEAD + "    max_steps: 1.5", 3, "whole number"),
        (HEAD + "    max_steps: 1e400", 3, "too large"),
        (HEAD + "    max_steps: [1]", 3, "single value"),
        (HEAD + "    max_steps:5\n", 2, "space after the colon"),
        (HEAD + "    threaded: sometimes", 3, "true or false"),
        (HEAD + "    hyperparameters:\n      learning_rate: .nan", 4, "not a number"),
        (HEAD + "    hyperparameters:\n      buffer_size: 8\n      batch_size: 9", 5, "above buffer_size"),
        (HEAD + "    hyperparameters:\n      learning_rate_schedule: liner", 4, "Did you mean 'linear'"),
        (HEAD + "    network_settings:\n      vis_encode_type: resent", 4, "Did you mean 'resnet'"),
        (HEAD + "    network_settings:\n      memory:\n        memory_size: 3", 5, "must be even"),
        (HEAD + "    network_settings:\n      memory: {sequence_length: 2000}", 3, "above batch_size"),
        ("checkpoint_settings:\n  run_id: ../up", 2, "cannot name a folder"),
        ("environment_parameters:\n  mass:\n    sampler_type: normal", 3, "gaussian"),
        ("environment_parameters:\n  mass:\n    curriculum:\n      - value: 1\n      - value: 2", 3, "never ends"),
        (
            HEAD + "environment_parameters:\n  m:\n    curriculum: "
            "[{value: 1, completion_criteria: {behavior: B}}, {value: 2}]",
            4,
            "unknown behavior 'B'",
        ),
        ("- a\n- b", 1, "key: value"),
    ],
)
def test_an_error_names_its_line_and_cure(cli, text, line, words):
    Path("c.yaml").write_text(text)
    code, out, err = cli("c.yaml", "--env", "gym:CartPole-v1")
    assert code == 2
    assert out == ""
    assert f"Error: c.yaml, line {line}: " in err
    assert words in err
    assert not Path("results").exists()


@pytest.mark.parametrize(("key", "hint"), [("hiden_units", "'hidden_units'"), ("use_recurrent", "'memory' section")])
def test_a_key_that_ml_agents_ignores_gives_a_warning(cli, key, hint):
    Path("c.yaml").write_text(f"{HEAD}    network_settings:\n      {key}: 1")
    code, _, err = cli("check", "c.yaml")
    assert code == 0
    assert f"c.yaml, line 4: '{key}' is not a setting here and has no effect." in err
    assert hint in err


def test_a_missing_demo_warns_in_check_and_fails_in_training(cli):
    Path("c.yaml").write_text(HEAD + "    behavioral_cloning: {demo_path: gone.demo}")
    checked = cli("check", "c.yaml")
    trained = cli("c.yaml", "--env", "gym:CartPole-v1")
    assert checked.code == 0
    assert trained.code == 2
    assert "gone.demo does not exist" in checked.err
    assert "gone.demo does not exist" in trained.err


@pytest.mark.parametrize(
    "text",
    [
        "a: &a [x, x]\n"
        + "".join(f"{b}: &{b} [{', '.join(['*' + a] * 9)}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)),
        "a: &a [*a]",
        "a: " + "[" * 5000 + "]" * 5000,
        "#" * (1 << 21),
    ],
    ids=["aliases", "cycle", "nesting", "size"],
)
def test_limits(text):
    with pytest.raises(UserError, match="limit"):
        load(text)


def test_a_set_for_every_behavior_suits_a_config_that_lists_none():
    assert load("environment_parameters: {gravity: 3}", "behaviors.*.max_steps=2").default_settings.max_steps == 2


def test_a_set_never_does_nothing_in_silence(caplog):
    assert load("default_settings: {max_steps: 1}", "behaviors.*.max_steps=2").default_settings.max_steps == 2
    load("behaviors: {3DBall: }", "behaviors.3dball.max_steps=2")
    assert "adds the behavior '3dball'. Did you mean '3DBall'?" in caplog.text
    with pytest.raises(UserError, match="matches nothing"):
        load("behaviors: {A: }", "environment_parameters.*=2")
