"""Every tensor is on its trainer's device. No GPU takes part: see `pretend_gpu.py`."""

from unittest import mock

import pytest
import torch
from device_cases import CASES, OFF_POLICY, ON_POLICY, command_for
from pretend_gpu import DEVICE, PretendGPU

from helpers import RUN, TOY, longer, saved, write_config
from rltrain import Adam, Trainer, registry
from rltrain.networks.normalizer import Normalizer
from rltrain_mocks.suite import assert_onnx_matches_policy

pytestmark = pytest.mark.slow

MPS = ("--torch-device", "mps")


@pytest.fixture
def gpu(mocker):
    mocker.patch("torch.mps.is_available", return_value=True)
    mocker.patch("torch.mps.get_rng_state", return_value=torch.zeros(1, dtype=torch.uint8))
    mocker.patch("torch.mps.set_rng_state")
    return PretendGPU()


def step_on_meta_tensors(loss, batches):
    """A trainer's loss and its backward pass once more, under torch's own rules of placement."""
    trainer = loss.__self__
    for demos in trainer.demonstrations.values():
        demos.device = "meta"
    with torch.device("meta"), mock.patch.object(Normalizer, "update"):  # bc's build reads its demos
        twin = type(trainer)(trainer.spec, trainer.config, "meta", demonstrations=trainer.demonstrations)
    reads = [(batch, list(batch.paths())) for batch in batches]
    moved = [batch.holding(paths, (batch.at(path).to("meta") for path in paths)) for batch, paths in reads]
    total, _ = getattr(twin, loss.__name__)(*moved)
    total.backward()
    return total


def test_every_trainer_that_can_use_a_gpu_is_a_case():
    names = {each.name for each in registry.survey() if each.kind == "trainers" and each.package.startswith("rltrain ")}
    assert {name for name in names if not registry.load("trainers", name).asynchronous} == CASES.keys()


@pytest.mark.parametrize("kind", CASES)
def test_a_run_keeps_to_its_device(cli, gpu, mocker, kind):
    minimize = mocker.spy(Adam, "minimize")
    command = command_for(kind, max_steps=80)
    with gpu:
        result = cli(*command, *MPS, "--debug")
    assert result.code == 0, result.err
    assert f"with {kind} on mps" in result.err
    assert saved().trainer["updates"]
    assert_onnx_matches_policy(RUN / "Toy.onnx", saved().policy())

    batches_by_loss = {call.args[1]: call.args[2:] for call in minimize.call_args_list}
    own_losses = [loss for loss in batches_by_loss if isinstance(getattr(loss, "__self__", None), Trainer)]
    assert own_losses
    for loss in own_losses:
        assert step_on_meta_tensors(loss, batches_by_loss[loss]).is_meta


def test_a_checkpoint_moves_between_devices_and_hands_over_on_one(cli, gpu):
    config = write_config(max_steps=64, hyperparameters=ON_POLICY, network_settings={"normalize": True})
    assert cli(config, *TOY).code == 0
    wider = ("--initialize-from", "ppo", "--run-id", "wider", "--set", "behaviors.*.network_settings.hidden_units=24")
    student = write_config(path="nsac.yaml", trainer_type="nsac", max_steps=64, hyperparameters=OFF_POLICY)
    with gpu:
        assert cli(config, *TOY, *MPS, *longer(128)).code == 0
        assert cli(config, *TOY, *MPS, *wider).code == 0
        assert cli(student, *TOY, *MPS, "--initialize-from", "ppo", "--run-id", "student").code == 0
        assert cli("eval", RUN, *MPS, "--episodes", 1).code == 0
    assert saved(run="results/student").run["handover"]["optimizer"]["counts"][0]
    assert cli(config, *TOY, *longer(192)).code == 0


@pytest.mark.parametrize(
    "breach",
    [
        lambda there: there + torch.ones(2),
        lambda there: torch.zeros(()).add_(there.sum()),
        lambda there: there.double(),
        lambda there: torch.ones(2, dtype=torch.float64).to(there.device),
        lambda there: (there * 2).numpy(),
    ],
)
def test_the_pretend_gpu_refuses_what_a_real_one_does(gpu, breach):
    with gpu, pytest.raises((TypeError, RuntimeError), match=r"GPU|MPS"):
        breach(torch.ones(2, device=DEVICE))
