"""The state that the page is given says what the run is really doing."""

import threading

import pytest

import rltrain
from lever import Lever, good_until, script_weights, train

DASHBOARD = {"dashboard_port": 0}


@pytest.fixture
def boards(mocker, monkeypatch):
    """Each run's board. Nothing is served."""
    script_weights(monkeypatch, good_until(1000))
    monkeypatch.setattr("rltrain.dashboard.monitor.SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr("rltrain.dashboard.monitor.POLL_SECONDS", 0)
    made = []
    mocker.patch("rltrain.dashboard.server.serving", lambda board, port: made.append(board) or threading.Lock())
    return made


def test_a_hung_env_shows_as_stalled(boards):
    seen = []

    class Hanging(Lever):
        def step(self, action):
            if self.total in (20, 30):
                with pytest.MonkeyPatch.context() as patch:
                    now = boards[0].last_step_time + (45 if self.total == 20 else 1)
                    patch.setattr("time.monotonic", lambda: now)
                    seen.append(boards[0].state())
            return super().step(action)

    train(Hanging, DASHBOARD, max_steps=40)
    assert [(each["status"], each["seconds_stalled"]) for each in seen] == [("stalled", 45), ("training", None)]


def test_a_stopped_run_is_not_finished_and_its_curve_goes_on_after_a_resume(boards, capsys):
    class Stopping(rltrain.Callback):
        def on_episode(self, behavior, step, reward, length):
            if step == 40:
                raise rltrain.Stopped

    train(Lever, DASHBOARD, [Stopping()], max_steps=80, summary_freq=1000)
    train(Lever, DASHBOARD | {"checkpoint_settings.resume": True}, max_steps=80, summary_freq=1000)
    stopped, finished = (board.state() for board in boards)
    earlier, later = (each["behaviors"][0]["curves"]["Reward"] for each in (stopped, finished))
    assert len(earlier) > 10
    assert later[: len(earlier)] == earlier
    assert [(each["status"], each["is_finished"]) for each in (stopped, finished)] == [
        ("ended", False),
        ("ended", True),
    ]
    assert finished["behaviors"][0]["model"] == {"step": 80, "score": 2}
    assert finished["notice"].removeprefix("Saved Toy at step 80. ") in capsys.readouterr().out
