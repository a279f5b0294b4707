"""A resume takes all of a checkpoint, or names what is in the way."""

import io
import shutil
from collections import Counter, deque

import numpy as np
import pytest
import torch

import rltrain
from helpers import RUN, SCRIPT, TOY, contents, make_trainer, saved, small, write_config
from rltrain.algorithms.base.factory import TrainerFactory
from rltrain.algorithms.base.state import load_trainer_state, trainer_state
from rltrain.algorithms.ppo import PPO
from rltrain.rewards.extrinsic import Extrinsic
from rltrain.store.folder import RunFolder
from rltrain_mocks import MockEnv, mock_spec
from rltrain_mocks.suite import assert_onnx_matches_policy

pytestmark = pytest.mark.slow

LONGER = ("--resume", "--set", "behaviors.*.max_steps=600")
LATEST = RUN / "Toy/checkpoint.pt"


class OneTick(MockEnv):
    def step(self, actions):
        raise rltrain.Stopped


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    ("damage", "part"),
    [
        (lambda data: data["trainer"].pop("critic"), "'critic'"),
        (lambda data: data["trainer"].pop("steps"), "'steps'"),
        (lambda data: data["trainer"]["critic"].pop("head.bias"), "head.bias"),
        (lambda data: data["trainer"].update(mystery=torch.zeros(2)), "'mystery'"),
        (lambda data: data["trainer"].update(kl_coefficient=torch.zeros(1)), "'kl_coefficient'"),
        (lambda data: data["trainer"]["optimizer"]["means"].__setitem__(0, torch.zeros(1)), "means.0"),
        (lambda data: data["run"].pop("lessons"), "'lessons'"),
    ],
)
def test_a_missing_surplus_or_reshaped_part_is_named(cli, damage, part):
    cli(config := write_config(max_steps=100), *TOY)
    data = torch.load(LATEST)
    damage(data)
    torch.save(data, LATEST)
    before = contents(RUN)
    result = cli(config, *TOY, *LONGER)
    assert result.code == 2
    assert part in result.err
    assert contents(RUN) == before


@pytest.mark.parametrize("owner", [PPO, Extrinsic])
def test_state_in_lists_dicts_and_arrays_is_saved(mocker, owner):
    build = owner.build

    def build_more(self):
        build(self)
        self.history = []
        self.visits = Counter()
        self.table = np.zeros(3)
        self.window = deque(maxlen=2)
        self.heads = [torch.nn.Linear(1, 1)]

    mocker.patch.object(owner, "build", build_more)
    trainers = [make_trainer("ppo"), make_trainer("ppo")]
    old, new = (each if owner is PPO else each.signals.members[0] for each in trainers)
    old.history += [1.5, "high", np.ones(2)]
    old.visits[(1, 2)] += 3
    old.table[1] = -np.inf
    old.window.extend([1, 2])
    head = new.heads[0]
    load_trainer_state(trainers[1], through_a_file(trainer_state(trainers[0])))
    np.testing.assert_equal(new.history, old.history)
    np.testing.assert_equal(new.table, old.table)
    assert new.visits == Counter({(1, 2): 3})
    assert new.window == deque([1, 2])
    assert new.window.maxlen == 2
    assert head.weight == old.heads[0].weight


def test_state_that_cannot_be_saved_is_named_once(caplog):
    trainer = make_trainer("ppo")
    trainer.files = [object()]
    through_a_file([trainer_state(trainer), trainer_state(trainer)])
    assert caplog.text.count("'files' is not checkpointed") == 1


def train_with(signals, kind, env=MockEnv, **settings):
    config = {"behaviors": {"Toy": small(trainer_type=kind, reward_signals=dict.fromkeys(signals, None), **settings)}}
    overrides = {"checkpoint_settings.resume": RUN.exists()}
    rltrain.train(config, lambda: env({"Toy": mock_spec("continuous")}, teams=2), overrides=overrides)
    return saved()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["extrinsic"], ["curiosity", "extrinsic"]),
        (["curiosity", "extrinsic"], ["extrinsic"]),
        (["curiosity", "extrinsic"], ["extrinsic", "rnd"]),
    ],
)
def test_a_resume_keeps_the_rest_when_a_signal_is_added_or_removed(caplog, before, after):
    old = train_with(before, "ppo", max_steps=150).trainer
    new = train_with(after, "ppo", OneTick, max_steps=600).trainer
    assert "All else is kept" in caplog.text
    assert old["updates"] > 0
    assert new["updates"] == old["updates"]
    assert torch.equal(new["policy"]["mean.weight"], old["policy"]["mean.weight"])
    heads = [state["critic"]["head.weight"][names.index("extrinsic")] for state, names in ((old, before), (new, after))]
    assert torch.equal(*heads)
    with_networks = {name.partition(".")[0] for name in new if "." in name}
    assert with_networks == {f"signal_{name}" for name in after if name != "extrinsic"}


@pytest.mark.parametrize("kind", ["sac", "poca", "d4pg", "a2s"])
def test_each_kind_of_critic_and_opponent_takes_a_new_signal(kind):
    settings = {"hyperparameters": {"steps_per_update": 20} if kind in ("sac", "d4pg") else {}, "self_play": {}}
    old = train_with(["extrinsic"], kind, max_steps=100, **settings)
    new = train_with(["extrinsic", "rnd"], kind, max_steps=300, **settings)
    assert new.trainer["updates"] > old.trainer["updates"] > 0


def test_a_refusal_names_only_the_keys_that_block_it(cli):
    cli(write_config(max_steps=100), *TOY)
    changes = {"hyperparameters": {"learning_rate": 0.1}, "network_settings": {"hidden_units": 8}}
    result = cli(write_config(**changes), *TOY, "--resume")
    assert "network_settings.hidden_units: was 16, is now 8" in result.err
    assert "--initialize-from" in result.err
    assert "learning_rate" not in result.err
    assert "max_steps" not in result.err


def test_a_resume_prints_what_has_changed(cli):
    cli(config := write_config(), *TOY)
    result = cli(config, *TOY, *LONGER, "--time-scale", 5, "--set", "behaviors.*.hyperparameters.beta=0.5")
    changes = [line.strip() for line in result.err.splitlines() if ": was " in line]
    assert changes == [
        "hyperparameters.beta: was 0.005, is now 0.5",
        "max_steps: was 300, is now 600",
        "engine_settings.time_scale: was 20.0, is now 5.0",
    ]


def steps_in(folder):
    return sorted(int(path.stem.partition("-")[2]) for path in folder.glob("Toy-*.pt"))


def test_stops_and_resumes_do_not_crowd_out_the_checkpoints_on_the_interval(cli):
    cli(config := write_config(checkpoint_interval=100, keep_checkpoints=3, max_steps=130), *SCRIPT)
    for steps in (160, 230, 260):
        cli(config, *SCRIPT, "--resume", "--set", f"behaviors.*.max_steps={steps}")
    assert steps_in(RUN / "Toy") == [100, 200, 260]


def test_a_rollback_sets_the_abandoned_checkpoints_aside(cli):
    cli(config := write_config(checkpoint_interval=100, max_steps=400), *SCRIPT)
    cli(config, *SCRIPT, "--resume", "--checkpoint", 100, "--set", "behaviors.*.max_steps=250")
    assert steps_in(RUN / "Toy") == [100, 200, 250]
    assert steps_in(RUN / "Toy/abandoned-1") == [200, 300, 400]


@pytest.mark.parametrize("leftover", ["older", "truncated"])
def test_a_model_that_a_crash_left_behind_its_checkpoint_is_exported_again(cli, leftover):
    cli(config := write_config(checkpoint_interval=100, hyperparameters={"learning_rate": 0.01}), *TOY)
    older = (RUN / f"Toy/Toy-{steps_in(RUN / 'Toy')[0]}.onnx").read_bytes()
    models = {"latest": RUN / "Toy.onnx", "best": RUN / "Toy/best.onnx"}
    for model in models.values():
        model.write_bytes(older if leftover == "older" else older[:100])
    assert cli(config, *TOY, "--resume").code == 0
    for which, model in models.items():
        assert_onnx_matches_policy(model, saved(which=which).policy())


def test_a_resume_at_max_steps_says_so_and_asks_for_no_editor(cli):
    cli(config := write_config(), *TOY)
    result = cli(config, "--resume", "--timeout-wait", 1)
    assert result.code == 0
    assert "nothing to train" in result.err
    assert "Press Play" not in result.err


def test_the_flag_outranks_an_init_path_that_a_chained_run_left_in_the_config(cli):
    for run_id in "AB":
        cli(write_config(max_steps=10), *TOY, "--run-id", run_id)
    chained = write_config(max_steps=10, init_path="results/A/Toy/checkpoint.pt")
    assert "networks in results/B/Toy" in cli(chained, *TOY, "--initialize-from", "B").err
    assert "results/A" not in (RUN / "configuration.yaml").read_text()


@pytest.mark.needs("deleting open files")
def test_a_folder_that_is_deleted_during_the_run_is_made_again(caplog):
    class Deleting(MockEnv):
        ticks = 0

        def step(self, actions):
            self.ticks += 1
            if self.ticks == 40:
                shutil.rmtree("results")
            return super().step(actions)

    rltrain.train({"behaviors": {"Toy": small(max_steps=500)}}, lambda: Deleting({"Toy": mock_spec()}))
    assert caplog.text.count("has been deleted") == 1
    assert "Free some space" not in caplog.text
    assert saved().step >= 500
    assert saved(which="best").step > 100
    assert (RUN / "configuration.yaml").exists()
    assert any((RUN / "Toy").glob("events.out.*"))


@pytest.mark.parametrize(
    "place", [["--run-id", "ppo/Toy"], ["--run-id", "ppo/run_logs"], ["--results-dir", "results/ppo/Toy"]]
)
def test_a_run_cannot_start_within_the_files_of_another(cli, place):
    cli(config := write_config(max_steps=10), *TOY)
    before = contents(RUN)
    assert cli(config, *TOY, "--force", *place).code == 2
    assert contents(RUN) == before


def test_a_behavior_cannot_take_the_folder_of_an_inner_run(cli):
    cli(config := write_config(max_steps=10), *TOY, "--run-id", "ppo/Toy")
    before = contents(RUN / "Toy")
    assert "holds another run" in cli(config, *TOY).err
    assert contents(RUN / "Toy") == before


@pytest.mark.parametrize("is_unity", [False, True])
def test_a_resume_builds_each_trainer_once(cli, mocker, standin, is_unity):
    env = ("--env", standin, "--env-args", "--scene", "irregular") if is_unity else TOY
    cli(config := write_config(None), *env)
    build = mocker.spy(TrainerFactory, "build")
    assert cli(config, "--resume", "--set", "default_settings.max_steps=400", *env).code == 0
    assert sorted(call.args[1] for call in build.call_args_list) == sorted(RunFolder(RUN).behaviors())


def test_a_rollback_with_nothing_to_train_keeps_the_runs_configuration(cli):
    cli(config := write_config(checkpoint_interval=100), *SCRIPT)
    before = (RUN / "configuration.yaml").read_text()
    result = cli(config, *SCRIPT, "--resume", "--checkpoint", 200, "--set", "behaviors.*.max_steps=100")
    assert "nothing to train" in result.err
    assert saved().step == 200
    assert (RUN / "configuration.yaml").read_text() == before
