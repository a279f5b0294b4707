"""Small recordings, and demo files of them."""

from pathlib import Path

import numpy as np

from by_hand import LINE
from rltrain.demos import demo_file
from rltrain.demos.demonstrations import Recording
from rltrain_mocks import mock_steps


def recording(spec=LINE, status=(0, 0, 1, 0, 0), value=None):
    steps = mock_steps(spec, len(status), status)
    values = np.arange(1, len(status) + 1) / 10 if value is None else np.full(len(status), value)
    chosen = spec.actions.idle(steps.mask)._replace(
        continuous=np.float32(values)[:, None].repeat(spec.actions.continuous, 1)
    )
    return Recording("Toy", spec, steps, chosen)


def write(path, recorded):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(demo_file.to_bytes(recorded))
    return str(path)
