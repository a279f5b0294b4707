"""`rltrain inspect`: describes a run, a demo, a checkpoint or an ONNX file."""

import math
from pathlib import Path
from typing import Any

from rltrain.demos.demonstrations import widest_spec
from rltrain.demos.sources import read_recordings
from rltrain.errors import UserError
from rltrain.export.model_file import read_model
from rltrain.export.onnx import UNITY_OPERATORS
from rltrain.specs import BehaviorSpec
from rltrain.store import checkpoint, mlagents
from rltrain.store.folder import RunFolder


def inspect(path: str) -> dict[str, Any]:
    if not (path.startswith("minari:") or Path(path).exists()):
        raise UserError(f"{path} does not exist.")
    if Path(path).is_dir() and (run := _run(Path(path))):
        return run
    reader = {".pt": _checkpoint, ".onnx": _model}.get(Path(path).suffix.lower())
    return reader(Path(path)) if reader else _demo(path)


def _agent(spec: BehaviorSpec) -> dict[str, Any]:
    return {
        "observations": [list(sensor.shape) for sensor in spec.observations],
        "sensors": [str(sensor) for sensor in spec.observations],
        "continuous_actions": spec.actions.continuous,
        "discrete_branches": list(spec.actions.branches),
    }


def _run(path: Path) -> dict[str, Any] | None:
    """Describe a run's folder or one behavior's folder. Returns None for any other folder."""
    if (path / checkpoint.LATEST).exists():
        return _checkpoint(path / checkpoint.LATEST)
    folder = RunFolder(path)
    if not folder.holds_a_run():
        return None
    behaviors = {name: _checkpoint(checkpoint.find(folder.of(name))[1]) for name in folder.behaviors()}
    return {"kind": "run", "behaviors": behaviors}


def _demo(path: str) -> dict[str, Any]:
    recordings = read_recordings(path)
    records = [each.steps for each in recordings]
    return {
        "kind": "demo",
        "behavior": recordings[0].behavior,
        "steps": sum(map(len, records)),
        "episodes": sum(each.endings + int(each.status[-1] == 0) for each in records),
        "total_reward": sum(float(each.reward.sum(dtype=float)) for each in records),
        **_agent(widest_spec(recordings)),
    }


def _checkpoint(path: Path) -> dict[str, Any]:
    data = checkpoint.read_data(path)
    if checkpoint.is_from_mlagents(data):
        return {"kind": "ML-Agents checkpoint", "step": mlagents.step_of(data), "parts": list(data)}
    saved = checkpoint.Checkpoint.from_data(data, path)
    result = checkpoint.Result.stored_in(saved.run)
    return {
        "kind": "checkpoint",
        "format": data["format"],
        "behavior": saved.behavior,
        "step": saved.step,
        "score": (result and result.score) if checkpoint.RESULT in saved.run else saved.run["scores"].get("score"),
        "best_score": best if math.isfinite(best := saved.run["scores"]["best"]) else None,
        **({"score_by": measure} if (measure := saved.run["scores"].get("by")) else {}),
        "trainer_type": saved.settings["trainer_type"],
        "unity_version": saved.spec.unity_version,
        "lessons": saved.run["lessons"],
        "elo": (saved.run["self_play"] or {}).get("elo"),
        **_agent(saved.spec),
    }


def _model(path: Path) -> dict[str, Any]:
    from rltrain.export.cost import cost_of  # here, as onnx is slow to import

    model = read_model(path)

    def shapes(values: Any) -> dict[str, list[int | str]]:
        return {each.name: [d.dim_param or d.dim_value for d in each.type.tensor_type.shape.dim] for each in values}

    operators = {node.op_type for node in model.graph.node}
    return {
        "kind": "model",
        **cost_of(path.read_bytes()),
        "opset": model.opset_import[0].version,
        "inputs": shapes(model.graph.input),
        "outputs": shapes(model.graph.output),
        "operators": sorted(operators),
        "operators_not_in_every_unity_engine": sorted(operators - UNITY_OPERATORS),
    }
