import numpy as np

from rltrain import ObservationSpec
from rltrain.diagnosis.scene import SensorRange


def test_an_input_that_varies_only_by_rounding_counts_as_constant():
    sensor = SensorRange(ObservationSpec((4,)))
    sensor.add(np.array([[0, 240, 0, 240], [1e-7, 240.00002, 1e-3, 240.1]], np.float32))
    assert sensor.is_constant.tolist() == [True, True, False, False]
