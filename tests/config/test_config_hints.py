"""A common slip gets a message about that slip."""

import pytest
import yaml

from rltrain import UserError
from rltrain.config.loading import load_config


def error_of(text):
    with pytest.raises(UserError) as caught:
        load_config(yaml.safe_load(text))
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "noun"),
    [
        ("behaviors: {trainer_type: ppo, max_steps: 5}", "behavior"),
        ("behaviors: {hyperparameters: {batch_size: 8}}", "behavior"),
        ("behaviors: {reward_signals: {extrinsic: }}", "behavior"),
        ("behaviors: {A: , max_steps: 5}", "behavior"),
        ("behaviors: {A: {reward_signals: {gamma: 0.9}}}", "reward signal"),
        ("environment_parameters: {curriculum: [{value: 1}]}", "parameter"),
        ("environment_parameters: {sampler_type: uniform}", "parameter"),
    ],
)
def test_a_name_left_out(text, noun):
    assert f"is a setting, but a {noun}'s name must come first" in error_of(text)


def test_a_behavior_may_be_named_like_a_setting():
    assert list(load_config({"behaviors": {"memory": {"max_steps": 5}}}).behaviors) == ["memory"]
    assert "'many' is not a number" in error_of("behaviors: {memory: {max_steps: many}}")


@pytest.mark.parametrize("text", ["Ball: {trainer_type: ppo}", "default_settings: {Ball: {max_steps: 5}}"])
def test_a_behavior_outside_behaviors(text):
    assert "it belongs directly under 'behaviors'" in error_of(text)


@pytest.mark.parametrize(
    ("behavior", "words"),
    [
        ("hyperparameters: {tau: 0.1, init_entcoef: 1}", "no trainer_type is set. It is a setting of nsac, sac. Set"),
        ("hyperparameters: {tau: 0.1}", "It is a setting of d4pg, ddpg, nsac, sac."),
        (
            "trainer_type: sac, hyperparameters: {epsilon: 0.1}",
            "unknown key for sac. It is a setting of a2s, poca, ppo",
        ),
        ("trainer_type: sac, tau: 0.1", "It belongs under 'hyperparameters'"),
        ("trainer_type: TD3", "Use ddpg, with the hyperparameters twin_critics: true"),
        ("trainer_type: offline_bc", "Use bc"),
        ("trainer_type: gail", "That reward signal is chosen by an entry under 'reward_signals'"),
        ("reward_signals: {bc: }", "That trainer is chosen by 'trainer_type'"),
    ],
)
def test_what_belongs_to_another_trainer(behavior, words):
    assert words in error_of(f"behaviors: {{A: {{{behavior}}}}}")


def test_the_recipe_for_td3_loads():
    recipe = error_of("behaviors: {A: {trainer_type: td3}}").partition("hyperparameters ")[2]
    hyperparameters = yaml.safe_load(f"{{{recipe.rstrip('.').replace(' and', ',')}}}")
    config = load_config({"behaviors": {"A": {"trainer_type": "ddpg", "hyperparameters": hyperparameters}}})
    assert config.behaviors["A"].hyperparameters.policy_delay == 2
