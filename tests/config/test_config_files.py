"""Configs as users really save them, and as old ML-Agents releases wrote them."""

import codecs
from pathlib import Path

import pytest

from helpers import ROOT
from rltrain.config.loading import load_config, to_yaml

CLEAN = """\
behaviors:
  Bär:  # résumé – “notes”
    trainer_type: ppo
    hyperparameters:
      learning_rate: 0.0003
      buffer_size: 10000
    network_settings:
      normalize: false
    behavioral_cloning:
      demo_path: demos/new/take.demo
    max_steps: 500000
"""  # noqa: RUF001


def load(data):
    Path("c.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_config("c.yaml")


FORMS = {
    "BOM": codecs.BOM_UTF8 + CLEAN.encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-le"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "no-break spaces": CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
    "1e4": CLEAN.replace("10000", "1e4"),
    "5.0e5": CLEAN.replace("500000", "5.0e5"),
    "500_000": CLEAN.replace("500000", "500_000"),
    "3E-4": CLEAN.replace("0.0003", "3E-4"),
    "quoted": CLEAN.replace("500000", '"500000"').replace("0.0003", "'3e-4'").replace("false", '"false"'),
    "upper case": CLEAN.replace("ppo", "PPO").replace("false", "FALSE"),
    "empty sections": CLEAN + "    reward_signals:\n    self_play:\nenv_settings:\nenvironment_parameters:\n",
    "null": CLEAN + "    init_path: null\n    time_horizon: ~\ndefault_settings: null\n",
    "backslashes": CLEAN.replace("/", "\\"),
    "quoted backslashes": CLEAN.replace("demos/new/take.demo", r'"demos\new\take.demo"'),
    "escaped backslashes": CLEAN.replace("demos/new/take.demo", r'"demos\\new\\take.demo"'),
    "merge": CLEAN.replace("buffer_size: 10000", "<<: [&one {buffer_size: 10000}, {buffer_size: 1, learning_rate: 1}]"),
    "python tag": "behaviors: !!python/object/apply:os.mkdir\n  args: [made]\n  dictitems:\n"
    + "".join(f"  {line}\n" for line in CLEAN.splitlines()[1:]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(form):
    clean = load(CLEAN)
    assert clean.behaviors["Bär"].behavioral_cloning.demo_path == "demos/new/take.demo"
    assert load(FORMS[form]) == clean
    assert not Path("made").exists()


def test_names_stay_text_and_steps_can_be_huge():
    config = load("behaviors:\n  007: &shared {max_steps: 5e9}\n  1e3: *shared\n  no: {<<: *shared, time_horizon: 2}")
    assert set(config.behaviors) == {"007", "1e3", "no"}
    assert {each.max_steps for each in config.behaviors.values()} == {5 * 10**9}
    assert load(to_yaml(config)) == config


def test_a_legacy_file_is_converted_with_one_notice(caplog):
    config = load("""
default: {trainer: ppo, batch_size: 64, gamma: 0.9, hidden_units: 32, max_steps: 5.0e4, memory_size: 16,
          sequence_length: 8, use_recurrent: false, use_curiosity: false, curiosity_strength: 0.01, encoding_size: 24}
Curious: {use_curiosity: true, use_recurrent: true, pretraining: {demo_path: a.demo, steps: 10}}
Student: {trainer: imitation, brain_to_imitate: Teacher}
Clone: {trainer: offline_bc, reward_signals: {rnd: }, batches_per_epoch: 10, demo_path: b.demo}
""")
    assert len(caplog.records) == 1
    assert load(to_yaml(config)) == config
    plain = config.default_settings
    curious, clone = config.behaviors.values()
    assert plain.network_settings.memory is None
    assert list(plain.reward_signals) == ["extrinsic"]
    assert plain.max_steps == 50_000
    assert curious.network_settings.memory.memory_size == 16
    assert curious.hyperparameters.batch_size == 64
    signal = curious.reward_signals["curiosity"]
    assert signal.strength == 0.01
    assert signal.network_settings.hidden_units == 24
    assert curious.reward_signals["extrinsic"].gamma == 0.9
    assert curious.behavioral_cloning.steps == 10
    assert clone.trainer_type == "bc"
    assert clone.hyperparameters.demo_path == "b.demo"


@pytest.mark.slow
def test_real_files_load_and_what_check_prints_loads_the_same(samples, cli):
    files = [each for each in samples.glob("*configs/*.yaml") if "dqn" not in each.name]
    assert len(files) > 20
    for file in files:
        code, out, err = cli("check", file)
        assert code == 0, err
        assert err.count("converted as it loaded") == ("legacy" in file.parent.name)
        assert load(out) == load_config(file), file


def test_real_files_keep_their_values(samples):
    flags = load_config(samples / "configs/user_ctf_curriculum_30e6.yaml")
    assert flags.behaviors["CTFAgentBehavior"].max_steps == 30_000_000
    speeds = [each.value.sampler_parameters.value for each in flags.environment_parameters["enemySpeed"].curriculum]
    assert speeds == [0, 0.005, 0.01, 0.02, 0.03]
    crawler = load_config(samples / "legacy-configs/gail_pretraining.yaml").behaviors["CrawlerStatic"]
    assert list(crawler.reward_signals) == ["gail"]


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("config/*/*.yaml")), ids=lambda file: f"{file.parent.name}/{file.stem}"
)
def test_our_own_configs_load_without_a_warning(file, caplog):
    assert {each.trainer_type for each in load_config(file).behavior_configs} == {file.parent.name}
    assert not caplog.records
