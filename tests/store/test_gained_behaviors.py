"""`--initialize-from` when the scene has more behaviors than the old run."""

import pytest

import rltrain
from helpers import saved, small
from rltrain_mocks import MockEnv, mock_spec


@pytest.mark.parametrize("settings", [{}, {"init_path": "checkpoint.pt"}])
def test_a_behavior_that_the_scene_has_gained_starts_untrained(settings, caplog):
    def train(run_id, names, start=None, **more):
        config = {"default_settings": small(**more), "checkpoint_settings": {"initialize_from": start}}
        return rltrain.train(config, MockEnv(dict.fromkeys(names, mock_spec())), run_id=run_id)

    old = train("old", ["Hero"], max_steps=100)
    new = train("new", ["Enemy", "Hero"], "old", max_steps=0, **settings)
    assert "no checkpoint of 'Enemy', so that behavior starts untrained" in caplog.text
    before, kept, fresh = (
        next(saved(*each).policy().parameters()) for each in (("Hero", old), ("Hero", new), ("Enemy", new))
    )
    assert before.equal(kept)
    assert not before.equal(fresh)
    with pytest.raises(rltrain.UserError, match="Did you mean 'Hero'"):
        train("renamed", ["Heroes"], "old", **settings)
