"""`fixed_models`: behaviors that a stored model plays."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import rltrain
from helpers import RUN, contents, longer, saved, scalars, small, write_config
from rltrain.config import changes, publishing
from rltrain.export.onnx import to_onnx
from rltrain.play.matches import Arena
from rltrain.run.hooks import evaluations
from rltrain.store.folder import RunFolder
from rltrain_mocks import MockEnv, mock_spec

SPEC = mock_spec(rltrain.ActionSpec(0, (3,)))
DUEL = ("--env", "rltrain-standin", "--env-args", "--scene", "duel", "--asymmetric")
MEMORY = {"memory": {"memory_size": 8, "sequence_length": 4}}


class Watched(MockEnv):
    """Keeps the actions of 'Goalie', in every copy of the env."""

    def __init__(self, taken, **specs):
        super().__init__({"Striker": SPEC, "Goalie": SPEC} | specs, teams=2)
        self._taken = taken

    def step(self, actions):
        if "Goalie" in actions:
            self._taken += actions["Goalie"].discrete[:, 0].tolist()
        return super().step(actions)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A run whose Goalie, which has memory, takes the action 2 whenever that is allowed."""
    saving = {"results_dir": tmp_path_factory.mktemp("old")}
    config = {"default_settings": small(network_settings=MEMORY), "checkpoint_settings": saving}
    run = rltrain.train(config | {"evaluation": {"automatic": False}}, lambda: Watched([]))
    data = torch.load(file := run / "Goalie/checkpoint.pt")
    data["trainer"]["policy"]["logits.bias"] = torch.tensor([0.0, 0.0, 50.0])
    torch.save(data, file)
    (run.parent / "lone.onnx").write_bytes(to_onnx(saved("Goalie", run).policy()))
    return run


@pytest.fixture(scope="module")
def duel(tmp_path_factory):
    saving = {"results_dir": tmp_path_factory.mktemp("duel")}
    config = {"default_settings": small(), "checkpoint_settings": saving, "env_settings": {"env_args": list(DUEL[3:])}}
    return rltrain.train(config | {"evaluation": {"automatic": False}}, DUEL[1])


def train(fixed, taken=None, specs=None, **top):
    config = {"default_settings": small(), "fixed_models": fixed} | top
    return rltrain.train(config, lambda: Watched([] if taken is None else taken, **specs or {}))


def is_the_old_goalie(taken):
    """Masks forbid some of its choices. An untrained policy takes this action a third of the time, an idle one less."""
    share = taken.count(2) / len(taken)
    taken.clear()
    return share > 0.55


@pytest.mark.parametrize("source", [".", "Goalie/checkpoint.pt", "../lone.onnx"])
def test_the_model_plays_in_training_and_evaluations_and_only_the_others_learn(old, source, mocker):
    untrained = mocker.spy(evaluations, "build_policy")  # for a behavior that an evaluation does not know
    before = contents(old)
    taken = []
    train({"Goalie": old / source}, taken, evaluation={"every_steps": 100, "episodes": 5})
    assert is_the_old_goalie(taken)
    assert RunFolder(RUN).behaviors() == ["Striker"]
    assert saved("Striker").trainer["updates"] > 0
    assert scalars(RUN / "Striker")["Evaluation/Cumulative Reward"]
    assert not untrained.called
    assert list(rltrain.evaluate(RUN, lambda: Watched(taken), episodes=100)) == ["Striker"]
    assert is_the_old_goalie(taken)
    assert contents(old) == before


def test_it_plays_both_teams_in_self_play_and_its_own_entry_is_unused(old, mocker):
    matches = mocker.spy(Arena, "play")
    own = small(self_play={"save_steps": 50, "swap_steps": 50, "team_change": 100})
    taken = []
    train({"Goalie": old}, taken, behaviors={"Striker": own, "Goalie": own}, env_settings={"num_envs": 2})
    assert saved("Striker").run["self_play"]["team_changes"] > 0
    assert matches.spy_return_list
    assert is_the_old_goalie(taken)
    assert RunFolder(RUN).behaviors() == ["Striker"]


def test_eval_can_put_another_model_in_place_of_the_runs_own(old):
    train({})
    taken = []
    scores = rltrain.evaluate(RUN, lambda: Watched(taken), episodes=100, overrides={"fixed_models.Goalie": old})
    assert list(scores) == ["Striker"]
    assert is_the_old_goalie(taken)


@pytest.mark.slow
def test_auto_learns_against_a_fixed_team_without_self_play_and_the_run_works_from_elsewhere(cli, duel, monkeypatch):
    shutil.copy(duel / "Goalie.onnx", "keeper.onnx")
    quick = ["--set", "behaviors.*.max_steps=600", "--set", "behaviors.*.hyperparameters.steps_per_update=50"]
    assert cli("--auto", *quick, "--set", "fixed_models.Goalie=keeper.onnx", *DUEL).code == 0
    assert len(saved("Striker").run["scores"]["recent"]) > 16  # enough games to detect opponents
    assert not saved("Striker").run["self_play"]
    run = RUN.absolute()
    monkeypatch.chdir("results")
    assert list(json.loads(cli("eval", run, "--json", "--episodes", 5).out)) == ["Striker"]
    table = cli("tournament", run, duel / "Goalie.onnx", "--games", 4)
    assert table.code == 0, table.err


@pytest.mark.slow
def test_a_worker_gets_the_model_and_a_resume_may_change_it(cli, duel):
    config = write_config("Striker", top={"fixed_models": {"Goalie": str(duel)}})
    assert cli(config, "--workers", 1, *DUEL).code == 0
    assert RunFolder(RUN).behaviors() == ["Striker"]
    other = f"fixed_models.Goalie={duel / 'Goalie.onnx'}"
    code, _, err = cli(*longer(500), "--set", "cluster_settings=null", "--set", other)
    assert code == 0, err
    assert "fixed_models.Goalie: was" in err
    assert saved("Striker").step >= 500


def test_inference_plays_it(old):
    train({"Goalie": old})
    taken = []

    class Brief(Watched):
        def step(self, actions):
            if len(taken) > 300:
                raise rltrain.Stopped
            return super().step(actions)

    config = {"default_settings": small(), "fixed_models": {"Goalie": old}, "checkpoint_settings": {"inference": True}}
    rltrain.train(config, lambda: Brief(taken))
    assert is_the_old_goalie(taken)


@pytest.mark.parametrize(
    ("name", "source", "specs", "message"),
    [
        ("Goalie", "nothing", {}, "nothing is no model"),
        ("Golie", ".", {}, "has no model of that name. Did you mean 'Goalie'"),
        ("golie", "../lone.onnx", {}, "names 'golie', but the environment has 'Goalie'"),
        ("Goalie", ".", {"Goalie": mock_spec("continuous")}, "fixed_models.Goalie: .* does not fit"),
        ("Goalie", "../lone.onnx", {"Goalie": mock_spec("continuous")}, "fixed_models.Goalie: .* does not fit"),
    ],
)
def test_a_mistake_is_refused_before_force_deletes_anything(old, name, source, specs, message):
    shutil.copytree(old, RUN)
    before = contents(RUN)
    with pytest.raises(rltrain.UserError, match=message):
        train({name: old / source}, specs=specs, checkpoint_settings={"force": True})
    assert contents(RUN) == before


def test_names_that_leave_nothing_to_train_or_match_nothing_are_reported(old, mocker, caplog):
    mocker.patch("rltrain.tools.fixed_models.PATIENCE", 10)
    with pytest.raises(rltrain.UserError, match="none is left to train"):
        train({"Goalie": old, "Striker": old})
    train({"Wall": old.parent / "lone.onnx"})
    assert "fixed_models names ['Wall'], but the environment has only ['Goalie', 'Striker']" in caplog.text


def test_what_would_lose_the_model_or_never_end_is_refused(old):
    shutil.copytree(old, RUN)
    with pytest.raises(rltrain.UserError, match="run's own folder"):
        train({"Goalie": RUN}, checkpoint_settings={"force": True})
    with pytest.raises(rltrain.UserError, match="--initialize-from ppo"):
        train({"Goalie": old}, checkpoint_settings={"resume": True})
    waits = {"value": 1, "completion_criteria": {"measure": "progress", "behavior": "Goalie", "threshold": 0.5}}
    with pytest.raises(rltrain.UserError, match="A lesson waits for 'Goalie'"):
        train({"Goalie": old}, environment_parameters={"gap": {"curriculum": [waits, {"value": 2}]}})


def test_check_names_a_missing_model(cli):
    result = cli("check", write_config(top={"fixed_models": {"Goalie": "gone.onnx"}}))
    assert "gone.onnx" in result.err


def test_the_path_is_not_published():
    kept, withheld = publishing.public({"fixed_models": {"Goalie": "/home/me/a.onnx", "encoder": "/home/me/b.onnx"}})
    assert "home" not in yaml.safe_dump(kept)
    assert withheld == ["fixed_models.Goalie", "fixed_models.encoder"]


def test_a_new_opponent_outdates_the_replay():
    assert changes.alter_the_game(changes.between({"fixed_models": {}}, {"fixed_models": {"Goalie": Path("a")}}))
