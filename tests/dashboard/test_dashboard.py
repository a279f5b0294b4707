"""The page in a real browser: live during a real run, and as the report that the run leaves."""

import contextlib
import json
import re
import shutil
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

import rltrain
from helpers import RUN, saved, scalars, small, wait_until, write_config
from lever import good_until, script_weights
from rltrain.errors import RltrainError
from rltrain_mocks import MockEnv, mock_spec

pytestmark = pytest.mark.slow

NAME = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def page(browser):
    """No script on it may fail, and no name may run as one."""
    problems = []
    with browser.new_page() as made:
        made.set_default_timeout(90_000)
        made.on("pageerror", lambda error: problems.append(error))
        made.on("dialog", lambda dialog: problems.append(dialog.message))
        yield made
    assert problems == []


def see(page, selector, text):
    page.locator(selector, has_text=text).first.wait_for()


def button(page, label):
    return page.get_by_role("button", name=label)


def reward_steps(page):
    return page.evaluate("document.querySelector('[data-chart=reward]')?.series?.[0].points.map((p) => p[0]) ?? []")


def lesson_marks(page):
    """Each mark's step, as its place on the axis gives it, and its label."""
    return page.evaluate(
        """() => {
            const chart = document.querySelector('[data-chart=reward]');
            const last = Math.max(...chart.series.flatMap((each) => each.points.map((point) => point[0])));
            const step = (mark) => Math.round((parseFloat(mark.getAttribute('x')) * last) / 100);
            return [...chart.querySelectorAll('text.lesson')].map((mark) => [step(mark), mark.textContent]);
        }"""
    )


def tint(page, selector):
    return page.locator(selector).evaluate("(box) => getComputedStyle(box).borderLeftColor")


def url_of(run):
    run.wait_for("Dashboard: ")
    return re.search(r"Dashboard: (\S+)", run.output)[1]


def test_every_button_has_its_effect(spawn, page, standin):
    top = {"environment_parameters": {NAME: 2}, "evaluation": {"episodes": 3}}
    config = write_config(
        "Cue",
        top=top,
        trainer_type="d4pg",
        hyperparameters={"steps_per_update": 100},
        max_steps=10**9,
        summary_freq=10**6,
    )
    scene = ["--scene", "cue", "--sensor", "png", "--actions", "continuous", "--delay", 1]
    run = spawn(config, "--dashboard", "--env", standin, "--env-args", *scene)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url := url_of(run))

    def points(chart):
        return page.evaluate(f"document.querySelector('[data-chart={chart}]')?.series?.[0].points.length ?? 0")

    def press(label, notice):
        button(page, label).click()
        see(page, *notice)

    first = wait_until(lambda: points("reward"))
    wait_until(lambda: points("reward") > first + 1 and points("distribution") == 51)
    wait_until(lambda: page.evaluate("document.querySelector('.agent img').naturalWidth") == 240)
    assert page.locator(".track").count() == 1
    assert NAME in page.inner_text("#lessons")

    press("Pause", ("#status", "paused"))
    press("Save now", ("#notice", "Saved Cue"))
    paused_at = saved("Cue").step
    press("Evaluate", ("#notice", "over 3 episodes"))
    assert scalars(RUN / "Cue")["Evaluation/Cumulative Reward"][0][0] == paused_at
    press("Record a GIF", ("#notice", "Recorded"))
    assert Image.open(RUN / f"Cue/Cue-{paused_at}.gif").is_animated
    wait_until(lambda: page.evaluate("document.querySelector('#gifs img')?.naturalWidth"))
    press("Continue", ("#status", "training"))
    wait_until(lambda: not page.inner_text("dd.steps").startswith(f"{paused_at:,} "))
    press("Stop and save", ("#status", "stopped"))
    assert run.finish() == 0
    assert saved("Cue").step > paused_at
    closing = re.search("The model to ship is .*", run.output)[0]
    assert page.inner_text("#notice") == f"Saved Cue at step {saved('Cue').step:,}. {closing}"
    assert page.is_hidden("#error")
    assert "Restarting" not in run.output
    assert all(each.removeprefix("blob:").startswith(url.partition("#")[0]) for each in requested)


def test_with_workers_it_shows_findings_the_time_left_and_crashes(spawn, page, standin):
    config = write_config("Ledge", hyperparameters={"buffer_size": 4096}, max_steps=10**9, stop={"minutes": 20})
    scene = ["--scene", "ledge", "--flaw", "space-size", "--agents", 30, "--frame-ms", 10]
    limits = ["--workers", 2, "--max-lifetime-restarts", 1, "--restarts-rate-limit-n", -1]
    run = spawn(config, "--dashboard", *limits, "--env", standin, "--env-args", *scene)
    page.goto(url_of(run))

    def crash_players():
        for each in run.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "--mlagents-port" in each.cmdline():
                    each.kill()

    see(page, "#findings li", "Space Size")
    assert page.locator("#warnings li").count() == 0
    assert page.inner_text("dd.left") in ("18 min", "19 min", "20 min")
    assert page.inner_text(".end") == "Ends at step 1,000,000,000, or after 20 minutes of training."

    button(page, "Pause").click()
    see(page, "#status", "paused")
    button(page, "Record a GIF").click()
    see(page, "#error", "nothing to make a GIF of")
    assert page.is_hidden("#notice")
    button(page, "Save now").click()
    see(page, "#notice", "Saved Ledge")
    assert page.is_hidden("#error")
    assert tint(page, "#error") != tint(page, "#notice")
    button(page, "Continue").click()
    see(page, "#status", "training")

    crash_players()
    see(page, "#warnings li", "Restarting it")
    wait_until(lambda: crash_players() or run.popen.poll() is not None)  # until one of them has no restart left
    see(page, "#status", "failed")
    assert run.finish() == 1
    assert "not restarted again" in page.inner_text("#error")
    assert f"Saved Ledge at step {saved('Ledge').step:,}" in page.inner_text("#notice")


class Pair(MockEnv):
    """Two behaviors with cameras. No episode ends while `hold` is set."""

    def __init__(self, hold):
        super().__init__({name: mock_spec("discrete", ["image"]) for name in ("Left", NAME)}, agents=3)
        self.hold = hold

    def step(self, actions):
        time.sleep(0.03)
        return self._tick(end_chance=0 if self.hold.is_set() else 0.3)


class Session:
    """Runs of `Pair` on a thread. Their evaluations and recordings last for as long as `hold` is set."""

    def __init__(self, capsys):
        self.hold = threading.Event()
        self._capsys = capsys
        self._thread = ThreadPoolExecutor(1)

    def start(self, config):
        holds = iter([threading.Event()])  # the first env is the one that trains
        self.run = self._thread.submit(rltrain.train, config, lambda: Pair(next(holds, self.hold)))
        self.url = wait_until(lambda: re.search(r"Dashboard: (\S+)", self._capsys.readouterr().out))[1]

    def ask(self, route, method="GET"):
        base, _, token = self.url.partition("#")
        request = urllib.request.Request(f"{base}api/{route}", method=method, headers={"X-Token": token})
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()

    def close(self):
        if not self.run.done():
            self.ask("stop", "POST")
        self._thread.shutdown()


@pytest.fixture
def session(capsys):
    made = Session(capsys)
    yield made
    made.close()


def test_evaluations_recordings_lessons_and_a_resume_whose_last_save_fails(session, page):
    soon = {"measure": "progress", "behavior": "Left", "threshold": 30 / 10**6}
    never = {"measure": "reward", "behavior": "Left", "threshold": 99}
    lessons = [{"value": 0, "completion_criteria": soon}, {"name": NAME, "value": 1, "completion_criteria": never}]
    config = {
        "default_settings": small(max_steps=10**6, summary_freq=20, hyperparameters={"buffer_size": 4096}),
        "environment_parameters": {"gap": {"curriculum": [*lessons, {"value": 2}]}},
        "dashboard_port": 0,
    }
    session.hold.set()
    session.start(config | {"evaluation": {"every_steps": 100, "episodes": 3}})
    wait_until(
        lambda: (
            any(RUN.glob("Left/events*")) and len(scalars(RUN / "Left").get("Environment/Lesson Number/gap", [])) == 5
        )
    )

    page.goto(session.url)
    see(page, "#activity", "Evaluating: 0 of 3 episodes")
    assert page.inner_text("#status") == "evaluating"
    wait_until(lambda: reward_steps(page))
    assert f"lesson 2 of 3: {NAME}" in page.inner_text("#lessons")
    [(step, label)] = marks = lesson_marks(page)
    assert 30 < step <= 33
    assert label == "lesson 2"

    button(page, "Pause").click()
    session.hold.clear()
    see(page, "#status", "paused")
    button(page, "Record a GIF").dblclick()
    see(page, "#notice", "Recorded")
    wait_until(
        lambda: page.evaluate("[...document.querySelectorAll('#gifs img')].filter((i) => i.naturalWidth).length") == 2
    )
    for image in page.locator("#gifs img").all():
        box = image.bounding_box()
        assert box["y"] + box["height"] < page.viewport_size["height"]
    state = json.loads(session.ask("state"))
    assert state["gifs"] == 2
    assert state["jobs"] == []

    session.hold.set()
    button(page, "Record a GIF").click()
    see(page, "#activity", re.compile(r"Recording .*: \d+ steps"))
    session.ask("gif", "POST")  # as from a second tab
    button(page, "Cancel").click()
    see(page, "#notice", "cancelled")
    assert json.loads(session.ask("state"))["jobs"] == []
    button(page, "Evaluate").click()
    see(page, "#activity", "episodes")
    button(page, "Stop and save").click()
    see(page, "#status", "stopped")
    session.run.result()
    assert page.inner_text("#notice").count("The model to ship") == 2

    stopped_at = saved("Left").step
    earlier = [step for step, _ in saved("Left").run["curves"]["Reward"]]
    assert earlier
    session.start(config | {"checkpoint_settings": {"resume": True}})
    page.goto(session.url)
    wait_until(lambda: max(reward_steps(page), default=0) > stopped_at)
    assert reward_steps(page)[: len(earlier)] == earlier
    assert lesson_marks(page) == marks
    (RUN / "Left/checkpoint.pt").unlink()
    (RUN / "Left/checkpoint.pt").mkdir()
    page.evaluate("window.setTimeout = () => {}")  # as in a tab that has long been hidden
    session.ask("stop", "POST")
    see(page, "#status", "failed")
    assert isinstance(session.run.exception(), RltrainError)
    assert "Cannot save 'Left'" in page.inner_text("#error")
    assert f"was not saved. There is a checkpoint from step {stopped_at}." in page.inner_text("#error")
    assert "Left" not in page.inner_text("#notice")


def test_nothing_about_the_run_is_served_without_the_token(spawn):
    run = spawn(write_config(NAME, max_steps=10**9, summary_freq=10**6), "--dashboard", "--env", "toy:hybrid")
    base, _, token = url_of(run).partition("#")

    def status(path, method, **headers):
        request = urllib.request.Request(
            base + path, method=method, headers={key.replace("_", "-"): each for key, each in headers.items()}
        )
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status
        except urllib.error.HTTPError as error:
            return error.code

    assert base.startswith("http://127.0.0.1:")
    assert status("api/stop", "POST") == 403
    assert status("api/stop", "POST", X_Token="x") == 403
    assert status("api/state", "GET") == 403
    assert status("api/ending", "GET") == 403
    assert status("api/stop", "GET", X_Token=token) == 405
    assert status("api/state", "GET", X_Token=token, Host="rebound.test") == 400
    assert run.popen.poll() is None
    assert status("api/stop", "POST", X_Token=token) == 202
    assert run.finish() == 0


def test_a_killed_run_shows_no_pace_and_no_end_time(spawn, page):
    run = spawn(write_config(max_steps=10**9, summary_freq=10**6), "--dashboard", "--env", "toy:hybrid")
    page.goto(url_of(run))
    page.locator("dd.when").wait_for()
    run.end()
    see(page, "#status", "offline")
    page.locator("dd.when").wait_for(state="hidden")
    assert page.is_hidden("dd.pace")
    assert page.title() == "ppo · offline · rltrain"


def test_the_report_opens_alone_and_explain_adds_to_it(cli, page, monkeypatch, mocker):
    script_weights(monkeypatch, good_until(1000))
    mocker.patch("rltrain.tools.explanation.WORST_EPISODES", 1)
    name = "</script><!--<script>alert(1)</script>$state"
    config = write_config(name, max_steps=100, summary_freq=20, hyperparameters={"batch_size": 10, "buffer_size": 10})
    closing = cli(config, "--env", "gym:lever:Lever").out
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url := (RUN / "report.html").absolute().as_uri())

    assert page.inner_text("#status") == "finished"
    assert page.inner_text("h2") == name
    assert page.inner_text(".end") == "Finished, as it has reached max_steps."
    assert "(score 2 +/- 0 over 20 episodes)" in page.inner_text("#notice")
    assert closing.endswith(f"{RUN / 'report.html'}.\n{page.inner_text('#next')}\n")
    assert closing.endswith("--resume and a higher max_steps.\n")
    assert reward_steps(page) == [20, 40, 60, 80, 100]
    assert page.locator("[data-chart=reward] path").first.bounding_box()["width"] > 500
    assert page.is_hidden("nav")

    for _ in range(2):  # the second replaces the first
        assert cli("explain", RUN, "--episodes", 2).code == 0
    page.reload()
    assert page.locator("h2").all_inner_texts() == [name, f"{name}, explained at step 100"]
    assert page.locator("table").count() == 3
    assert "constant" in page.locator("td").all_inner_texts()
    assert page.evaluate("[...document.querySelectorAll('#explanations img')].map((i) => i.naturalWidth)") == [800]
    assert reward_steps(page) == [20, 40, 60, 80, 100]
    assert set(requested) == {url}
