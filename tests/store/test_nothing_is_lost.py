"""Only an explicit request deletes or replaces a user's files."""

from pathlib import Path

import pytest
import yaml

import rltrain
from helpers import RUN, TOY, contents, write_config


@pytest.fixture
def run(cli):
    assert cli(write_config(max_steps=20, summary_freq=10), *TOY).code == 0
    return RUN


@pytest.mark.parametrize("name", ["configuration.yaml", "renamed.yaml"])
def test_force_in_a_file_erases_no_run(cli, run, name):
    config = yaml.safe_load(Path(write_config(max_steps=10)).read_text())
    Path(name).write_text(yaml.safe_dump(config | {"checkpoint_settings": {"force": True}}))
    before = contents(run)
    assert "already holds a run" in cli(name, *TOY).err
    with pytest.raises(rltrain.UserError, match="already holds a run"):
        rltrain.train(name, TOY[1])
    assert contents(run) == before
    assert cli(name, *TOY, "--force").code == 0
    assert contents(run) != before


def test_a_plot_replaces_only_files_that_it_wrote_or_that_were_named(cli, run):
    def plot(*words):
        return cli("plot", run, "--tag", "Environment/Episode Length", *words).out.split()

    own = {Path(name): b"level,score\r\n1,7\r\n" for name in ("scores.csv", "curves.png", "curves.rltrain.csv")}
    for path, data in own.items():
        path.write_bytes(data)
    for _ in range(2):
        assert plot("--out", "scores.png") == ["scores.png", "scores.rltrain.csv"]
        assert plot() == ["curves.rltrain.png", "curves.rltrain.rltrain.csv"]
    assert {path: path.read_bytes() for path in own} == own
    assert plot("--out", "scores.csv") == ["scores.csv"]
    assert Path("scores.csv").read_bytes() == Path("scores.rltrain.csv").read_bytes()
