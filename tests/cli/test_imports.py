"""What a command must not import, because it is slow to import or optional."""

import subprocess
import sys

import pytest

from helpers import RUN, TOY, write_config

pytestmark = pytest.mark.slow

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import rltrain.cli.main, rltrain.envs.unity.env, rltrain.envs.gym
sys.exit(rltrain.cli.main.main())
"""
WITHOUT_THE_HEAVY_MODULES = """
import sys, torch, rltrain.api, rltrain.run.orchestrator
assert "rltrain.optim.tape" not in sys.modules  # it uses private parts of torch, and is imported when compiling starts
sys.modules.update(dict.fromkeys(["ray", "torch.onnx", "torch._dynamo", "sympy"]))
del torch.jit.trace, torch.jit._get_trace_graph, torch._C._create_graph_by_tracing

from rltrain import StochasticPolicy
from rltrain.config.settings import MemorySettings, NetworkSettings
from rltrain.export.onnx import to_onnx
from rltrain_mocks import mock_spec
spec = mock_spec("hybrid", ["vector", "image", "entities", "goal"])
assert to_onnx(StochasticPolicy(spec, NetworkSettings(hidden_units=8, memory=MemorySettings())))
"""


def test_training_and_exporting_need_neither_ray_nor_torchs_exporters(spawn):
    run = spawn(write_config(), *TOY, prelude=WITHOUT_THE_HEAVY_MODULES)
    assert run.finish() == 0, run.output
    assert (RUN / "Toy.onnx").exists()


def test_checking_a_config_and_importing_the_envs_need_no_torch():
    config = write_config(trainer_type="sac", reward_signals={"curiosity": {}})
    run = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, "check", config], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "init_entcoef" in run.stdout
