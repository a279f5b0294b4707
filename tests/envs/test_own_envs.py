"""An env from the user's own file or module, with wrappers, as one batch, and from any folder."""

import json
import sys
import textwrap
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode

from helpers import RUN, longer, saved, scalars, write_config
from playing import play, pool, rows
from rltrain import EnvContext, Status, UserError
from rltrain.config.loading import load_config
from rltrain.config.parameters import Constant
from rltrain.envs.opening import open_envs, with_absolute_paths

MAZE = """
import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

from {rules} import LENGTH

print("Welcome to the maze")


class Maze(gymnasium.Env):
    metadata = {{"render_modes": ["rgb_array"]}}
    observation_space = gymnasium.spaces.Box(0, 99, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=LENGTH, render_mode=None):
        self.length = length
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {{}}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 1.0, self.time == self.length, False, {{"time": self.time}}

    def render(self):
        return np.full((4, 4, 3), 50 * self.time, np.uint8)


class Pay(gymnasium.RewardWrapper):
    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


def make():
    return Maze(length=2)


def batch(num_envs, seed, mode="NextStep"):
    batch.seed = seed
    return SyncVectorEnv([lambda: gymnasium.wrappers.TimeLimit(Maze(), 2)] * num_envs, autoreset_mode=mode)


def picky(num_envs, game):
    assert game == "Maze", game + " is unknown"


def two():
    return SyncVectorEnv([Maze, Maze])


def nothing(*arguments, **keywords):
    return None


CartPole = Maze
gymnasium.register("Maze-v0", Maze, max_episode_steps=1)
"""
TEAM = """
from pathlib import Path
from toy_envs import Squad
parallel_env = Squad
def named(env):
    Path("wrapped").touch()
    return env
"""
LIMIT = "gymnasium.wrappers.TimeLimit"


def write(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))


def write_maze(folder=".", name="maze.py", length=3, rules="maze_rules"):
    write(f"{folder}/{name}", MAZE.format(rules=rules))
    write(f"{folder}/maze_rules.py", f"LENGTH = {length}")


def forget_code_in(folder):
    """As a new process would have."""
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(folder)):
            del sys.modules[name]
    sys.path[:] = [each for each in sys.path if not each.startswith(str(folder))]
    gymnasium.registry.pop("Maze-v0", None)


@pytest.fixture(autouse=True)
def own_imports(tmp_path):
    yield
    forget_code_in(tmp_path)


def first_episode(source, **settings):
    """Its last observation, its last reward and how it ended."""
    with pool(source, **settings) as envs:
        return next(row for row in rows(play(envs, 9)) if row[2])


@pytest.mark.parametrize(
    ("folder", "target", "length"),
    [
        ("my games", "my games/maze.py:Maze", 3),
        ("games", "games/maze.py:make", 2),
        ("games", "games/maze.py:Maze-v0", 1),
        (".", "maze:make", 2),
        (".", "maze:Maze-v0", 1),
        (".", "maze:Maze", 1),  # its id, as in gymnasium.make
        (".", "maze:CartPole", 3),  # not Gymnasium's
    ],
)
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_a_name_is_a_class_a_factory_or_an_id(folder, target, length):
    write_maze(folder)
    assert first_episode(f"gym:{target}")[0] == length


def test_a_windows_path_keeps_its_drive(tmp_path):
    folder = tmp_path / "games" if sys.platform == "win32" else Path("C:/games")
    write_maze(folder)
    file = str(folder / "maze.py").replace("/", "\\")
    assert first_episode(None, env_path=f"gym:{file}:Maze", wrappers=[f"{file}:Pay"]) == (3, 2, Status.TERMINATED)


def test_a_file_in_a_package_imports_relatively():
    write_maze("src/labyrinth", rules=".maze_rules")
    write("src/labyrinth/__init__.py")
    assert first_episode("gym:src/labyrinth/maze.py:Maze")[0] == 3


@pytest.mark.parametrize("name", ["maze.py", "random.py", "onnxruntime.py", "my.maze.py"])
@pytest.mark.filterwarnings("ignore:.*Overriding")
def test_files_of_one_name_stay_apart_and_hide_no_module(name):
    before = sys.modules.get(Path(name).stem)
    write_maze("a", name)
    write(f"b/{name}", MAZE.format(rules="maze_rules").replace("=LENGTH", "=5"))
    assert first_episode(f"gym:a/{name}:Maze")[0] == 3
    assert first_episode(f"gym:b/{name}:Maze")[0] == 5
    assert name == "maze.py" or sys.modules.get(Path(name).stem) is before


def test_wrappers_apply_in_order_with_their_arguments():
    write_maze()
    wrappers = [
        {"maze.Pay": {"factor": 10}},
        {"gymnasium.wrappers.ClipReward": {"max_reward": 4}},
        "maze.py:Pay",
        {LIMIT: {"max_episode_steps": 2}},
    ]
    assert first_episode("gym:maze.py:Maze", wrappers=wrappers) == (2, 8, Status.TRUNCATED)


def test_a_factory_is_wrapped_too_and_a_list_serves_as_a_tuple():
    wrappers = [{"gymnasium.wrappers.ReshapeObservation": {"shape": [2, 2]}}]
    with pool(lambda: gymnasium.make("CartPole-v1"), wrappers=wrappers) as envs:
        envs.reset()
        assert envs.specs["Agent"].observations[0].declared_shape == (2, 2)


@pytest.mark.parametrize("target", ["games/team.py", "games/team.py:Squad", "team", "team:parallel_env"])
def test_pettingzoo_takes_files_modules_and_wrappers(target):
    write("games/team.py", TEAM)
    with pool(f"pettingzoo:{target}", wrappers=["team.named"], import_paths=["games"]) as envs:
        assert envs.reset().steps
    assert Path("wrapped").exists()


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        ("gym:mace.py:Maze", {}, r"no file .*mace\.py"),
        ("gym:mace:Maze", {}, "Cannot import 'mace'"),
        ("gym:./maze:Maze", {}, r"'\./maze' is neither a module nor a file"),
        ("gym:broken.py:Maze", {}, "No module named 'absent_package'"),
        ("gym:maze.py:Mace", {}, "no class or function 'Mace'. Did you mean 'Maze'"),
        ("gym:maze.py:LENGTH", {}, "no class or function 'LENGTH'"),
        ("gym:maze.py", {}, r"Write 'maze\.py:NAME'.*Maze"),
        ("gym:maze.py:nothing", {}, "must make a Gymnasium env, but made NoneType"),
        ("gym:maze.py:Maze", {"env_kwargs": {"lenght": 1}}, "env_kwargs.*'lenght'"),
        ("gym:team.py:Squad", {}, "write pettingzoo:"),
        ("pettingzoo:maze.py:Maze", {}, "must make a PettingZoo env, but made Maze"),
        ("pettingzoo:maze.py", {}, r"has parallel_env\(\) or env\(\), or add :NAME"),
        ("pettingzoo:team.py:Sqad", {}, "no class or function 'Sqad'"),
        ("pettingzoo:team.py", {"wrappers": ["maze.nothing"]}, "'maze.nothing': It must return a PettingZoo env"),
        ("gym:maze.py:picky", {"vectorized": True, "env_kwargs": {"game": "Mace"}}, r"Mace is unknown.*maze\.py, line"),
        ("gym:maze.py:two", {}, "Set env_settings.vectorized"),
        ("gym:maze.py:Maze", {"vectorized": True}, "must take num_envs"),
        ("gym:maze.py:Maze-v0", {"vectorized": True}, "'Maze-v0' has no vector env of its own"),
        ("gym:CartPole-v1", {"vectorized": True, "subprocesses": True}, "excludes subprocesses"),
        ("gym:CartPole-v1", {"vectorized": True, "wrappers": ["maze.Pay"]}, "'maze.Pay': It cannot wrap a vector env"),
        ("gym:CartPole-v1", {"wrappers": ["TimeLimit"]}, "'TimeLimit': Give its module or file too"),
        ("gym:CartPole-v1", {"wrappers": ["mace.Pay"]}, "'mace.Pay': Cannot import 'mace'"),
        ("gym:CartPole-v1", {"wrappers": [LIMIT[:-1]]}, "Did you mean 'TimeLimit'"),
        ("gym:CartPole-v1", {"wrappers": [LIMIT]}, "missing 1 required .*'max_episode_steps'"),
        ("gym:CartPole-v1", {"wrappers": [{LIMIT: {"max_episode_steps": "5"}}]}, "max_episode_steps is the text '5'"),
        ("gym:CartPole-v1", {"wrappers": [{"maze.Pay": {"facter": 1}}]}, "no argument 'facter'. Did you mean 'factor'"),
        ("gym:CartPole-v1", {"wrappers": [{LIMIT: None, "max_episode_steps": 5}]}, "neither a name nor"),
        ("gym:CartPole-v1", {"wrappers": ["gymnasium.wrappers.GrayscaleObservation"]}, r"(?s)observes Box.*\(4,\)"),
    ],
)
def test_what_is_wrong_is_named(source, settings, words):
    write_maze()
    write("team.py", TEAM)
    write("broken.py", "import absent_package")
    with pytest.raises(UserError, match=words):
        pool(source, **settings)


def test_a_fault_in_the_users_file_keeps_its_traceback():
    write("faulty.py", "1 / 0")
    with pytest.raises(ZeroDivisionError):
        pool("gym:faulty.py:Maze")


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_batch_keeps_its_time_limit_and_its_last_step_in_every_mode(mode):
    write_maze()
    settings = {"vectorized": True, "num_envs": 3, "env_kwargs": {"mode": mode.value}}
    with pool("gym:maze.py:batch", seed=7, **settings) as envs:
        ticks = list(play(envs, 7))
    played = [(0, 0, Status.DECIDING), (1, 1, Status.DECIDING), (2, 1, Status.TRUNCATED)]
    assert rows(ticks)[:18] == [row for row in played * 2 for _ in range(3)]
    assert ticks[2].steps["Agent"].measures[:3].tolist() == [{"time": 2}] * 3
    assert sys.modules["maze"].batch.seed == 7


@pytest.mark.parametrize("vectorized", [False, True])
def test_an_id_is_made_natively_only_on_request(vectorized, mocker):
    native_steps = mocker.spy(CartPoleVectorEnv, "step")
    wrappers = ["gymnasium.wrappers.vector.RecordEpisodeStatistics"] * vectorized
    settings = {"num_envs": 4, "vectorized": vectorized, "wrappers": wrappers, "env_kwargs": {"max_episode_steps": 3}}
    with pool("gym:CartPole-v1", **settings) as envs:
        last = list(play(envs, 4))[-1].steps["Agent"]
    assert native_steps.called == vectorized
    assert last.status[:4].tolist() == [Status.TRUNCATED] * 4
    assert not vectorized or last.measures[0]["episode/l"] == 3


def test_a_batch_refuses_environment_parameters():
    with pool("gym:CartPole-v1", vectorized=True) as envs, pytest.raises(UserError, match="not a vector env"):
        envs.set_parameters({"gravity": Constant(1)})


@pytest.mark.parametrize(("name", "is_drawn"), [("Maze", True), ("make", False)])
def test_an_env_is_drawn_if_it_takes_a_render_mode(name, is_drawn):
    write_maze()
    config = load_config({})
    with open_envs(config, f"gym:maze.py:{name}", EnvContext(render=True)) as envs:
        envs.reset()
        assert isinstance(envs.render(), np.ndarray) == is_drawn


@pytest.mark.parametrize("path", ["gym:CartPole-v1", "gym:rltrain_mocks:Reach-v0", "pettingzoo:classic/go-v5", None])
def test_installed_code_records_no_folder(path):
    settings = load_config({"env_settings": {"env_path": path, "wrappers": [LIMIT]}}).env_settings
    assert with_absolute_paths(settings) == settings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "resumed_with"),
    [("mazes/maze.py:Maze", ("--set", "env_settings.subprocesses=true")), ("mazes.maze:CartPole", ("--workers", 1))],
)
def test_a_run_finds_its_code_from_another_folder(target, resumed_with, cli, tmp_path, monkeypatch):
    write_maze("project/mazes", rules="common")
    write("project/common.py", "LENGTH = 3\nimport gymnasium\nClip = gymnasium.wrappers.ClipReward")
    monkeypatch.chdir("project")
    wrappers = [{"mazes/maze.py:Pay": {"factor": 9}}, {"common.Clip": {"max_reward": 5}}]
    config = write_config(top={"env_settings": {"wrappers": wrappers}}, max_steps=30, summary_freq=30)
    assert cli(config, "--env", f"gym:{target}").code == 0

    write(tmp_path / "elsewhere/empty")
    monkeypatch.chdir(tmp_path / "elsewhere")
    run = tmp_path / "project" / RUN
    forget_code_in(tmp_path)
    assert json.loads(cli("eval", run, "--episodes", 2, "--json").out)["Toy"]["mean"] == 15
    forget_code_in(tmp_path)
    assert cli("record", run, "--out", "maze.gif").code == 0
    forget_code_in(tmp_path)
    assert cli("--results-dir", run.parent, *longer(90), *resumed_with).code == 0
    assert saved(run=run).step >= 90
    assert set(saved(run=run).run["scores"]["recent"]) == {15}
    assert dict(scalars(run / "Toy")["Info/time"])[60] == 3
