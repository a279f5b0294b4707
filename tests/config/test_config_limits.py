"""A small file that expands to a huge config is refused, and no name is too long for the disk."""

import sys
from pathlib import Path

import pytest


def lines(pattern, count=300):
    return "".join(pattern.replace("#", str(number)) + "\n" for number in range(count))


KWARGS = "env_settings:\n  env_kwargs:\n"
LONG = "x" * 90_000
REFUSED = {
    "aliases of a long value": f"{KWARGS}    a: &a {LONG}\n" + lines("    k#: *a"),
    "aliases of a long key": f"behaviors:\n  A: &a\n    self_play:\n      ? {LONG}\n      : 1\n" + lines("  B#: *a"),
    "defaults": "default_settings:\n  self_play:\n" + lines("    k#: 1", 1000) + "behaviors:\n" + lines("  B#:"),
    "old defaults": "default:\n  trainer: ppo\n  self_play:\n" + lines("    k#: 1", 1000) + lines("B#:"),
    "behaviors": "behaviors:\n" + lines("  B#:", 1001),
    "nesting": "a: " + "[" * 100 + "]" * 100,
    "an alias inside itself": "a: &a [*a]",
    "digits": f"{KWARGS}    a: {'1' * 5000}",
}
ACCEPTED = {
    "aliases of a list": f"{KWARGS}    a: &a [{'word, on, ' * 50}]\n" + lines("    k#: *a"),
    "digits, then a letter": f"{KWARGS}    a: {'1' * 50_000}x",
    "merges": f"{KWARGS}    a: &a\n{lines('      k#: 1', 2000)}    e: &e {{}}\n    b: {{<<: [*a{', *e' * 9000}]}}",
}


def check(cli, text, *flags):
    Path("c.yaml").write_text(text, "utf-8")
    return cli("check", "c.yaml", *flags)


@pytest.mark.parametrize("case", REFUSED | ACCEPTED)
def test_only_a_config_that_expands_past_a_limit_is_refused(cli, case):
    result = check(cli, (REFUSED | ACCEPTED)[case])
    assert result.code == (2 if case in REFUSED else 0)
    assert ("the limit" in result.err) == (case in REFUSED)


@pytest.mark.parametrize("case", ["aliases of a long value", "aliases of a long key", "nesting"])
def test_the_rest_of_an_oversized_file_is_not_parsed(cli, case):
    assert "the limit" in check(cli, REFUSED[case] + "\n`not YAML").err


@pytest.mark.parametrize(
    "text",
    [
        "behaviors:\n  A: &a {self_play: {windows: 1}, framework: pytorch}\n" + lines("  B#: *a", 3),
        "default_settings: {self_play: {windows: 1}, framework: pytorch}\nbehaviors:\n" + lines("  B#:", 3),
    ],
)
def test_a_shared_key_warns_once(cli, text):
    warnings = check(cli, text).err
    assert warnings.count("'windows'") == 1
    assert warnings.count("'framework'") == 1


@pytest.mark.parametrize(
    "text",
    [
        "checkpoint_settings: {run_id: NAME}",
        "checkpoint_settings: {run_id: a/NAME/b}",
        "checkpoint_settings: {results_dir: NAME}",
        "checkpoint_settings: {initialize_from: NAME}",
        "checkpoint_settings: {run_id: " + "a/" * 1500 + "a, results_dir: " + "b/" * 1500 + "}",
        "env_settings: {env_path: builds/NAME}",
        "behaviors: {NAME: }",
        "behaviors: {" + "a" * 240 + ": }",
        "behaviors: {" + "a*" * 70 + ": }",
        "behaviors: {A: {init_path: NAME}}",
        "behaviors: {A: {behavioral_cloning: {demo_path: NAME}}}",
        "behaviors: {A: {reward_signals: {gail: {demo_path: demos/NAME}}}}",
    ],
    ids=lambda text: text[:60],
)
def test_a_name_that_is_too_long_is_refused_at_its_line(cli, text):
    result = check(cli, text.replace("NAME", "n" * 256))
    assert result.code == 2
    assert result.err.startswith("Error: c.yaml, line 1: ")
    assert "too long for the disk" in result.err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count characters")
def test_a_flag_is_measured_in_bytes(cli):
    assert "--run-id: checkpoint_settings.run_id: a name of 258 bytes" in check(cli, "", "--run-id", "走" * 86).err


def test_a_null_character_in_a_path_is_refused(cli):
    assert "null character" in check(cli, r'checkpoint_settings: {results_dir: "a\x00b"}').err


@pytest.mark.needs("long paths")
def test_the_longest_names_train_and_export(cli):
    name = "b" * 225
    run = "r" * 255
    Path("c.yaml").write_text(f"behaviors:\n  {name}: {{max_steps: 32, network_settings: {{hidden_units: 8}}}}")
    assert cli("c.yaml", "--env", "toy:discrete", "--run-id", run).code == 0
    assert list(Path("results", run, name).glob(f"{name}-*.onnx"))
