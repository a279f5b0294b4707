"""What the page says when a run is over."""

from types import SimpleNamespace

import pytest

from rltrain.envs.base import Stopped
from rltrain.run.hooks.report import final_outcome
from rltrain.store.folder import RunFolder
from rltrain.store.saver import Saver


def test_a_model_from_an_earlier_step_is_not_called_saved(tmp_path):
    (tmp_path / "Toy").mkdir()
    (tmp_path / "Toy/Toy-50.pt").touch()
    (tmp_path / "Toy.onnx").write_text("of step 10")
    saving = SimpleNamespace(saver_of=lambda behavior: Saver("Toy", RunFolder(tmp_path), None, None, None))
    outcome = final_outcome(None, [SimpleNamespace(name="Toy", steps=50)], RunFolder(tmp_path), saving)
    assert outcome.successes == [f"Saved Toy at step 50 as {tmp_path / 'Toy/Toy-50.pt'}."]
    assert "was not exported" in outcome.errors[0]


@pytest.mark.parametrize(("error", "words"), [(KeyError("x"), "KeyError: 'x'"), (KeyboardInterrupt(), "interrupted")])
def test_any_error_is_named(tmp_path, error, words):
    assert words in final_outcome(error, [], RunFolder(tmp_path), None).errors[0]


def test_a_stop_before_the_first_step_is_no_error(tmp_path):
    assert final_outcome(Stopped(), [], RunFolder(tmp_path), None).errors == []
