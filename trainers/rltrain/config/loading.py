"""Loads a `Config` from a file, flags and `--set`, and writes one back as YAML."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
import yaml

from rltrain import registry
from rltrain.config import arguments, auto_settings, fields, legacy, reader, scalars, trust
from rltrain.config.parameters import STEP_LIMIT
from rltrain.config.reader import Text, Tree, merged
from rltrain.config.settings import FORBIDDEN_IN_NAMES, BehaviorConfig, Config
from rltrain.config.structure import ConfigError, errors_at, errors_at_entry, key_in, section, structure, trainer_of
from rltrain.errors import UserError, did_you_mean

log = logging.getLogger(__name__)

CONFIGURATION = trust.CONFIGURATION
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
ConfigSource = str | Path | Mapping[str, Any] | None
Override = tuple[Text, Any]  # a key such as `a.b.c`, and the parsed value to set it to


def load_config(source: ConfigSource, overrides: Iterable[Override] = ()) -> Config:
    """Load a config from a YAML file or a dict, and apply `overrides` in order.

    If `source` is None, a resumed run uses its saved config, and a new run uses the defaults.
    """
    overrides = list(overrides)
    duplicates: list[UserError] = []
    if source is None:
        tree: Tree = {Text("default_settings"): {}}
    elif isinstance(source, Mapping):
        tree = reader.from_python(source, "config")
    else:
        tree = reader.read_file(Path(source), duplicates)
        if isinstance(saving_section := tree.get("checkpoint_settings"), dict) and "force" in saving_section:
            # Ignore `force` in a file. mlagents-learn saves it into a run's config, and reusing that would delete runs.
            tree["checkpoint_settings"] = saving_section | {"force": None}
    was_legacy = legacy.is_legacy(tree)
    if was_legacy:
        tree = legacy.converted(tree, duplicates)
    elif duplicates:
        raise duplicates[0]
    legacy.refuse_old_parameters(tree)
    parameters = tree.get("environment_parameters")
    for path, value in overrides:
        for names in _targets(tree, path):
            tree = _with_override(tree, path, names, value)
    # Validate only `checkpoint_settings` for now, to learn whether this is a resume. If so, the run's saved config is
    # loaded instead, and the overrides may be valid only for that config's trainer.
    saving = structure({key: tree[key] for key in tree if key == "checkpoint_settings"}, Config).checkpoint_settings
    if source is None and (saving.resume or saving.load_model or saving.inference):
        own = saving.run_dir / CONFIGURATION
        place = [override(f"checkpoint_settings.{key}", getattr(saving, key), key) for key in ("results_dir", "run_id")]
        # Clear `initialize_from`, as a resumed run continues from its own checkpoint.
        place.append(override("checkpoint_settings.initialize_from", None, "--resume"))
        if own.exists():  # on a resume, ignore --auto: the saved config has its choices, and the user's edits
            overrides = [*place, *(each for each in overrides if each[0].source != auto_settings.FLAG)]
            trust.require(own, dict(overrides))
            return load_config(own, overrides)
    complete = _with_complete_behaviors(tree, was_legacy)
    config = structure(_with_auto_tasks(complete, {path.source for path, _ in overrides}), Config)
    _check_names(config, tree)
    if parameters or (isinstance(source, str | Path) and Path(source).name == CONFIGURATION):
        _warn_of_new_parameters(tree, parameters if isinstance(parameters, dict) else {})
    return config


def override(path: str, value: Any, source: str) -> Override:
    return Text(path, source), reader.from_python(value, source)


def auto_override() -> Override:
    return override("behaviors.*.trainer_type", auto_settings.AUTO, auto_settings.FLAG)


def parse_override(assignment: str, flag: str = "--set") -> Override:
    """Parse `a.b.c=value`, where the value is YAML."""
    path, equals, value = assignment.partition("=")
    if not equals or not path.strip():
        raise UserError(f"--set {assignment}: write it as --set section.key=value.")
    source = f"{flag} {assignment}"
    return Text(path.strip(), source), reader.read_text(value, source)


def behavior_from_dict(data: Mapping[str, Any], source: str) -> BehaviorConfig:
    return structure(reader.from_python(data, source), BehaviorConfig)


def to_data(config: Config) -> dict[str, Any]:
    """Return the config as plain dicts, lists and scalars."""
    env = config.env_settings
    env_kwargs = {name: arguments.to_plain(value) for name, value in env.env_kwargs.items()}
    plain = attrs.evolve(env, env_kwargs=env_kwargs, wrappers=list(map(_plain_wrapper, env.wrappers)))
    return attrs.asdict(attrs.evolve(config, env_settings=plain))


def _plain_wrapper(entry: Any) -> Any:
    if isinstance(entry, str):
        return entry
    return {name: own and {key: arguments.to_plain(each) for key, each in own.items()} for name, own in entry.items()}


def to_yaml(config: Config) -> str:
    data = to_data(config)
    for behavior in data["behaviors"].values():
        for name in config.default_settings.reward_signals if config.default_settings else ():
            behavior["reward_signals"].setdefault(name, False)
    try:
        text = yaml.dump(data, Dumper=_QuickDumper, sort_keys=False, allow_unicode=True)
    except UnicodeEncodeError:  # libyaml cannot write a path whose bytes are not UTF-8
        text = yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    return text.replace(_NO_BREAK_SPACE, r"\xA0")  # escaped, as `reader` turns a raw no-break space into a space


def made_deterministic(config: Config) -> Config:
    def changed(behavior: BehaviorConfig) -> BehaviorConfig:
        return attrs.evolve(behavior, network_settings=attrs.evolve(behavior.network_settings, deterministic=True))

    behaviors = {name: changed(behavior) for name, behavior in config.behaviors.items()}
    defaults = config.default_settings and changed(config.default_settings)
    return attrs.evolve(config, behaviors=behaviors, default_settings=defaults)


def missing_files(config: Config) -> list[str]:
    """List the demos and checkpoints that the config names, but that do not exist."""
    paths = config.demo_paths | set(config.fixed_models.values())
    if not config.checkpoint_settings.initialize_from:  # with initialize_from, init_path may be a bare file name
        paths |= {behavior.init_path for behavior in config.behavior_configs if behavior.init_path}
    return sorted(path for path in paths if not (path.startswith("minari:") or Path(path).expanduser().exists()))


def _targets(tree: Tree, path: Text) -> list[list[str]]:
    """Split an override's dotted path into keys. `behaviors.*` also applies to `default_settings`."""
    names = path.split(".")
    listed = tree.get("behaviors")
    listed = listed if isinstance(listed, dict) else {}
    if names[:2] == ["behaviors", "*"] and (tree.get("default_settings") is not None or not listed):
        return [["default_settings", *names[2:]], *[names] * bool(listed)]
    is_new = not any(f"{path}.".startswith(f"behaviors.{name}.") for name in ["*", *listed])
    if names[0] == "behaviors" and names[1:] and listed and is_new:
        log.warning("%s adds the behavior '%s'. %s", path.where, names[1], did_you_mean(names[1], listed))
    return [names]


def _with_override(tree: Any, path: Text, names: list[str], value: Any) -> Any:
    """Return a copy of `tree` with `value` at the keys `names`. `*` matches every key of a section."""
    if not names:
        return value
    if isinstance(tree, list) and names[0].isdigit() and int(names[0]) < len(tree):
        index = int(names[0])
        items = type(tree)([*tree[:index], _with_override(tree[index], path, names[1:], value), *tree[index + 1 :]])
        if getattr(tree, "is_tuple", False):
            items.is_tuple = True  # type: ignore[attr-defined]
        return items
    tree = tree if isinstance(tree, dict) else {}
    if "$tuple" in tree:
        names = ["$tuple", *names]
    if names[0] == "*":
        if not tree:
            raise ConfigError(path, "'*' matches nothing, as that section is empty.")
        return {key: _with_override(item, path, names[1:], value) for key, item in tree.items()}
    # A behavior's name may hold dots, so the longest existing key wins.
    used = next((count for count in range(len(names), 1, -1) if ".".join(names[:count]) in tree), 1)
    name = ".".join(names[:used])
    changed = _with_override(tree.get(name), path, names[used:], value)
    if name in tree and names[used:]:
        return tree | {name: changed}
    blamed = path.reworded(name)
    old = key_in(tree, name)
    blamed.quoted = old.quoted or isinstance(getattr(old, "given", None), str)  # so that a quoted '0' is not a number
    return {key: item for key, item in tree.items() if key != name} | {blamed: changed}


def _with_complete_behaviors(tree: Tree, was_legacy: bool) -> Tree:
    """Merge `default_settings` into each behavior, unless the legacy conversion has done so."""
    tree = dict(tree)
    defaults = {}
    if tree.get("default_settings") is not None:
        with errors_at(key_in(tree, "default_settings")):
            defaults = legacy.without_deprecated_keys(section(tree["default_settings"]), not was_legacy)
        if defaults.get("reward_signals") is None:  # so a behavior's signals add to the extrinsic one
            defaults = merged(defaults, {Text("reward_signals"): {Text("extrinsic"): {}}})
        tree["default_settings"] = defaults
    behaviors = {}
    budget = reader.Budget()
    with errors_at(key_in(tree, "behaviors")):
        listed = section(tree.get("behaviors"))
        if len(listed) > fields.MAX_BEHAVIORS:
            raise ValueError(f"has more than {fields.MAX_BEHAVIORS:,}, the limit. Let default_settings cover them.")
        for name, entry in listed.items():
            with errors_at_entry(name, entry, BehaviorConfig):
                # A folder's name escapes each forbidden character as %XX, which is three characters long.
                as_a_folder = FORBIDDEN_IN_NAMES.sub(r"%X\g<0>", name)
                fields.check_length(as_a_folder, fields.MAX_BEHAVIOR_NAME, "a behavior's name")
                own = legacy.without_deprecated_keys(section(entry), not was_legacy)
                behaviors[name] = own if was_legacy else _inherit(defaults, own)
                budget.spend_on(behaviors[name])
    return tree | {key_in(tree, "behaviors"): behaviors}


def _with_auto_tasks(tree: Tree, override_sources: set[str]) -> Tree:
    def converted(behavior: Any) -> Any:
        return auto_settings.as_task(behavior, override_sources) if auto_settings.is_auto(behavior) else behavior

    defaults = {key: converted(value) for key, value in tree.items() if key == "default_settings"}
    return tree | defaults | {"behaviors": {name: converted(each) for name, each in tree["behaviors"].items()}}


def _inherit(defaults: Tree, own: Tree) -> Tree:
    # A section that is empty (null) inherits the defaults. For the optional sections, null turns them off instead.
    optional = ("self_play", "behavioral_cloning", "init_path")
    own = {key: value for key, value in own.items() if value is not None or key in optional or key not in defaults}
    shared = defaults.get("hyperparameters")
    if isinstance(shared, dict) and "trainer_type" in own and not auto_settings.is_auto(own):
        known = attrs.fields_dict(trainer_of(own)[1])
        defaults = defaults | {"hyperparameters": {key: shared[key] for key in shared if key in known}}
    return merged(defaults, own)


def _warn_of_new_parameters(tree: Tree, known: Tree) -> None:
    """Warn of an override that adds an environment parameter. A game would ignore a misspelled one."""
    for name in tree.get("environment_parameters") or ():
        if name not in known and name != STEP_LIMIT:
            hint = did_you_mean(name, known) if known else "It has none."
            name.warn(
                f"is not an environment parameter of this config. It has no effect unless the game reads it. {hint}"
            )


def _check_names(config: Config, tree: Tree) -> None:
    with errors_at(key_in(tree, "stats_writers")):
        for writer in config.stats_writers:
            registry.check("stats_writers", writer)
    for key in tree.get("environment_parameters") or ():
        parameter = config.environment_parameters[key]
        if parameter.curriculum[-1].completion_criteria:
            log.warning("%s: the last lesson of '%s' never ends; its criteria have no effect.", key.where, key)
        for lesson in parameter.curriculum[:-1]:
            assert lesson.completion_criteria
            behavior = lesson.completion_criteria.behavior
            if behavior not in config.behaviors and not config.default_settings:
                hint = did_you_mean(behavior, config.behaviors)
                raise ConfigError(key, f"a lesson names the unknown behavior '{behavior}'. {hint}")


class _Dumper(yaml.SafeDumper):
    """Writes an arbitrary Python object, such as one in a plugin's settings, as its `repr`."""


class _QuickDumper(yaml.CSafeDumper):
    """The same as `_Dumper`, on the faster libyaml."""


def _represent_text(dumper: Any, text: str) -> Any:
    style = '"' if _NO_BREAK_SPACE in text else "'" if scalars.looks_like_number(text) else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


for _dumper in (_Dumper, _QuickDumper):
    _dumper.add_representer(str, _represent_text)
    _dumper.add_representer(None, lambda dumper, value: dumper.represent_str(repr(value)))
