"""A new run that starts from another run's networks."""

import pytest
import torch

from helpers import SCRIPT, TOY, saved, write_config

pytestmark = pytest.mark.slow


def test_initialize_from_takes_the_networks_and_starts_at_step_zero(cli):
    cli(config := write_config(network_settings={"normalize": True}), *TOY, "--run-id", "old")
    for index, flags in enumerate(
        [["--initialize-from", "old"], ["--set", "behaviors.Toy.init_path=results/old/Toy/checkpoint.pt"]]
    ):
        cli(config, *TOY, "--run-id", index, "--set", "behaviors.Toy.max_steps=0", *flags)
        new = saved(run=f"results/{index}")
        old = saved(run="results/old")
        old.trainer["policy"]["progress"].fill_(1)
        torch.testing.assert_close(
            [new.trainer[part] for part in ("policy", "critic")], [old.trainer[part] for part in ("policy", "critic")]
        )
        assert new.step == 0
        assert new.trainer["optimizer"]["counts"][0] == 0
    assert "holds no checkpoint" in cli(config, *TOY, "--initialize-from", "nope").err
    assert "the run itself" in cli(config, *TOY, "--run-id", "old", "--initialize-from", "old", "--force").err


def test_a_step_stands_for_the_newest_checkpoint_up_to_it(cli):
    cli(config := write_config(checkpoint_interval=100), *SCRIPT, "--run-id", "old")
    err = cli(config, *SCRIPT, "--initialize-from", "old", "--checkpoint", 250).err
    assert "networks in results/old/Toy/Toy-200.pt" in err
