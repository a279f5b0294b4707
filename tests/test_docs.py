"""The manual stays true to the code."""

import ast
import re
import tomllib

import attrs
import pytest
import yaml

import rltrain
import rltrain_mocks
from helpers import ROOT
from rltrain import registry
from rltrain.config import parameters, settings
from rltrain.config.loading import load_config

PAGES = {path: path.read_text() for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]}


def test_every_key_is_in_the_manual():
    classes = [
        each
        for module in (settings, parameters)
        for each in vars(module).values()
        if isinstance(each, type) and attrs.has(each)
    ]
    built_in = [
        each
        for each in registry.survey()
        if each.package.startswith("rltrain ") and each.kind in ("trainers", "reward_signals")
    ]
    classes += [registry.load(each.kind, each.name).Settings for each in built_in]
    manual = "".join(
        text for path, text in PAGES.items() if path.stem in ("configuration", "trainers", "python-envs", "tuning")
    )
    keys = {key for each in classes for key in attrs.fields_dict(each)}
    assert {key for key in keys if not re.search(rf"[`.]{key}[`:]|\b{key}:", manual)} == set()


@pytest.mark.parametrize(
    ("title", "kind"),
    [
        ("## Top level", settings.Config),
        ("## A behavior", settings.BehaviorConfig),
        ("| `network_settings` | Default", settings.NetworkSettings),
        ("| `stop` | Finishes", settings.StopSettings),
        ("| `env_settings` | Default", settings.EnvSettings),
        ("| `engine_settings` | Default", settings.EngineSettings),
        ("| `checkpoint_settings` | Default", settings.CheckpointSettings),
        ("| `torch_settings` | Default", settings.TorchSettings),
        ("| `cluster_settings` | Default", settings.ClusterSettings),
        ("| `evaluation` | Default", settings.EvaluationSettings),
        ("## Self-play", settings.SelfPlaySettings),
        ("The `behavioral_cloning:` block", settings.BehavioralCloningSettings),
        ("| `completion_criteria` | Default", parameters.CompletionCriteria),
    ],
)
def test_each_table_has_its_classes_keys_and_defaults(title, kind):
    manual = PAGES[ROOT / "docs/configuration.md"] + PAGES[ROOT / "docs/trainers.md"]
    table = manual[manual.index(title) :].partition("---|\n")[2].partition("\n\n")[0]
    listed = {}
    for row in table.splitlines():
        names, shown = row.split("|")[1:3]
        keys = re.findall(r"`(\w+)`", names)
        defaults = shown.strip().split(", ")
        listed |= zip(keys, defaults if len(defaults) == len(keys) else defaults[:1] * len(keys), strict=True)
    fields = attrs.fields_dict(kind)
    assert listed.keys() == fields.keys()
    plain = {key: each.default for key, each in fields.items() if isinstance(each.default, int | float | str)}
    stated = {key: yaml.safe_load(listed[key].strip("`")) for key in plain}
    assert stated == plain


@pytest.mark.parametrize("package", [rltrain, rltrain_mocks])
def test_the_public_names_are_those_that_the_manual_lists(package):
    table = PAGES[ROOT / "docs/plugins.md"].partition(f"From `{package.__name__}` |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(package.__all__)
    assert all(getattr(package, name) for name in package.__all__)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: [\w.]+\.(\w+)$", PAGES[ROOT / "docs/reference.md"], re.M)
    assert sorted(listed) == sorted([*rltrain.__all__, *rltrain_mocks.__all__])


def test_the_reference_names_only_members_that_exist():
    """mkdocstrings would leave one out in silence."""
    classes = re.findall(r"^::: rltrain\.(\w+)\n.*\n +members: \[(.+)\]", PAGES[ROOT / "docs/reference.md"], re.M)
    assert len(classes) > 10
    for name, members in classes:
        assert set(members.split(", ")) <= set(dir(getattr(rltrain, name))), name


def test_the_layers_are_those_that_the_linter_holds():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    table = PAGES[ROOT / "docs/architecture.md"].partition("---|\n")[2].partition("\n\n")[0]
    layers = [" | ".join(re.findall(r"`(\w+)", row.split("|")[1])) for row in table.splitlines()]
    assert layers == contract["layers"]


def test_the_loop_is_quoted_as_it_is():
    quoted = re.search(r"```python\n(.*?)\n```", PAGES[ROOT / "docs/architecture.md"], re.S)[1]
    source = (ROOT / "trainers/rltrain/run/orchestrator.py").read_text()
    assert quoted in re.sub(r"\n +", "\n", source)


def test_the_off_policy_example_learns(mocker, tmp_path):
    section = PAGES[ROOT / "docs/plugins.md"].partition("## An off-policy trainer")[2]
    example = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], example)
    load = registry.load
    mocker.patch.object(registry, "load", lambda kind, name: example["Echo"] if name == "echo" else load(kind, name))
    rltrain_mocks.conformance("echo", steps=3000)().test_learns_a_toy_task(tmp_path)


def test_every_example_config_loads():
    blocks = re.findall(
        r"```yaml\n(.*?)```", "".join(text for path, text in PAGES.items() if path.stem != "plugins"), re.S
    )
    assert len(blocks) >= 4
    for block in blocks:
        load_config({"default_settings": {}} | yaml.safe_load(block))


def test_every_listed_message_exists():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "trainers").rglob("*.py")]
    strings = "\n".join(
        node.value for tree in trees for node in ast.walk(tree) if isinstance(getattr(node, "value", None), str)
    )
    messages = re.findall(r"^\| ([^`|]+) \|", PAGES[ROOT / "docs/troubleshooting.md"], re.M)
    assert len(messages) > 25
    assert {each for each in messages if each not in strings} <= {"The message says"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.M)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]  # as on GitHub
        assert not anchor or anchor in anchors, anchor
