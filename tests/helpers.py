import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import consoles
from rltrain import Actions, Batch, registry
from rltrain.config.loading import behavior_from_dict
from rltrain.play.actor import Actor
from rltrain.store import checkpoint
from rltrain_mocks import mock_spec, mock_steps

ROOT = Path(__file__).resolve().parents[1]
RUN = Path("results/ppo")
TOY = ("--env", "toy:hybrid", "--seed", 1)
SCRIPT = ("--env", "gym:toy_envs:Script-v0")
REACH = ("--env", "gym:rltrain_mocks:Reach-v0", "--seed", 1)
SMALL = {
    "hyperparameters": {"batch_size": 32, "buffer_size": 64},
    "network_settings": {"hidden_units": 16, "num_layers": 1},
    "max_steps": 300,
    "summary_freq": 100,
}


class Result(NamedTuple):
    code: int
    out: str
    err: str


def small(**changes):
    """A behavior's settings for a run of a moment."""
    base = {key: dict(value) if isinstance(value, dict) else value for key, value in SMALL.items()}
    return base | {
        key: base[key] | value if isinstance(base.get(key), dict) else value for key, value in changes.items()
    }


def write_config(name="Toy", path="config.yaml", top=None, **changes):
    section = {"behaviors": {name: small(**changes)}} if name else {"default_settings": small(**changes)}
    Path(path).write_text(yaml.safe_dump(section | (top or {})))
    return path


def make_trainer(kind, spec=None, demonstrations=None, **changes):
    config = behavior_from_dict(small(trainer_type=kind, **changes), "test")
    return registry.load("trainers", kind)(spec or mock_spec(), config, demonstrations=demonstrations)


def fill(trainer, ticks, agents=4, seed=0):
    """Lets the trainer's own policy act on noise."""
    actor = Actor(trainer.policy)
    rng = np.random.default_rng(seed)
    for _ in range(ticks):
        steps = mock_steps(trainer.spec, agents, rng=rng)
        trainer.observe(steps, actor.act(trainer.policy, steps, False, True))
    return trainer


def batch_of(trainer, count, **columns):
    """A batch of blank rows with everything allowed, and with the given columns."""
    trainer.buffer["mask"][:] = True
    batch = Batch(trainer.buffer, np.arange(count))
    for name, values in columns.items():
        batch[name] = torch.tensor(values, dtype=torch.int64 if name == "discrete" else torch.float32)
    return batch


@torch.no_grad()
def answer_with(layer, *values):
    """Makes a linear layer give these outputs, whatever it is shown."""
    layer.weight.zero_()
    layer.bias.copy_(torch.tensor(values))


def actions(continuous=(), discrete=()):
    count = max(len(continuous), len(discrete))
    return Actions(np.float32(continuous).reshape(count, -1), np.int64(discrete).reshape(count, -1))


def saved(behavior="Toy", run=RUN, which="latest"):
    return checkpoint.load(Path(run) / behavior, which)


def shipped(behavior="Toy"):
    """The checkpoint that `<Behavior>.onnx` is of."""
    return saved(behavior, which=checkpoint.SHIPPED)


def scalars(folder):
    """Each tag's (step, value) pairs, as TensorBoard shows them."""
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def listening_addresses(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    return found


class Process:
    def __init__(self, words, log, prelude="", env=None):
        self._log = log
        program = (
            f"import sys\n{consoles.HEEDING_TERMINAL}\n{prelude}\nfrom rltrain.cli.main import main\nsys.exit(main())"
        )
        path = os.pathsep.join(
            [str(ROOT / "tests"), *(os.environ | (env or {})).get("PYTHONPATH", "").split(os.pathsep)]
        )
        with log.open("wb") as output:
            self.popen = subprocess.Popen(
                [sys.executable, "-c", program, *map(str, words)],
                stdout=output,
                stderr=output,
                env=os.environ | (env or {}) | {"PYTHONPATH": path.strip(os.pathsep)},
                **consoles.OWN_TERMINAL,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.popen.poll() is not None)
        assert text in self.output

    def children(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def press(self, number):
        consoles.press(self.popen.pid, number)

    def finish(self):
        return self.popen.wait(120)

    def end(self):
        with contextlib.suppress(OSError):
            self.popen.kill()
        self.popen.wait()


def longer(steps):
    return "--resume", "--set", f"behaviors.*.max_steps={steps}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
