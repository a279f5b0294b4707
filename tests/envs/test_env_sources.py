"""An env may be a name, a factory or an object, and no setting is ignored in silence."""

import gc

import pytest
from gymnasium.vector import SyncVectorEnv
from mlagents_envs.base_env import BaseEnv
from pettingzoo.classic import tictactoe_v3

from rltrain import Env, EnvContext, EnvError, Tick, UserError
from rltrain.config.loading import load_config
from rltrain.envs import opening
from toy_envs import Script, Squad


class Own(Env):
    def __init__(self):
        super().__init__(None, EnvContext())

    def reset(self):
        return Tick()

    def step(self, actions):
        raise EnvError("it broke")


class EmptyScene(BaseEnv):
    behavior_specs = {}  # noqa: RUF012
    reset = step = close = set_actions = set_action_for_agent = get_steps = lambda self: None


MAKERS = [Script, lambda: SyncVectorEnv([Script]), Squad, tictactoe_v3.env, EmptyScene, Own]


def opened(source, config=None, **context):
    config = load_config(config or {}) if isinstance(config, dict | None) else config
    return opening.open_envs(config, source, EnvContext(config.env_settings, config.engine_settings, **context))


@pytest.mark.parametrize("make", MAKERS)
def test_an_object_is_played_and_left_open(make, mocker):
    env = make()
    reset = mocker.spy(env, "reset")
    close = mocker.spy(env, "close")
    with opened(env, {"env_settings": {"env_path": "gym:CartPole-v1"}}) as envs:
        envs.reset()
    del envs
    gc.collect(0)
    assert reset.call_count == 1
    assert close.call_count == 0
    assert opening.is_env_object(env)
    assert not opening.is_env_object(make)


def test_an_object_is_not_restarted(mocker):
    env = Own()
    reset = mocker.spy(env, "reset")
    with opened(env) as envs:
        envs.reset()
        with pytest.raises(EnvError, match=r"^it broke$"):
            envs.step({})
    assert reset.call_count == 1


@pytest.mark.parametrize(
    ("section", "name", "value"),
    [
        ("env_settings", "num_envs", 2),
        ("env_settings", "subprocesses", True),
        ("env_settings", "env_kwargs", {"length": 1}),
        ("env_settings", "agents", {"*": {"team": 1}}),
        ("env_settings", "env_args", ["--fast"]),
        ("engine_settings", "time_scale", 5),
    ],
)
def test_a_setting_that_an_object_would_ignore_is_refused_by_name(section, name, value):
    config = load_config({section: {name: value}})
    with pytest.raises(UserError, match=f"no effect: {section}.{name}\\."):
        opened(Script(), config)
    with opened(Script(), opening.without_unused_settings(config, Script())) as envs:
        assert len(envs.reset().steps["Agent"]) == 1


def test_side_channels_for_an_object_are_refused():
    with pytest.raises(UserError, match="side_channels"):
        opened(EmptyScene(), side_channels=lambda index: [object()])


@pytest.mark.parametrize(
    ("source", "name", "value"),
    [
        (Script, "env_kwargs", {"length": 1}),
        (lambda: SyncVectorEnv([Script]), "subprocesses", True),
        ("gym:CartPole-v1", "num_areas", 2),
    ],
)
def test_with_a_factory_or_a_name_it_is_a_warning(source, name, value, caplog):
    opened(source, {"env_settings": {name: value}}).close()
    assert f"no effect on this env: env_settings.{name}." in caplog.text


@pytest.mark.parametrize("source", [0, [Script], {"id": "CartPole-v1"}])
def test_anything_else_is_refused(source):
    with pytest.raises(UserError, match="It must be a name as for --env"):
        opened(source, {"env_settings": {"env_path": "gym:CartPole-v1"}})
