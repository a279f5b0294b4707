"""Plugins, installed for real into a folder of their own and found by entry point."""

import ast
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import rltrain
from by_hand import COIN, off_policy_batch
from helpers import ROOT, RUN, answer_with, fill, make_trainer, saved, scalars, write_config
from rltrain import registry
from rltrain_mocks import conformance
from survival import share_of_best_return

pytestmark = pytest.mark.slow


def install(site, *sources):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target"]
    subprocess.run([*pip, site, *sources], check=True, capture_output=True)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    copies = [
        shutil.copytree(ROOT / "plugins" / name, folder / name, ignore=shutil.ignore_patterns("*.egg-info"))
        for name in ("rltrain-dqn", "rltrain-extras")
    ]
    install(folder / "site", *copies)
    return folder / "site"


@pytest.fixture
def use(monkeypatch):
    """Puts a folder of installed packages on the path."""
    return monkeypatch.syspath_prepend


def run_pytest(file, site):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(site)}).stdout


class TestDQN(conformance("dqn", exploration_initial_eps=1)):
    @pytest.fixture(autouse=True)
    def installed(self, examples, use):
        use(examples)


def test_the_dqn_plugin_learns_to_stay_alive(examples, use):
    use(examples)
    assert share_of_best_return("dqn", rltrain.ActionSpec(0, (3, 3)), 4000, exploration_initial_eps=1) > 0.9


def test_the_dqn_loss_by_hand(examples, use):
    use(examples)
    trainer = make_trainer("dqn", COIN)
    answer_with(trainer.policy.head, 0.0, 2.5)  # so the second action is picked, and the target net values it
    answer_with(trainer.target.head, 100.0, 4.0)
    assert trainer.loss(off_policy_batch(trainer, discrete=[[1]]))[0].item() == 0.5 * (2.5 - 3) ** 2


def test_the_dqn_plugin_runs_unitys_config(examples, use, cli, samples):
    use(examples)
    config = samples / "configs/unity_plugin_dqn_basic.yaml"
    assert cli("check", config).code == 0
    assert cli(config, "--env", "toy:discrete", "--set", "behaviors.*.max_steps=500").code == 0
    assert saved("Basic").trainer["updates"] > 30


def test_a_signal_and_an_encoder_from_a_plugin(examples, use, cli):
    use(examples)
    config = write_config(
        reward_signals={"extrinsic": {}, "count": {"bits": 8}}, network_settings={"vis_encode_type": "pooled"}
    )
    code, _, err = cli(config, "--env", "toy:hybrid", "--set", "env_settings.env_kwargs={sensor: image, delay: 1}")
    assert code == 0
    assert "Warning" not in err
    assert (RUN / "Toy.onnx").exists()
    bonuses = [value for _, value in scalars(RUN / "Toy")["Policy/Count Reward"]]
    assert bonuses[-1] < bonuses[0] / 2
    assert re.search(r"pooled +rltrain-extras 0.1.0", cli("plugins").out)


def fake_package(site, name, entries, code=""):
    (info := site / f"{name}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(entries)
    (site / f"{name}.py").write_text(code)


def test_broken_and_clashing_plugins_are_named_and_harm_no_other_run(tmp_path, use, cli):
    fake_package(
        tmp_path / "site", "rotten", "[rltrain.trainers]\nrot = rotten:Rot\nsac = rotten:Rot", "import no_such_module"
    )
    use(tmp_path / "site")
    assert "'rot' from rotten 1.0 failed to load: ModuleNotFoundError" in cli(write_config(trainer_type="rot")).err
    assert re.search(r"'sac' is claimed by rltrain \S+ and rotten 1.0", cli(write_config(trainer_type="sac")).err)
    assert cli("plugins").out.count("FAILED") == 3
    assert cli(write_config(), "--env", "toy:discrete").code == 0


def test_a_stats_writer_from_a_plugin(tmp_path, use, cli):
    code = "import rltrain\nclass Echo(rltrain.StatsWriter):\n"
    code += " def write(self, summary): print('got', self.behavior, summary.step)"
    fake_package(tmp_path / "site", "echoing", "[rltrain.stats_writers]\necho = echoing:Echo", code)
    use(tmp_path / "site")
    assert "got Toy 200" in cli(write_config(top={"stats_writers": ["echo"]}), "--env", "toy:discrete").out


def test_an_action_kind_that_a_trainer_does_not_declare_is_refused(cli):
    code, _, err = cli(write_config(trainer_type="ddpg"), "--env", "toy:hybrid")
    assert code == 2
    assert "ddpg needs continuous actions" in err


def test_the_tutorial_works_as_written(tmp_path, use, cli):
    page = (ROOT / "docs/plugins.md").read_text()
    files = dict(re.findall(r"^`([\w.]+)`[^\n]*:\n\n```\w+\n(.*?)```", page, re.S | re.M))
    assert len(files) == 4
    assert len(files["awr.py"].splitlines()) <= 40
    for name, text in files.items():
        Path(name).write_text(text)
    install(tmp_path / "site", tmp_path)
    Path("awr.py").unlink()
    use(tmp_path / "site")
    assert cli(*re.search(r"^rltrain (awr.yaml .*)", page, re.M)[1].split()).code == 0
    assert rltrain.evaluate("results/awr", deterministic=True)["Cue"].mean > 0.9
    assert Path("results/awr/Cue.onnx").exists()
    assert "6 passed" in run_pytest("test_awr.py", tmp_path / "site")


def test_built_ins_import_only_public_names_and_each_other():
    kinds = ("trainers", "reward_signals", "stats_writers")
    entries = [
        each for kind in kinds for each in metadata.distribution("rltrain").entry_points.select(group=f"rltrain.{kind}")
    ]
    modules = {each.module for each in entries}
    assert len(modules) >= 15
    modules |= {"rltrain.algorithms.hyperparameters", "rltrain.rewards.signal_settings"}
    own_parts = {  # which are written for these alone
        "rltrain.report.trackers.to_mlflow": {"rltrain.report.trackers.tracker"},
        "rltrain.report.trackers.to_wandb": {"rltrain.report.trackers.tracker"},
    }
    for module in {each.module for each in entries}:
        for node in ast.walk(ast.parse((ROOT / "trainers" / f"{module.replace('.', '/')}.py").read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rltrain"):
                if node.module == "rltrain":
                    assert {each.name for each in node.names} <= set(rltrain.__all__)
                else:
                    assert node.module in modules | own_parts.get(module, set())


@pytest.mark.parametrize("kind", ["trainers", "reward_signals"])
def test_a_config_is_read_into_the_classes_that_the_built_ins_declare(kind):
    for name in registry.own(kind):
        assert registry.settings_class(kind, name) is registry.load(kind, name).Settings


def test_the_public_names_resolve():
    assert all(getattr(rltrain, name) is not None for name in rltrain.__all__)


def test_the_base_class_of_trainers_stays_small():
    assert len([name for name in dir(rltrain.Trainer) if not name.startswith("_")]) <= 20


@pytest.mark.parametrize("kind", ["ppo", "sac", "nsac"])
def test_asking_whether_a_trainer_is_ready_changes_nothing(kind):
    trainer = fill(make_trainer(kind), 100)
    before = dict(vars(trainer))
    assert trainer.is_ready()
    assert all(value is before[name] for name, value in vars(trainer).items())
