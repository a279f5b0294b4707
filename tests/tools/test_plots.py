"""`rltrain plot` and its table."""

import csv
from pathlib import Path

import pytest
from PIL import Image

from hill import train


@pytest.mark.slow
def test_plot_groups_seeds_and_keeps_names_as_text(cli):
    for run_id, seed, pay, steps in (("=a$^$-1", 1, 1.0, 300), ("=a$^$-2", 2, 3.0, 300), ("_other", 1, 0.0, 200)):
        train(
            lambda env, pay=pay: pay, {"checkpoint_settings.run_id": run_id, "env_settings.seed": seed}, max_steps=steps
        )
    runs = sorted(Path("results").iterdir())
    assert cli("plot", *runs, "--out", "out/a.png").code == 0
    assert cli("plot", *runs, "--out", "b.svg").code == 0
    table = list(csv.reader(Path("out/a.csv").read_text().splitlines()))
    assert table[1] == ["'=a$^$", "Toy", "100", "10.0", "5.0", "15.0", "2"]
    assert table[-1] == ["_other", "Toy", "200", "0.0", "0.0", "0.0", "1"]
    assert len(table) == 6
    assert Image.open("out/a.png").size == (1200, 675)
    assert "=a$^$ (2 runs)" in Path("b.svg").read_text()
    assert "_other" in Path("b.svg").read_text()
    assert "Did you mean 'Policy/Entropy'" in cli("plot", *runs, "--tag", "Policy/Entropi").err
