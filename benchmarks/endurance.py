"""Does a long run last? Kills a run again and again, watches its memory, and scales its inputs tenfold.

python benchmarks/endurance.py [kills] [memory] [scaling] [dashboard]
"""

import random
import shutil
import statistics
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import psutil
import yaml
from harness import RESULTS, ROOT, STANDIN, curve, run_parts, spread

import rltrain
from rltrain.demos import demo_file
from rltrain.demos.demonstrations import Demonstrations, Recording
from rltrain.demos.sources import read_recordings
from rltrain.store.checkpoint import Checkpoint
from rltrain_mocks import MockEnv, mock_spec, mock_steps

SPEC = mock_spec()


def kills(count: int = 50) -> None:
    """Checkpoints come so often that most of the run's time goes to saving."""
    folder = RESULTS / "killed"
    rng = random.Random(0)
    last = 0
    in_a_save = 0
    shutil.rmtree(folder, ignore_errors=True)
    settings = {
        "hyperparameters": {"batch_size": 64, "buffer_size": 128},
        "max_steps": 10**9,
        "checkpoint_interval": 30,
    }
    (config := RESULTS / "killed.yaml").write_text(yaml.safe_dump({"default_settings": settings | {"time_horizon": 8}}))
    command = [
        sys.executable,
        "-m",
        "rltrain",
        config,
        "--env",
        STANDIN,
        "--results-dir",
        RESULTS,
        "--run-id",
        folder.name,
    ]
    for kill in range(count):
        resume = ["--resume"] * (folder / "configuration.yaml").exists()
        process = psutil.Popen([*command, *resume], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        if kill % 5 == 4:  # during the start
            time.sleep(rng.uniform(0, 4))
        else:
            said = "".join(
                iter(lambda process=process: "" if "Training" in (line := process.stderr.readline()) else line, "")
            )
            assert not last or f"from step {last:,}" in said, said
            wait_for_a_save(folder / "3DBall/checkpoint.pt")
            time.sleep(rng.uniform(0, 0.5))
        assert process.poll() is None, process.stderr.read()
        children = process.children(recursive=True)
        process.kill()
        process.wait()
        deadline = time.monotonic() + 10
        while any(is_alive(child) for child in children):
            assert time.monotonic() < deadline, "a child outlived the run"
        in_a_save += any(folder.rglob("*.unfinished"))
        steps = {file.name: Checkpoint.read(file).step for file in folder.rglob("*.pt")}
        assert steps.get("checkpoint.pt", 0) == max(steps.values(), default=0) >= last
        last = steps.get("checkpoint.pt", 0)
    print(f"kills: {count}, of which {in_a_save} left a file half written. Every checkpoint was whole. Step {last:,}.")


def wait_for_a_save(path) -> None:
    began = time.time()
    while not (path.exists() and path.stat().st_mtime > began):
        assert time.time() - began < 60
        time.sleep(0.01)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def train(steps: int, agents: int, buffer_size: int) -> None:
    settings = {"batch_size": 2048, "buffer_size": buffer_size, "num_epoch": 1}
    network = {"hidden_units": 16, "normalize": True}
    behavior = {"hyperparameters": settings, "network_settings": network, "max_steps": steps, "summary_freq": 500_000}
    saving = {"results_dir": RESULTS, "run_id": "endurance", "force": True}
    rltrain.train(
        {"default_settings": behavior, "checkpoint_settings": saving}, lambda: MockEnv({"Mock": SPEC}, agents)
    )


def memory() -> None:
    """Half of all endings bring a new id, so 5M steps use about 370,000."""
    sizes = []
    thread = threading.Thread(target=train, args=(5_000_000, 500, 20_480))
    thread.start()
    while thread.is_alive():
        sizes.append(psutil.Process().memory_info().rss / 2**20)
        time.sleep(0.2)
    print(
        "memory: median MiB in each fifth of 5M steps:",
        [round(statistics.median(each)) for each in np.array_split(sizes, 5)],
    )


def scaling() -> None:
    def load_demo(steps: int) -> None:
        Demonstrations(read_recordings(str(RESULTS / f"{steps}.demo")), SPEC)

    for count in (10_000, 100_000):
        steps = mock_steps(SPEC, count)
        (RESULTS / f"{count}.demo").write_bytes(
            demo_file.to_bytes(Recording("Mock", SPEC, steps, SPEC.actions.idle(steps.mask)))
        )
    train(1, 1, 2048)  # so that no import is counted
    jobs = {
        "agents, for 100 ticks": lambda scale: train(40_000 * scale, 500 * scale, 10_240),
        "buffer, for 2 updates": lambda scale: train(45_000 * scale, 500, 20_480 * scale),
        "demo": lambda scale: load_demo(10_000 * scale),
    }
    for name, job in jobs.items():
        seconds = []
        peaks = []
        for scale in (1, 10):
            started = time.process_time()
            job(scale)
            seconds.append(time.process_time() - started)
            tracemalloc.start()
            job(scale)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        print(
            f"scaling: ten times the {name}: {seconds[1] / seconds[0]:.1f}x the time, "
            f"{peaks[1] / peaks[0]:.1f}x the memory"
        )


def dashboard() -> None:
    """What it costs with no page open: the share of the loop's time that goes to it."""
    from rltrain.dashboard.monitor import Dashboard

    spent = [0.0]
    call = Dashboard.after_rollout
    shares = []

    def timed(*arguments) -> None:
        started = time.perf_counter()
        call(*arguments)
        spent[0] += time.perf_counter() - started

    Dashboard.after_rollout = timed
    for seed in range(3):
        spent[0] = 0.0
        overrides = {"dashboard_port": 0, "env_settings.seed": seed, "behaviors.*.max_steps": 40_000}
        overrides |= {"checkpoint_settings": {"results_dir": RESULTS, "force": True}}
        points = curve(rltrain.train(ROOT / "config/ppo/CartPole.yaml", overrides=overrides) / "CartPole")
        shares.append(100 * spent[0] / (points[-1].wall_time - points[0].wall_time))
    print(f"dashboard: {spread(shares)} % of the time")


if __name__ == "__main__":
    run_parts(kills, memory, scaling, dashboard)
