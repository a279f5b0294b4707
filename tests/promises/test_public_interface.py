"""A program written against a release keeps working. Additions pass; removals and changed defaults fail."""

import contextlib
import functools
import http.client
import io
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

import rltrain
from interface import MODULES, RECORDS, breaks, checked, describe, flags_of, flattened, lookup, output_of
from rltrain_mocks import MockEnv, mock_spec
from stored_runs import BEHAVIOR, FIXTURES, copy_of, trainers_built

TINY = {
    "hyperparameters": {"batch_size": 16, "buffer_size": 32},
    "network_settings": {"hidden_units": 8, "vis_encode_type": "fully_connected"},
    "time_horizon": 4,
    "max_steps": 100,
    "summary_freq": 50,
    "score_episodes": 4,
}
# The changes that CHANGELOG.md gives an upgrade step for.
ANNOUNCED = {
    "rltrain.evaluate": ["checkpoint has another default", "deterministic has another default"],
    "rltrain.OffPolicySettings": ["save_replay_buffer has another default"],
    "rltrain.OffPolicyTrainer.Settings": ["save_replay_buffer has another default"],
}
# The defaults that CHANGELOG.md lists as changed, by the end of their key.
NEW_DEFAULTS = {
    ".save_replay_buffer": True,
    ".auto.max_steps": "auto",
    ".nsac.hyperparameters.learning_rate": 0.0015,
    ".nsac.hyperparameters.tau": 0.02,
    ".nsac.hyperparameters.n_step": 3,
}


def recorded(file):
    """The entries of each release's `file` as (release, key, value), less those that an earlier release has too."""
    cases = {}
    for release, folder in RECORDS.items():
        for key, value in json.loads((folder / file).read_text()).items():
            cases.setdefault((key, str(value)), pytest.param(release, key, value, id=f"{release}-{key}"))
    return list(cases.values())


def changed(old, new):
    return {key: new.get(key, "gone") for key, value in old.items() if new.get(key, "gone") != value}


@pytest.mark.parametrize(("release", "path", "before"), recorded("names.json"))
def test_a_name_takes_the_calls_that_it_took(release, path, before):
    now = describe(lookup(path))
    if isinstance(before, list):
        assert list(breaks(before, now)) == ANNOUNCED.get(path, [])
    elif before is not None:
        assert now == before


@pytest.mark.parametrize("release", RECORDS)
@pytest.mark.parametrize("module", MODULES)
def test_a_star_import_gives_every_name(module, release):
    paths = json.loads((RECORDS[release] / "names.json").read_text())
    names = {path.split(".")[1] for path in paths if path.startswith(f"{module}.")}
    assert names <= set(MODULES[module].__all__)


@pytest.mark.parametrize(
    ("later", "problems"),
    [
        (lambda a, b=1, c=2, *, d=3, **more: None, []),
        (lambda a=0, b=1: None, []),
        (lambda a: None, ["b is gone"]),
        (lambda a, b=2: None, ["b has another default"]),
        (lambda a, b: None, ["b has another default"]),
        (lambda a, c=0, b=1: None, ["b has moved"]),
        (lambda a, *, b=1: None, ["b has moved"]),
        (lambda a, b=1, *, c: None, ["c is new and required"]),
    ],
)
def test_the_comparison_of_signatures(later, problems):
    assert list(breaks(describe(lambda a, b=1: None), describe(later))) == problems


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("UserError", "RltrainError"),
        ("EnvError", "RltrainError"),
        ("OnPolicyTrainer", "Trainer"),
        ("OffPolicyTrainer", "Trainer"),
        ("OnPolicySettings", "Hyperparameters"),
        ("OffPolicySettings", "Hyperparameters"),
        ("StochasticPolicy", "Policy"),
    ],
)
def test_a_class_keeps_its_base(name, base):
    assert issubclass(getattr(rltrain, name), getattr(rltrain, base))


def test_the_pytest_fixtures_and_the_attributes_of_a_trainer(mock_spec, mock_steps, mock_env, standin):
    spec = mock_spec("hybrid", ["vector", "image", (7,)])
    assert len(mock_steps(spec, agents=4)) == 4
    assert Path(standin).exists()
    config = {"behaviors": {BEHAVIOR: TINY | {"reward_signals": {"extrinsic": {}, "rnd": {}}}}}
    with trainers_built() as built:
        rltrain.train(config, env=mock_env({BEHAVIOR: spec}))

    trainer = built[-1]
    assert trainer.spec == spec
    assert trainer.settings.batch_size == 16
    assert trainer.config.max_steps == 100
    assert trainer.steps >= 100
    assert trainer.updates > 0
    assert trainer.policy.body.size == 8
    assert trainer.policy.spec == spec
    assert trainer.policy.progress == 1
    assert isinstance(trainer.critic, rltrain.ValueNetwork)
    assert isinstance(trainer.optimizer, rltrain.Adam)
    assert trainer.signals.tags("{} Value") == ["Extrinsic Value", "Rnd Value"]


@pytest.mark.parametrize("release", RECORDS)
def test_every_config_key_keeps_its_default(release):
    defaults = flattened(yaml.safe_load((RECORDS[release] / "defaults.yaml").read_text()))
    defaults |= {key: new for key in defaults for end, new in NEW_DEFAULTS.items() if key.endswith(end)}
    assert changed(defaults, checked(RECORDS[release] / "sections.yaml")) == {}


@pytest.mark.parametrize("release", RECORDS)
def test_every_config_key_is_still_read(release):
    written = flattened(yaml.safe_load((RECORDS[release] / "defaults.yaml").read_text()))
    assert changed(written, checked(RECORDS[release] / "defaults.yaml")) == {}


@pytest.mark.parametrize(("release", "command", "flags"), recorded("flags.json"))
def test_a_command_keeps_its_flags(release, command, flags):
    assert set(flags) <= set(flags_of(command))


@pytest.mark.parametrize(("release", "words", "effects"), recorded("flag_effects.json"))
def test_a_flag_sets_what_it_set(release, words, effects):
    assert changed(effects, checked(RECORDS[release] / "plain.yaml", *words.split())) == {}


def test_the_commands_on_a_new_run():
    Path("toy.yaml").write_text(yaml.dump({"behaviors": {"Toy": TINY}}))
    output_of("toy.yaml", "--env", "toy:hybrid", "--run-id", "toy", "--set", "env_settings.env_kwargs.sensor=image")

    score = json.loads(output_of("eval", "results/toy", "--json"))["Toy"]
    assert {"mean", "std", "ci95", "episodes"} <= set(score)
    assert score["episodes"] == 100
    assert "over 3 episodes" in output_of("eval", "results/toy", "--onnx", "--sample", "--episodes", 3)
    output_of("export", "results/toy", "--checkpoint", "best", "--out", "toy.onnx", "--unity-version", "2.0.1")
    output_of("record", "results/toy", "--out", "toy.demo", "--behavior", "Toy")
    output_of("record", "results/toy", "--out", "toy.gif")
    output_of("plot", "results/toy", "--out", "toy.csv", "--tag", "Environment/Episode Length")
    for suffix in ("onnx", "demo", "gif", "csv"):
        assert Path(f"toy.{suffix}").stat().st_size
    assert json.loads(output_of("inspect", "toy.demo", "--json"))["episodes"] == 20
    assert "rltrain.trainers" in output_of("plugins")


def test_evaluate_gives_a_score_for_each_behavior():
    run = copy_of("ppo")
    scores = rltrain.evaluate(run, lambda: MockEnv({BEHAVIOR: mock_spec("hybrid")}), episodes=5)
    assert scores[BEHAVIOR].episodes == 5


def test_a_callback_is_told_each_event_with_the_same_arguments():
    told = {}

    class Listener(rltrain.Callback):
        def on_episode(self, behavior, step, reward, length):
            told["episode"] = behavior, length > 0

        def on_summary(self, behavior, summary):
            told["summary"] = behavior, isinstance(summary, rltrain.Summary)

        def on_checkpoint(self, behavior, step, path):
            told["checkpoint"] = behavior, path.is_file()

        def on_best(self, behavior, step, path):
            told["best"] = behavior, path.is_file()

    env = functools.partial(MockEnv, {BEHAVIOR: mock_spec("hybrid")})
    rltrain.train({"behaviors": {BEHAVIOR: TINY}}, env, seed=1, callbacks=[Listener()])
    assert told == dict.fromkeys(["episode", "summary", "checkpoint", "best"], (BEHAVIOR, True))


class Page:
    """Asks the dashboard of a run in this process, as its page does."""

    def __init__(self, output):
        self.port, self.token = eventually(
            lambda: re.search(r"127\.0\.0\.1:(\d+)/#(\S+)\s", output.getvalue())
        ).groups()
        self.answered = set()

    def ask(self, method, route):
        """The answer's body, or None if the route did not succeed."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(self.port), timeout=30)) as connection:
            connection.request(method, route, headers={"X-Token": self.token})
            response = connection.getresponse()
            if response.status >= 300:
                return None
            self.answered.add((method, route))
            return response.read()

    def state(self):
        return json.loads(self.ask("GET", "/api/state"))

    def command(self, name, key, expected):
        assert self.ask("POST", f"/api/{name}") is not None
        eventually(lambda: expected in str(self.state()[key]))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def visit_every_route(output):
    page = Page(output)
    try:
        assert b"<html" in page.ask("GET", "/")
        assert {"run", "status", "notice", "gifs", "lessons", "behaviors"} <= set(page.state())
        assert eventually(lambda: page.state() and page.ask("GET", "/api/frame/0")).startswith(b"\x89PNG")
        page.command("pause", "status", "paused")
        page.command("save", "notice", "Saved")
        page.command("evaluate", "notice", "scores")
        page.command("gif", "gifs", "1")
        assert page.ask("GET", "/api/gif/0").startswith(b"GIF")
        page.command("cancel", "status", "paused")
        page.command("continue", "status", "training")
    finally:
        assert page.ask("POST", "/api/stop") is not None
    assert json.loads(page.ask("GET", "/api/ending"))["status"] == "ended"
    return page.answered


def test_the_dashboard_keeps_its_routes():
    behavior = TINY | {"max_steps": 10**9, "summary_freq": 10**9, "stop": {"minutes": 1}}
    env = functools.partial(MockEnv, {BEHAVIOR: mock_spec("hybrid", ["image"])})
    with contextlib.redirect_stdout(io.StringIO()) as output, ThreadPoolExecutor() as visitor:
        visit = visitor.submit(visit_every_route, output)
        started = time.monotonic()
        rltrain.train({"behaviors": {BEHAVIOR: behavior}, "dashboard_port": 0}, env)
        answered = visit.result()
    assert time.monotonic() - started < 60, "/api/stop did not end the run"
    records = [json.loads(file.read_text()) for file in FIXTURES.glob("interface-*/routes.json")]
    recorded = {(method, route) for each in records for route, method in each.items()}
    assert recorded - answered == {("GET", "/plotly.js")}  # only the page loaded that, and no doc named it
