"""The live page, in a real browser, during a real run."""

import re
import shutil
import time
import urllib.error
import urllib.request

import pytest
from PIL import Image

from helpers import RUN, saved, scalars, wait_until, write_config

NAME = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser_path:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path, args=quiet)
        made = browser.new_page()
        made.set_default_timeout(90_000)
        yield made
        browser.close()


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
    run = spawn(config, "--dashboard", "--timeout-wait", 8, "--env", standin, "--env-args", *scene)
    problems = []
    requested = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url := url_of(run))

    def points(chart):
        return page.evaluate(f"document.querySelector('[data-chart={chart}]')?.data?.[0].x.length ?? 0")

    def press(label, notice):
        page.get_by_role("button", name=label).click()
        page.locator(notice[0], has_text=notice[1]).wait_for()

    first = wait_until(lambda: points("reward"))
    wait_until(lambda: points("reward") > first + 1 and points("distribution") == 51)
    wait_until(lambda: page.evaluate("document.querySelector('.agent img').naturalWidth") == 240)
    assert page.locator(".track").count() == 1
    assert NAME in page.inner_text("#lessons")

    press("Pause", ("#status", "paused"))
    press("Save now", ("#notice", "Saved Cue"))
    paused_at = saved("Cue").step
    time.sleep(8.5)  # longer than a player may stay silent
    press("Evaluate", ("#notice", "over 3 episodes"))
    assert scalars(RUN / "Cue")["Evaluation/Cumulative Reward"][0][0] == paused_at
    press("Record a GIF", ("#notice", "Recorded"))
    assert Image.open(RUN / f"Cue/Cue-{paused_at}.gif").is_animated
    wait_until(lambda: page.evaluate("document.querySelector('#gif img').naturalWidth"))
    press("Continue", ("#status", "training"))
    wait_until(lambda: not page.inner_text("dd.steps").startswith(f"{paused_at:,} "))
    page.get_by_role("button", name="Stop and save").click()
    page.locator("#status", has_text=re.compile("ended|offline")).wait_for()
    assert run.finish() == 0
    assert saved("Cue").step > paused_at
    assert "Restarting" not in run.output
    assert problems == []
    assert all(each.removeprefix("blob:").startswith(url.partition("#")[0]) for each in requested)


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
    assert status("api/stop", "GET", X_Token=token) == 405
    assert status("api/state", "GET", X_Token=token, Host="rebound.test") == 400
    assert run.popen.poll() is None
    assert status("api/stop", "POST", X_Token=token) == 202
    assert run.finish() == 0
