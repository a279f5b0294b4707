"""An entry point that could never work is refused when it loads, and an unusual one that can is not."""

import sys
from pathlib import Path

import pytest

from helpers import write_config
from rltrain import UserError, registry

PRELUDE = """
import rltrain
from rltrain.algorithms.ppo import PPO

def policy_for(spec, config):
    return rltrain.StochasticPolicy(spec, config.network_settings)

class OwnPolicy(rltrain.StochasticPolicy):
    def __init__(self, spec, config):
        super().__init__(spec, config.network_settings)
"""
INSTANCE_METHOD = "class Entry(PPO):\n def make_policy(self, spec, config): return policy_for(spec, config)"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Registers the `Entry` of some code under the name `mine`."""

    def add(kind, code, target="own_plugin:Entry"):
        site = tmp_path / "site"
        info = site / "own_plugin-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Name: own_plugin\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[rltrain.{kind}]\nmine = {target}")
        (site / "own_plugin.py").write_text(PRELUDE + code)
        monkeypatch.syspath_prepend(site)

    yield add
    sys.modules.pop("own_plugin", None)


@pytest.mark.parametrize(
    ("kind", "code", "cure"),
    [
        ("trainers", INSTANCE_METHOD, "Put @classmethod above it"),
        ("trainers", INSTANCE_METHOD + "\nclass Entry(Entry): pass", "Put @classmethod above it"),
        ("trainers", "class Entry(PPO):\n make_policy = policy_for", "Put @classmethod above it"),
        ("trainers", "def Entry(): return {}, {}", "is not a subclass of rltrain.Trainer"),
        ("trainers", "Entry = rltrain.OnPolicySettings", "is not a subclass of rltrain.Trainer"),
        ("trainers", "Entry = rltrain.RewardSignal", "is not a subclass of rltrain.Trainer"),
        ("trainers", "class Entry(PPO):\n class Settings: pass", "OffPolicySettings, under @attrs.frozen"),
        ("trainers", "class Entry(PPO):\n Settings = PPO.Settings()", "OffPolicySettings, under @attrs.frozen"),
        ("reward_signals", "def Entry(batch): return 0", "is not a subclass of rltrain.RewardSignal"),
        ("reward_signals", "class Entry(rltrain.RewardSignal):\n Settings = dict", "Subclass RewardSignalSettings"),
        ("envs", "import gymnasium\nEntry = gymnasium.Env", "is not a subclass of rltrain.Env"),
    ],
)
def test_an_entry_that_cannot_work_is_refused_with_its_cure(install, kind, code, cure):
    install(kind, code)
    with pytest.raises(UserError, match=rf"'mine' from own_plugin 1\.0 cannot be used: own_plugin:Entry .*{cure}"):
        registry.load(kind, "mine")


@pytest.mark.parametrize("kind", registry.KINDS)
def test_an_entry_that_names_only_a_module_is_refused(install, kind):
    install(kind, "", target="own_plugin")
    with pytest.raises(UserError, match="as module:name"):
        registry.load(kind, "mine")


def test_the_refusal_comes_before_the_run_starts(install, cli):
    install("trainers", INSTANCE_METHOD)
    result = cli(write_config(trainer_type="mine"), "--env", "toy:discrete")
    assert result.code == 2
    assert "@classmethod" in result.err
    assert not Path("results").exists()


def test_the_list_of_plugins_shows_the_refusal(install, cli):
    install("trainers", INSTANCE_METHOD)
    assert "FAILED: The trainer 'mine' from own_plugin 1.0 cannot be used" in cli("plugins").out


@pytest.mark.parametrize("make_policy", ["staticmethod(policy_for)", "OwnPolicy"])
def test_any_make_policy_that_needs_no_trainer_still_trains(install, cli, make_policy):
    install("trainers", f"class Entry(PPO):\n make_policy = {make_policy}")
    assert cli(write_config(trainer_type="mine"), "--env", "toy:discrete").code == 0


def test_a_function_still_serves_as_a_stats_writer(install):
    install("stats_writers", "def Entry(*arguments): return rltrain.StatsWriter(*arguments)")
    assert registry.load("stats_writers", "mine")("Toy", Path(), 0).behavior == "Toy"
