"""Files of ML-Agents releases from 2020 and before."""

import json
from pathlib import Path

import pytest
import yaml

from rltrain import UserError
from rltrain.config.loading import load_config

CURRICULUM = {
    "measure": "progress",
    "thresholds": [0.1, 0.3],
    "min_lesson_length": 100,
    "signal_smoothing": False,
    "parameters": {"low": [0, 4, 6], "high": [4.5, 7, 8]},
}
SAMPLERS = {
    "resampling-interval": 5000,
    "mass": {"sampler-type": "uniform", "min_value": 0.5, "max_value": 10},
    "gravity": {"sampler-type": "multirange_uniform", "intervals": [[7, 10], [15, 20]]},
}


def load(text, name="c.yaml"):
    Path(name).write_text(text)
    return load_config(name)


def parameters_offered_for(text, name="c.yaml"):
    """Does what the refusal says: pastes its YAML into a config."""
    with pytest.raises(UserError, match=rf"^{name}, line \d+: this is a curriculum or sampler") as caught:
        load(text, name)
    return load("behaviors: {Jumper: }" + str(caught.value).partition("\n")[2]).environment_parameters


@pytest.mark.parametrize(
    ("trainer", "leftover"), [("sac", "beta"), ("ppo", "tau"), ("ppo", "train_interval"), ("ppo", "burn_in_ratio")]
)
def test_a_key_that_the_old_trainer_ignored_is_named_and_ignored(caplog, trainer, leftover):
    clean = f"default:\n  trainer: {trainer}\n  batch_size: 64\n"
    assert load(f"{clean}  {leftover}: 1\nA:\nB:\n") == load(f"{clean}A:\nB:\n")
    assert caplog.text.count(f"c.yaml, line 4: '{leftover}' is ignored") == 1


def test_a_behavior_may_choose_another_trainer_than_the_default(samples):
    tree = yaml.safe_load((samples / "legacy-configs/unity_2020_trainer_config.yaml").read_text())
    tree["Pyramids"]["trainer"] = "sac"
    pyramids = load(yaml.dump(tree)).behaviors["Pyramids"]
    assert pyramids.trainer_type == "sac"
    assert pyramids.hyperparameters.batch_size == tree["Pyramids"]["batch_size"]


def test_a_wrong_value_is_blamed_on_its_own_line():
    with pytest.raises(UserError, match=r"^c.yaml, line 3: .*'many' is not a number"):
        load("default: {trainer: ppo, max_steps: 5}\nA:\n  max_steps: many")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Jumper.json", json.dumps(CURRICULUM, indent=4)),
        ("wall.yaml", yaml.dump({"Jumper": CURRICULUM})),
        ("release-3.yaml", yaml.dump({"behaviors": {"Jumper": {}}, "curriculum": {"Jumper": CURRICULUM}})),
    ],
    ids=["0.13", "0.16", "0.17"],
)
def test_an_old_curriculum_is_offered_in_todays_format(name, text):
    parameters = parameters_offered_for(text, name)
    values = {key: [each.value.sampler_parameters.value for each in parameters[key].curriculum] for key in parameters}
    assert values == CURRICULUM["parameters"]
    first, second, last = (lesson.completion_criteria for lesson in parameters["high"].curriculum)
    assert [first.threshold, second.threshold] == CURRICULUM["thresholds"]
    assert last is None
    assert first.behavior == "Jumper"
    for key in ("measure", "min_lesson_length", "signal_smoothing"):
        assert getattr(first, key) == CURRICULUM[key]


@pytest.mark.parametrize("tree", [SAMPLERS, {"parameter_randomization": SAMPLERS}], ids=["0.16", "0.17"])
def test_old_samplers_are_offered_in_todays_format(tree):
    parameters = parameters_offered_for(yaml.dump(tree))
    assert parameters["mass"].curriculum[0].value.sampler_parameters.max_value == 10
    assert parameters["gravity"].curriculum[0].value.sampler_parameters.intervals == [[7, 10], [15, 20]]


def test_an_old_curriculum_that_never_worked_says_why():
    with pytest.raises(UserError, match="one more value than 'thresholds'"):
        load(yaml.dump({"Jumper": CURRICULUM | {"thresholds": [0.1]}}))
