"""What does a learner cost, and is the ranks' gradient exact? Measures its parts one by one, on loopback.

python benchmarks/learner.py [gradient] [ingest] [transport] [traffic]
"""

import contextlib
import copy
import io
import itertools
import multiprocessing
import os
import pickle
import time
from concurrent.futures import Future, ProcessPoolExecutor, wait
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import yaml
from harness import RESULTS, SEEDS, STANDIN, run_parts, samples, spread
from torch.nn.utils import parameters_to_vector

from rltrain import Batch, ObservationSpec, registry
from rltrain.config.loading import load_config
from rltrain.launch import launch
from rltrain.play.actor import Actor
from rltrain.play.messages import Block, Rollout
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.run.plan import resolve
from rltrain.run.ranks.replica import Replica
from rltrain.workers.process_group import joined
from rltrain.workers.processes import ThisMachine
from rltrain.workers.worker import pack_answer
from rltrain_mocks import mock_spec, mock_steps
from rltrain_mocks.clusters import rank_variables, ray_cluster


def gradient() -> None:
    """Two gloo ranks take one step on halves of a batch, and one learner on the whole. It also sizes their buffers."""
    with rank_variables(2) as each_rank, ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        errors, shares = zip(*pool.map(_gradient_errors, each_rank), strict=True)
    print(f"gradient: the averaged one is off by {spread(np.max(errors, axis=0).tolist())} of the joined batch's norm")
    print(f"gradient: a rank's buffer is {spread(np.ravel(shares).tolist())} of one learner's", flush=True)


def _gradient_errors(variables: dict) -> tuple[list[float], list[float]]:
    os.environ.update(variables)
    config = load_config(samples() / "configs/unity_ppo_3DBall.yaml").behaviors["3DBall"]
    errors = []
    shares = []
    with joined() as peers:
        for seed in SEEDS:
            torch.manual_seed(seed)
            alone = registry.load("trainers", "ppo")(mock_spec("continuous", [(8,)]), config)
            rank = copy.deepcopy(alone)
            Replica(Behavior("3DBall", rank), peers)
            shares.append(rank.buffer.capacity / alone.buffer.capacity)
            rng = np.random.default_rng(seed)
            for status in (0, 1):
                steps = mock_steps(alone.spec, 64, [status] * 64, rng)
                decisions = Actor(alone.policy).act(alone.policy, steps, False, True)
                for trainer in (alone, rank):
                    trainer.observe(steps, decisions)
            rows = alone.buffer.finished_rows()
            for trainer in (alone, rank):
                trainer.estimate_targets(rows)
            alone.learn(Batch(alone.buffer, rows))
            rank.buffer.share = rank.optimizer.averager.share
            with rank.optimizer.averager.opened():
                rank.learn(Batch(rank.buffer, rows[peers.index :: 2]))
            # After one step, Adam's means are a tenth of the gradient.
            whole, averaged = (parameters_to_vector(each.optimizer.state["means"]) for each in (alone, rank))
            errors.append(float((averaged - whole).norm() / whole.norm()))
    return errors, shares


class Recorder(ThisMachine):
    """A host that keeps its one worker's answers."""

    def __init__(self) -> None:
        self.answers = []

    def start(self, setup: bytes) -> object:
        connection = super().start(setup)
        exchange = connection.exchange

        def recorded(broadcast: bytes) -> Future:
            self.answers.append(exchange(broadcast))
            return self.answers[-1]

        connection.exchange = recorded
        return connection


class Replayer(ThisMachine):
    """A host whose workers answer at once, each from its own place in a recording."""

    def __init__(self, recording: Recorder) -> None:
        answers = [each.result() for each in recording.answers if each.done()]
        self._greeting = next(each for each in answers if pickle.loads(each)[1].new_behaviors)
        self._reports = [each for each in answers if len(each) > 2000 and each != self._greeting]
        self._places = itertools.count()
        self.exchanges = 0

    def start(self, setup: bytes) -> object:
        reports = itertools.islice(itertools.cycle(self._reports), next(self._places), None)
        answers = itertools.chain([self._greeting], reports)

        def exchange(broadcast: bytes) -> Future:
            self.exchanges += 1
            answer = Future()
            answer.set_result(next(answers))
            return answer

        return SimpleNamespace(exchange=exchange, place="", close=lambda politely: None)


class Stopwatch(Hook):
    """Marks the steps, the exchanges, and the CPU time in and outside updates after each pass of the loop."""

    def __init__(self, host: Replayer) -> None:
        self.marks = []
        self._host = host
        self._updating = 0.0

    def on_new_behaviors(self, behaviors: list) -> None:
        self._trainer = behaviors[0].trainer
        update = self._trainer.update

        def timed() -> dict:
            started = time.process_time()
            stats = update()
            self._updating += time.process_time() - started
            return stats

        self._trainer.update = timed

    def after_rollout(self, rollout: object) -> None:
        ingesting = time.process_time() - self._updating
        self.marks.append((self._trainer.steps, self._host.exchanges, self._updating, ingesting))


def ingest() -> None:
    """The learner's loop in CPU time, without updates, summaries, saves and the transport. An answer has five ticks."""

    def train(host: object, seed: int, count: int, *hooks: Hook, **changes: object) -> None:
        config = yaml.safe_load((samples() / "configs/unity_ppo_3DBall.yaml").read_text())
        behavior = config["behaviors"]["3DBall"]
        behavior["hyperparameters"] |= changes.pop("hyperparameters") | {"num_epoch": 1}
        behavior |= changes | {"time_horizon": 16, "threaded": False, "summary_freq": 10**6}
        config["env_settings"] = {"env_path": STANDIN, "seed": seed}
        config["cluster_settings"] = {"workers": count}
        config["checkpoint_settings"] = {"results_dir": str(RESULTS), "run_id": "ingest", "force": True}
        (path := RESULTS / "ingest.yaml").write_text(yaml.safe_dump(config))
        with mock.patch("rltrain.launch.ThisMachine", lambda: host), contextlib.redirect_stdout(io.StringIO()):
            launch(resolve(load_config(path)), hooks)

    rates = []
    sizes = []
    epochs = []
    for seed in SEEDS:
        train(recording := Recorder(), seed, 1, hyperparameters={"buffer_size": 60, "batch_size": 60}, max_steps=6000)
        stopwatch = Stopwatch(host := Replayer(recording))
        train(host, seed, 256, stopwatch, hyperparameters={"batch_size": 4000}, max_steps=250_000)
        marks = np.array([mark for mark in stopwatch.marks if 40_000 < mark[0] < 250_000])
        steps, exchanges, updating, ingesting = marks[-1] - marks[0]
        rates.append(steps / ingesting)
        sizes.append(steps / exchanges)
        epochs.append(1e6 * updating / steps)
    print(f"ingest: 256 workers, {spread(sizes)} steps an answer: {spread(rates)} steps a CPU second")
    print(f"ingest: an update of one epoch, in batches of 4,000: {spread(epochs)} microseconds a step", flush=True)


def transport() -> None:
    """The learner's CPU time for one exchange through Ray, with a broadcast of 2 kB and an answer of 25 kB."""

    class Echo:
        """Stands in for a worker."""

        def exchange(self, broadcast: bytes) -> bytes:
            return bytes(25_000)

    with ray_cluster(nodes=1) as cluster:
        import ray

        ray.init(cluster.address, logging_level="ERROR")
        actors = [ray.remote(num_cpus=0)(Echo).remote() for _ in range(4)]
        costs = []
        for _ in range(1 + len(SEEDS)):
            started = time.process_time()
            for _ in range(250):
                wait([each.exchange.remote(bytes(2000)).future() for each in actors])
            costs.append(1e6 * (time.process_time() - started) / (250 * len(actors)))
        ray.shutdown()
    print(f"transport: {spread(costs[1:])} microseconds of the learner's CPU for an exchange", flush=True)


def traffic() -> None:
    """The size of a report of five ticks of twelve agents, and of the weights that go the other way."""
    config = load_config(samples() / "configs/unity_ppo_3DBall.yaml").behaviors["3DBall"]
    camera = ObservationSpec((3, 84, 84), dtype="uint8")
    for name, sensor in (("ball", (8,)), ("camera", camera)):
        spec = mock_spec("continuous", [sensor])
        policy = registry.load("trainers", "ppo").make_policy(spec, config)
        ticks = [mock_steps(spec, 12) for _ in range(5)]
        report = Rollout([Block("3DBall", steps, Actor(policy).act(policy, steps, False, True)) for steps in ticks])
        normalizer = sum(each.nbytes for each in policy.body.normalizer.state_dict().values())
        weights = sum(each.nbytes for each in policy.state_dict().values())
        print(f"traffic: {name}: {len(pack_answer(report)) / 60:,.0f} bytes a step", end="; ")
        print(f"weights {weights:,} bytes, of which the normalizer {normalizer:,}")


if __name__ == "__main__":
    run_parts(gradient, ingest, transport, traffic)
