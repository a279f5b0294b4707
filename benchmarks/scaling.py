"""Does it scale? Trains on a two-node Ray cluster and on two ranks, all on this machine's loopback.

python benchmarks/scaling.py [learning] [workers] [ranks] [updates] [builds]
"""

import os
import shutil
import subprocess
import sys
import time

import psutil
import yaml
from harness import RESULTS, REWARD, ROOT, SEEDS, STANDIN, curve, evaluate, run_parts, samples, spread

from rltrain_mocks.clusters import rank_variables, ray_cluster


class Run:
    """A trainer in a process of its own."""

    def __init__(self, name: str, seed: int, *words: object, variables: dict | None = None) -> None:
        self.folder = RESULTS / f"{name}-{seed}"
        self._log = RESULTS / f"{name}-{seed}-{(variables or {}).get('RANK', 0)}.txt"
        shutil.rmtree(self.folder, ignore_errors=True)
        flags = ["--results-dir", RESULTS, "--run-id", self.folder.name, "--seed", seed]
        command = [sys.executable, "-m", "rltrain", *map(str, [*flags, *words])]
        environment = os.environ | (variables or {})
        with self._log.open("w") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)

    def wait_for(self, text: str) -> None:
        while text not in self._log.read_text():
            assert self.process.poll() is None, self._log.read_text()
            time.sleep(0.05)

    def finish(self) -> None:
        assert self.process.wait() == 0, self._log.read_text()


def ball(**changes: object) -> list:
    settings = [word for key, value in changes.items() for word in ("--set", f"behaviors.*.{key}={value}")]
    return [samples() / "configs/unity_ppo_3DBall.yaml", "--env", STANDIN, *settings]


def learning() -> None:
    """Two workers, one on each node. In the ball's runs, a node is killed at step 60,000."""
    cases = {
        "ppo-cartpole": [ROOT / "config/ppo/CartPole.yaml", "--num-envs", 4],
        "d4pg-pendulum": [ROOT / "config/d4pg/Pendulum.yaml", "--num-envs", 1],
        "ppo-ball": ball(max_steps=240_000),
    }
    for name, words in cases.items():
        scores = []
        lags = []
        for seed in SEEDS:
            with ray_cluster() as cluster:
                run = Run(f"ray-{name}", seed, *words, "--ray", cluster.address, "--workers", 2)
                if name == "ppo-ball":
                    run.wait_for("step 60,000")
                    cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
                    run.wait_for("was lost")
                run.finish()
            ((behavior, score),) = evaluate(run.folder).items()
            scores.append(score)
            lags.append(max(each.value for each in curve(run.folder / behavior, "Policy/Lag")))
        print(f"ray {name}: score {spread(scores)}; highest mean lag of a summary {spread(lags)}", flush=True)


def workers() -> None:
    """Timed over whole updates, from when every player has connected."""
    rates = {1: [], 8: []}
    costs = []
    for seed in SEEDS:
        for count, window in ((1, 12_000), (8, 60_000)):
            with ray_cluster() as cluster:
                words = ball(time_horizon=16, summary_freq=2000, max_steps=10**7)
                run = Run(
                    f"ray-{count}",
                    seed,
                    "--ray",
                    cluster.address,
                    "--workers",
                    count,
                    *words,
                    "--env-args",
                    "--frame-ms",
                    20,
                )
                for index in range(count):
                    run.wait_for(f"Player {index} connected")
                run.wait_for("reward")
                first = curve(run.folder / "3DBall")[-1].step + 2000
                marks = []
                for step in (first, first + window):
                    run.wait_for(f"step {step:,},")
                    marks.append(sum(run.process.cpu_times()[:2]))
                run.process.terminate()
                run.finish()
            times = {each.step: each.wall_time for each in curve(run.folder / "3DBall")}
            rates[count].append(window / (times[first + window] - times[first]))
        costs.append(1e6 * (marks[1] - marks[0]) / window)
    ratios = [eight / one for one, eight in zip(*rates.values(), strict=True)]
    print(f"workers: steps/s with 1 {spread(rates[1])}, with 8 {spread(rates[8])}; ratio {spread(ratios)}")
    print(f"workers: with 8, the learner's CPU takes {spread(costs)} microseconds a step", flush=True)


def on_ranks(count: int, name: str, seed: int, *words: object) -> Run:
    """Rank 0's, once all have finished."""
    with rank_variables(count) as each_rank:
        runs = [Run(f"{name}-{count}", seed, *words, variables=variables) for variables in each_rank]
        for run in runs:
            run.finish()
    return runs[0]


def pace(run: Run, behavior: str, tag: str) -> float:
    """Steps a second, from the first summary that has the tag to the last."""
    first, *_, last = curve(run.folder / behavior, tag)
    return (last.step - first.step) / (last.wall_time - first.wall_time)


def ranks() -> None:
    """A small network, and the same eight environments in all, on one rank and on two."""
    for count in (1, 2):
        words = [ROOT / "config/ppo/CartPole.yaml", "--num-envs", 8 // count]
        runs = [on_ranks(count, "ranks", seed, *words) for seed in SEEDS]
        scores = [evaluate(run.folder)["CartPole"] for run in runs]
        rates = [pace(run, "CartPole", REWARD) for run in runs]
        print(f"ranks: {count}: score {spread(scores)}; steps/s {spread(rates)}", flush=True)


def updates(count: int = 7) -> None:
    """A run that is bound by its `count` updates, on one rank and on two. It needs two cores to itself."""
    size = 8192
    behavior = {
        "hyperparameters": {"buffer_size": size, "batch_size": 2048, "num_epoch": 3},
        "network_settings": {"hidden_units": 512, "num_layers": 3},
        "max_steps": count * (size + 256) + 256,
        "summary_freq": size + 256,
        "score_episodes": 10**6,
    }
    rates = {(1, 1): [], (1, 2): [], (2, 1): []}
    for seed in SEEDS:
        for (learners, threads), own in rates.items():
            config = {
                "behaviors": {"Toy": behavior},
                "env_settings": {"env_path": "toy:continuous", "env_kwargs": {"agents": 256 // learners}},
                "torch_settings": {"threads": threads, "device": "cpu"},
            }
            (path := RESULTS / "updates.yaml").write_text(yaml.safe_dump(config))
            own.append(pace(on_ranks(learners, "updates", seed, path), "Toy", "Losses/Value Loss"))
    for (learners, threads), own in rates.items():
        ratios = [each / alone for each, alone in zip(own, rates[1, 1], strict=True)]
        print(f"updates: {learners} x {threads} (ranks x threads): steps/s {spread(own)}; ratio {spread(ratios)}")


def builds() -> None:
    """Four builds with two agents each, and frames of 100 ms. A fixed ratio makes --auto step them together."""
    limit = 4 * 2 / 0.1
    fixed = ["--set=behaviors.*.hyperparameters.steps_per_update=1"]
    for frames, uneven in (("even", []), ("uneven", ["--uneven-frames"])):
        for mode, pace in (("apart", []), ("together", fixed)):
            settings = [f"--set=behaviors.*.{each}" for each in ("max_steps=1600", "summary_freq=400")]
            flags = ["--auto", *pace, *settings, "--set=evaluation.automatic=false", "--num-envs", 4]
            scene = ["--scene", "reach", "--agents", 2, "--frame-ms", 100, *uneven]
            run = Run(f"builds-{frames}-{mode}", 1, *flags, "--env", STANDIN, "--env-args", *scene)
            run.finish()
            first, *_, last = curve(run.folder / "Reach", "Policy/Learning Rate")
            rate = (last.step - first.step) / (last.wall_time - first.wall_time)
            print(f"builds: {frames} frames, {mode}: {rate / limit:.0%} of {limit:.0f} steps/s", flush=True)


if __name__ == "__main__":
    run_parts(learning, workers, ranks, updates, builds)
