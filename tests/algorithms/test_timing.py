"""`--auto` chooses the device, the threads and the ratio by timing updates. All clocks here are simulated."""

from types import SimpleNamespace

import pytest
import torch
from pretend_gpu import DEVICE, PretendGPU

import rltrain
from helpers import RUN, TOY, longer, make_trainer, saved
from rltrain import OffPolicyTrainer
from rltrain.config.loading import load_config
from rltrain.run import timing
from rltrain_mocks import MockEnv, mock_spec

SIZES = ("hyperparameters.batch_size", "hyperparameters.critic_units", "network_settings.hidden_units")
TINY = [f"--set=behaviors.*.{each}=16" for each in SIZES]


def simulate(mocker, seconds_of):
    """Makes each update take `seconds_of(trainer)` on the clock that times it."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    update = OffPolicyTrainer.update

    def timed_update(trainer):
        clock.now += seconds_of(trainer)
        return update(trainer)

    mocker.patch.object(OffPolicyTrainer, "update", timed_update)
    for module in ("run.timing", "run.behavior", "run.learner", "play.sampler"):
        mocker.patch(f"rltrain.{module}.time", clock)


def written(name="Toy"):
    return load_config(RUN / "configuration.yaml").behaviors[name]


@pytest.mark.parametrize(("on_gpu", "device"), [(0.01, "mps"), (0.045, "cpu"), (RuntimeError("out of memory"), "cpu")])
def test_the_quicker_device_trains_and_is_written_down(cli, mocker, on_gpu, device):
    def seconds_of(trainer):
        if trainer.device == DEVICE and isinstance(on_gpu, Exception):
            raise on_gpu
        return on_gpu if trainer.device == DEVICE else 0.05

    simulate(mocker, seconds_of)
    mocker.patch.object(timing, "COMPARED_PAIRS", 2)
    gpu = mocker.patch("rltrain.algorithms.base.hardware.default_gpu", return_value=DEVICE)
    mocker.patch("torch.mps.get_rng_state", return_value=torch.zeros(1, dtype=torch.uint8))
    mocker.patch("torch.mps.set_rng_state")
    flags = ("--auto", *TOY, "--set=evaluation.automatic=false", "--compile", "false", *TINY)
    with PretendGPU():
        first = cli(*flags, "--set=behaviors.*.max_steps=1")
        assert f"with nsac on {device}" in first.err
        assert ("out of memory" in first.err) == isinstance(on_gpu, Exception)
        assert written().use_gpu == (device == "mps")
        if device == "mps":  # a resume keeps the choice, if it can
            assert "with nsac on mps" in cli(*flags, *longer(40)).err
            gpu.return_value = None
            assert "with nsac on cpu" in cli(*flags, *longer(100)).err


def test_a_machine_that_is_busy_at_the_start_does_not_slow_the_whole_run(mocker):
    """The trial's updates are slow. Those of the run are quickest on two threads."""

    def seconds_of(trainer):
        is_trial = trainer.buffer.capacity < 1000
        return 0.09 if is_trial else {1: 0.03, 2: 0.008, 4: 0.0075}[torch.get_num_threads()]

    simulate(mocker, seconds_of)
    mocker.patch("rltrain.algorithms.base.hardware.most_threads", return_value=4)
    mocker.patch.object(timing, "FIRST_ROUND", 2)
    mocker.patch.object(timing, "SAMPLES_PER_ROUND", 1)
    ratios = mocker.spy(timing, "steps_per_update")
    sizes = {f"behaviors.*.{each}": 16 for each in SIZES}
    config = {"default_settings": {"max_steps": 450}, "evaluation": {"automatic": False}}
    rltrain.train(config, MockEnv({"Toy": mock_spec("continuous", [(2,)])}, 4), auto=True, overrides=sizes)
    assert ratios.spy_return_list[0] == 8
    for chosen in (written(), saved().config):
        assert (chosen.hyperparameters.steps_per_update, chosen.update_threads) == (1, 2)
    assert saved().trainer["updates"] > 2 * (450 - 256) / 8


def test_updates_that_learn_nothing_are_not_timed_and_slow_ones_do_not_raise_the_ratio():
    trainer = make_trainer("nsac", hyperparameters={"steps_per_update": 4})
    timer = timing.UpdateTimer("Toy", trainer, 1, [1, 2])
    trainer.updates = 1000
    assert {timer.add(1e-5, {}, threads=2) for _ in range(100)} == {2}
    for _ in range(100):
        timer.add(1.0, {"Losses/Policy Loss": 0.0}, threads=1)
    assert (trainer.settings.steps_per_update, trainer.config.update_threads) == (4, 1)


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"env_settings": {"env_path": "gym:Pendulum-v1", "num_envs": 4}}, [1, 2, 4, 8]),
        ({"env_settings": {"env_path": "Game", "num_envs": 5}}, [1, 2, 3]),
        ({"env_settings": {"env_path": "Game", "num_envs": 12}}, [1]),
        ({"torch_settings": {"threads": 3}}, [3]),
    ],
)
def test_threads_are_tried_on_the_cores_that_the_game_leaves(mocker, settings, counts):
    mocker.patch("os.sched_getaffinity", return_value=set(range(16)), create=True)
    mocker.patch("psutil.cpu_count", return_value=8)
    assert timing.thread_counts(make_trainer("nsac"), load_config(settings)) == counts
