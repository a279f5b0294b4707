"""Stop, Play, Pause and crashes in the Editor, whose part the stand-in's academy takes on a thread."""

import _thread
import contextlib
import logging
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rltrain
from helpers import RUN, free_port, saved, scalars, small, wait_until
from rltrain import EnvContext, EnvError, UserError
from rltrain.config.loading import load_config
from rltrain.config.parameters import Constant
from rltrain.envs.base import Stopped
from rltrain.envs.opening import open_envs
from rltrain.run.hooks.saving import Saving
from rltrain_mocks.player.academy import Academy, Quit
from rltrain_mocks.player.cues import Reader
from rltrain_mocks.player.main import SCENES, parse

pytestmark = pytest.mark.slow

AGENTS = 4
TIMEOUT = 9000


class Play:
    """One press of Play, in the cue scene. Its methods block as the Editor's main thread does."""

    def __init__(self, port, *arguments, names=("Cue",)):
        words = ["--mlagents-port", port, "--host", "127.0.0.1", "--scene", "cue", "--agents", 0, *arguments]
        options = parse(list(map(str, words)))
        self.log = []
        self.academy = Academy(options, self.log.append)
        assert self.academy.connect()
        self.scene = SCENES["cue"](self.academy, options)
        for name in names * AGENTS:
            agent = Reader(self.academy, options)
            agent.behavior = name
            agent.enable()

    def step(self, count):
        for _ in range(count):
            self.academy.step(self.scene)
        return self

    def until_told_to_quit(self):
        with pytest.raises(Quit):
            self.step(100_000)
        self.academy.hang_up()
        return self

    def stop(self):
        self.academy.say_goodbye()
        return self

    def crash(self):
        self.academy.hang_up()
        return self


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def person(port, caplog, mocker):
    """Carries out a function on a thread, once the run listens."""
    caplog.set_level(logging.INFO, "rltrain")
    mocker.patch("rltrain.envs.unity.editor.LOOK_SECONDS", 0.1)

    def when_it_listens(act):
        wait_until(lambda: "Listening on port" in caplog.text)
        return act()

    with ThreadPoolExecutor(1) as thread:
        yield lambda act: thread.submit(when_it_listens, act)


class Clock:
    """The connection's clock. It stands still until the test moves it."""

    def __init__(self):
        self.now = 0
        self.readings = 0

    def monotonic(self):
        self.readings += 1
        return self.now

    def run_until(self, condition, stride):
        def tick():
            self.now += stride
            return condition()

        wait_until(tick)

    def run_past_the_timeout(self):
        """Returns once the connection has seen that time."""
        enough = self.readings + 4
        self.run_until(lambda: self.readings >= enough, TIMEOUT)


@pytest.fixture
def clock(mocker):
    return mocker.patch("rltrain.envs.unity.connection.time", Clock())


@contextlib.contextmanager
def pool(port, **settings):
    config = load_config({"env_settings": {"editor_port": port} | settings})
    context = EnvContext(config.env_settings)
    guard = threading.Timer(60, context.stop.set)  # or a fault would wait forever
    guard.start()
    try:
        with open_envs(config, None, context) as envs:
            yield envs
    finally:
        guard.cancel()


def train(port, behavior, keep_alive=True, **options):
    config = {
        "behaviors": {"Cue": behavior},
        "env_settings": {"editor_port": port, "keep_alive": keep_alive, "max_lifetime_restarts": 0},
        "environment_parameters": {"gravity": 3},
    }
    rltrain.train(config, **options)


def saved_step():
    return saved("Cue").step if (RUN / "Cue/checkpoint.pt").exists() else 0


def step_until_waiting(envs):
    while not envs.step({}).is_waiting:
        pass


@pytest.mark.parametrize("threaded", [False, True])
def test_a_run_is_saved_at_each_stop_reload_and_crash_and_keeps_its_replay(port, person, mocker, threaded):
    seen = mocker.spy(Saving, "on_new_behaviors")
    ticks = 5  # of episodes that last four decisions, so that each Play breaks one off

    def work():
        plays = [Play(port, "--delay", 3).step(ticks).stop()]
        first = wait_until(saved_step)
        assert wait_until((RUN / "Cue.onnx").exists)
        plays.append(Play(port, "--delay", 3).step(ticks))  # a script reload says no goodbye
        plays.append(Play(port, "--delay", 3))
        second = wait_until(lambda: saved_step() > first and saved_step())
        plays[-1].step(ticks).crash()
        wait_until(lambda: saved_step() > second)
        return [*plays, Play(port, "--delay", 3).until_told_to_quit()]

    done = person(work)
    train(port, small(trainer_type="sac", hyperparameters={"buffer_size": 1000}, max_steps=100, threaded=threaded))
    plays = done.result()
    for play in plays:
        assert "parameter gravity: constant 3" in play.log
        assert "engine time scale: 20" in play.log
    assert len({play.log[0] for play in plays}) == len(plays)  # the line with the seed

    (behavior,) = seen.call_args.args[1]
    buffer = behavior.trainer.buffer
    rows = np.arange(buffer.size)
    clock = buffer["obs_1"][rows, 0]
    is_linked = buffer["next"][rows] >= 0
    assert behavior.steps >= 100
    assert is_linked.sum() >= 100 - 4 * AGENTS
    assert (clock[buffer["next"][rows[is_linked]]] >= np.minimum(clock[is_linked] + 0.3, 1)).all()


def test_ctrl_c_ends_the_wait_and_the_run_resumes_under_auto(port, person, caplog):
    def work():
        Play(port).step(5).stop()
        wait_until(saved_step)
        _thread.interrupt_main()

    done = person(work)
    train(port, {"max_steps": 50}, auto=True)
    done.result()
    assert 0 < saved_step() < 50

    caplog.clear()
    done = person(lambda: (Play(port).step(2).stop(), Play(port).until_told_to_quit()))
    train(port, {"max_steps": 50}, auto=True, overrides={"checkpoint_settings.resume": True})
    done.result()
    assert saved_step() >= 50


def test_a_wait_is_not_training_time(port, person, mocker):
    seen = mocker.spy(Saving, "on_new_behaviors")

    def work():
        Play(port).step(3).stop()
        wait_until(saved_step)
        clock = seen.call_args.args[1][0].scores.clock
        before = clock.seconds
        time.sleep(0.3)
        during = clock.seconds
        Play(port).until_told_to_quit()
        return before, during, clock

    done = person(work)
    train(port, small(max_steps=40))
    before, during, clock = done.result()
    assert during == before
    assert clock.seconds > during


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"arguments": ["--sensor", "floats"]},
            r"(?s)'Cue' have changed.*image \[3, 20, 20\] +<- differs.*--initialize",
        ),
        ({"arguments": ["--sensor", "png", "--pixels", 8]}, r"(?s)image \[3, 8, 8\] +<- differs.*--initialize-from"),
        ({"arguments": ["--actions", "hybrid"]}, r"(?s)1 continuous, branches \[4\] +<- differs.*--initialize-from"),
        ({"arguments": ["--package-version", "4.0.0"]}, "from 3.0.0 to 4.0.0.*--resume"),
        ({"names": ("Clue",)}, r"had the behaviors \['Cue'\], and has \['Clue'\].*init_path"),
        ({"names": ("Cue", "Foe")}, r"new behaviors \['Foe'\].*--resume"),
    ],
)
def test_a_changed_play_is_ended_and_the_next_one_goes_on(port, person, caplog, change, words):
    def work():
        Play(port).step(1).stop()
        changed = Play(port, *change.get("arguments", ()), names=change.get("names", ("Cue",))).until_told_to_quit()
        Play(port).until_told_to_quit()
        return changed

    done = person(work)
    with pool(port, keep_alive=True) as envs:
        envs.reset()
        tick = envs.step({})
    assert done.result().academy.decisions == 0
    assert re.search(words, caplog.text)
    assert tick.dropped["Cue"].tolist() == [0, 1, 2, 3]
    assert list(tick.steps) == ["Cue"]
    assert tick.steps["Cue"].observations[0].shape == (AGENTS, 4)


def test_another_compression_is_named_though_no_size_differs(port, person):
    person(lambda: (Play(port, "--sensor", "png").step(1), Play(port, "--sensor", "floats").until_told_to_quit()))
    with pool(port) as envs:
        envs.reset()
        with pytest.raises(UserError, match=r"compression of the sensor .* of 'Cue' has changed.*--resume"):
            envs.step({})


def test_changes_that_the_run_can_take_get_a_warning(port, person, caplog):
    person(lambda: (Play(port, names=("Cue", "Foe")).step(1).stop(), Play(port, "--sensor", "goal").step(1)))
    with pool(port, keep_alive=True) as envs:
        envs.reset()
        assert list(envs.step({}).steps) == ["Cue"]
    assert "began without ['Foe']" in caplog.text
    assert "kept their sizes, but not their names or types" in caplog.text


@pytest.mark.parametrize("keep_alive", [False, True])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_pause_outlasts_the_timeout_and_breaks_no_episode(port, person, clock, caplog, keep_alive, steps_before):
    def work():
        play = Play(port, "--delay", 9).step(steps_before)
        clock.run_until(lambda: "The run waits for it" in caplog.text, TIMEOUT)
        clock.run_past_the_timeout()
        play.until_told_to_quit()

    done = person(work)
    with pool(port, keep_alive=keep_alive, timeout_wait=TIMEOUT) as envs:
        envs.reset()
        tick = envs.step({})
    done.result()
    assert not tick.dropped
    assert tick.steps["Cue"].observations[1][:, 0] == pytest.approx([1 / 9] * AGENTS)
    assert caplog.text.count("The run waits for it") == 1
    assert ("Decision Requester" in caplog.text) == (steps_before == 0)


@pytest.mark.parametrize("is_paused_first", [False, True])
def test_an_editor_that_has_vanished_is_noticed(port, person, clock, caplog, is_paused_first):
    def work():
        play = Play(port).step(1)
        if is_paused_first:
            clock.run_until(lambda: "The run waits for it" in caplog.text, TIMEOUT)
        play.crash()
        clock.run_until(lambda: "has closed its connection" in caplog.text, 1)
        clock.now += TIMEOUT

    done = person(work)
    with pool(port, timeout_wait=TIMEOUT) as envs:
        envs.reset()
        with pytest.raises(EnvError, match=r"did not come back in 9000 s.*--keep-alive"):
            envs.step({})
    done.result()
    assert ("The run waits for it" in caplog.text) == is_paused_first


def test_the_first_play_must_come_in_time(port):
    with pool(port, timeout_wait=0.01) as envs, pytest.raises(EnvError, match=r"did not connect.*--keep-alive"):
        envs.reset()


def test_keep_alive_waits_for_the_first_play_without_a_limit(port, person, clock):
    person(lambda: (clock.run_past_the_timeout(), Play(port).until_told_to_quit()))
    with pool(port, timeout_wait=TIMEOUT, keep_alive=True) as envs:
        assert len(envs.reset().steps["Cue"]) == AGENTS


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_lesson_that_begins_during_a_wait_reaches_the_editor(port, person, is_stopped):
    has_begun = threading.Event()

    def work():
        play = Play(port, "--delay", 9).step(3)
        if is_stopped:
            play.stop()
        has_begun.wait(60)
        return (Play(port, "--delay", 9) if is_stopped else play).until_told_to_quit()

    done = person(work)
    with pool(port, keep_alive=True, timeout_wait=0.3) as envs:
        envs.reset()
        envs.reports_waiting = True
        step_until_waiting(envs)
        envs.set_parameters({"gravity": Constant(5)})
        assert envs.reset().is_waiting
        has_begun.set()
        while not (tick := envs.step({})).steps:
            pass
    assert "parameter gravity: constant 5" in done.result().log
    assert tick.steps["Cue"].observations[1].tolist() == [[0]] * AGENTS  # all episodes start anew


def test_after_a_reset_the_waiting_agents_act_once_with_zeros(port, person, mocker):
    acted = mocker.spy(Reader, "on_action")
    done = person(lambda: Play(port, "--delay", 9, "--actions", "hybrid").until_told_to_quit())
    with pool(port) as envs:
        envs.reset()
        envs.reset()
    done.result()
    assert [call.args[1:] for call in acted.call_args_list] == [([0.0], [0])] * AGENTS


def test_an_academy_that_wakes_after_stop_is_no_play(port, person):
    """Game code that touches `Academy.Instance` in `OnDestroy` makes one, which says goodbye at the next Play."""
    done = person(lambda: (Play(port).step(1).stop(), Play(port).stop(), Play(port).until_told_to_quit()))
    with pool(port, keep_alive=True) as envs:
        envs.reset()
        assert len(envs.step({}).steps["Cue"]) == AGENTS
    done.result()


@pytest.mark.parametrize("next_press", [Play.stop, Play.until_told_to_quit])
def test_an_editor_left_paused_by_an_earlier_run_does_not_end_the_next(port, person, next_press):
    paused = person(lambda: Play(port).step(1))
    with pool(port) as envs:
        envs.reset()
        envs.send({})
        paused.result()
    with pool(port) as envs:
        done = person(lambda: (next_press(paused.result()), Play(port).until_told_to_quit()))
        assert len(envs.reset().steps["Cue"]) == AGENTS
    done.result()


def test_without_keep_alive_stop_ends_the_run(port, person):
    person(lambda: Play(port).step(1).stop())
    with pool(port) as envs:
        envs.reset()
        with pytest.raises(Stopped):
            envs.step({})


@pytest.mark.parametrize("threaded", [False, True])
def test_evaluations_play_in_the_editor_and_give_way_to_a_stop(port, person, mocker, caplog, threaded):
    mocker.patch("rltrain.run.hooks.evaluations.FEWEST_STEPS_APART", 1)

    def work():
        first = Play(port, "--delay", 3)
        while first.log.count("reset") < 1:  # the first evaluation has begun
            first.step(1)
        first.step(2).stop()
        wait_until(saved_step)
        return Play(port, "--delay", 3).until_told_to_quit()

    done = person(work)
    train(port, small(max_steps=600, summary_freq=200, threaded=threaded))
    done.result()
    assert "The Editor has stopped or paused" in caplog.text
    assert saved("Cue").run["result"]["episodes"] == 20
    assert {length for _, length in scalars(RUN / "Cue")["Environment/Episode Length"]} == {4}
