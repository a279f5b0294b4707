"""Which settings a search varies, and the configs that it refuses."""

from pathlib import Path
from typing import ClassVar

import attrs
import optuna
import pytest

from helpers import write_config
from rltrain import OnPolicySettings, Range, SearchRanges, UserError, positive, registry
from rltrain.config.loading import behavior_from_dict, parse_override
from rltrain.config.settings import TuningSettings
from rltrain.tuning.search_config import SearchConfig
from rltrain.tuning.search_space import SearchSpace

RATE = "hyperparameters.learning_rate"


def search_config_of(*assignments, ranges=None, top=None, **changes):
    file = write_config(top={"tuning": {"ranges": ranges}} | (top or {}), **changes)
    return SearchConfig(Path(file), [parse_override(each) for each in assignments])


def draws(space, count):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [space.draw(study.ask()) for _ in range(count)]


@pytest.mark.parametrize("trainer", registry.own("trainers"))
def test_every_draw_from_a_built_in_trainers_ranges_is_valid(trainer):
    Path("a.demo").touch()
    Path("config.yaml").write_text(f"behaviors: {{Toy: {{trainer_type: {trainer}}}}}")
    demo = [parse_override("behaviors.Toy.hyperparameters.demo_path=a.demo")] * (trainer == "bc")
    setup = SearchConfig(Path("config.yaml"), demo)
    for values in draws(setup.space, 8):
        assert setup.with_values(values).behaviors["Toy"].hyperparameters.learning_rate == values[RATE]


def test_a_plugins_ranges_add_to_those_of_its_bases():
    @attrs.frozen
    class Settings(OnPolicySettings):
        temperature: float = positive(1.0)

        search_ranges: ClassVar[SearchRanges] = {"temperature": Range(1, 10, log=True), "lambd": None}

    space = SearchSpace(attrs.evolve(behavior_from_dict({}, ""), hyperparameters=Settings()), TuningSettings())
    assert {path for path in space.ranges if path.startswith("hyper")} == {RATE, "hyperparameters.temperature"}
    assert any(values["hyperparameters.temperature"] % 1 for values in draws(space, 5))


def test_own_ranges_replace_add_and_remove():
    ranges = {RATE: [0.5], "network_settings": {"num_layers": {"low": 1, "high": 3}}, "hyperparameters.beta": False}
    drawn = draws(search_config_of(ranges=ranges).space, 20)
    assert {values[RATE] for values in drawn} == {0.5}
    assert {values["network_settings.num_layers"] for values in drawn} == {1, 2, 3}
    assert "hyperparameters.beta" not in drawn[0]


def test_rounding_stays_inside_a_narrow_range():
    space = search_config_of(ranges={"hyperparameters.lambd": {"low": 0.99991, "high": 0.99999}}).space
    assert all(0.99991 <= values["hyperparameters.lambd"] <= 0.99999 for values in draws(space, 10))


@pytest.mark.parametrize(
    ("assignment", "path"),
    [
        (f"behaviors.*.{RATE}=0.1", RATE),
        ("behaviors.Toy.network_settings={hidden_units: 8}", "network_settings.hidden_units"),
    ],
)
def test_what_the_user_has_fixed_is_not_searched(assignment, path):
    assert path in search_config_of().space.ranges
    assert path not in search_config_of(assignment).space.ranges


def test_the_network_of_a_run_to_start_from_is_not_searched():
    ranges = search_config_of(top={"checkpoint_settings": {"initialize_from": "old"}}).space.ranges
    assert [path for path in ranges if path.startswith("network_settings")] == []


def test_a_default_that_follows_a_drawn_setting_follows_it():
    config = search_config_of(trainer_type="ddpg").with_values({RATE: 0.002})
    assert config.behaviors["Toy"].hyperparameters.critic_learning_rate == 0.002


def test_only_the_named_behavior_changes():
    config = search_config_of("tuning.behavior=B", top={"behaviors": {"A": {}, "B": {}}}).with_values({RATE: 0.002})
    assert [each.hyperparameters.learning_rate for each in config.behaviors.values()] == [3e-4, 0.002]


def test_no_trial_stops_by_itself():
    setup = search_config_of(max_steps="auto")
    runs = [setup.for_run({}, "trial", 0, steps, is_parallel=False) for steps in (None, 7)]
    assert [each.behaviors["Toy"].max_steps for each in runs] == [500_000, 7]


def test_editing_the_file_does_not_change_a_running_search():
    setup = search_config_of()
    setup.keep_copy()
    write_config(max_steps=7)
    assert setup.with_values({}).behaviors["Toy"].max_steps == 300


CRITERIA = {"measure": "progress", "behavior": "Toy", "threshold": 0.5}
LESSONS = [{"name": "a", "value": 1, "completion_criteria": CRITERIA}, {"name": "b", "value": 2}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": {"hyperparameters.bta": [1]}}, "Did you mean 'beta'"),
        ({"ranges": {"network_settings.memory.memory_size": [8]}}, "no section that holds 'memory_size'"),
        ({"ranges": {"network_settings": [8]}}, "is a section"),
        ({"ranges": {RATE: 0.1}}, r"line \d+: tuning.ranges: hyperparameters.learning_rate: write"),
        ({"ranges": {RATE: []}}, "or choices"),
        ({"ranges": {RATE: {"low": 1}}}, "or choices"),
        ({"ranges": {RATE: {"low": 2, "high": 1}}}, "must be below high"),
        ({"ranges": {RATE: {"low": "a", "high": 1}}}, "must be numbers"),
        ({"ranges": {RATE: {"low": 0, "high": 1, "log": True}}}, "above 0"),
        ({"ranges": {"time_horizon": {"low": 1.5, "high": 4}}}, "whole numbers"),
        ({"top": {"tuning": {"default_ranges": False}}}, "nothing to search"),
        ({"top": {"behaviors": {"A": {}, "B": {}}}}, "--behavior. The choices are: A, B"),
        ({"top": {"environment_parameters": {"size": {"curriculum": LESSONS}}}}, "environment_parameters.size=VALUE"),
        ({"self_play": {"window": 2}}, "fixed opponent"),
        ({"trainer_type": "auto"}, "configuration.yaml"),
    ],
)
def test_bad_input_is_refused_with_its_cure(options, message):
    with pytest.raises(UserError, match=message):
        search_config_of(**options)
