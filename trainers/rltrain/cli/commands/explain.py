"""Show which inputs a model needs, its worst episodes, and how it uses its actions."""

import base64
import json
import logging
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from rltrain.cli import flags
from rltrain.cli.commands.eval import add_scoring_flags, deterministic_from, stdout_for_json
from rltrain.errors import score_text
from rltrain.tools.terminal import aligned

log = logging.getLogger(__name__)


class _Table(NamedTuple):
    """One table of results, for the terminal and the report."""

    caption: str
    rows: list[list[str]]  # the first has the columns' titles
    left: tuple[int, ...] = (0,)  # the columns of text

    def __str__(self) -> str:
        return f"{self.caption}\n{aligned(self.rows, self.left)}"


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_playing_flags(parser, episodes=40)
    add_scoring_flags(parser)
    parser.add_argument("--replay", type=flags.count, metavar="N", help="only play up to episode N again, and plot it")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the folder for the plots (explain-RUN)")


def run(arguments: Namespace) -> None:
    from rltrain.store.folder import folder_name
    from rltrain.tools.explanation import Episode, explain, replay
    from rltrain.tools.pictures import can_draw, draw_episode
    from rltrain.tools.trained import TrainedRun

    deterministic = deterministic_from(arguments)
    trained = TrainedRun.open(arguments.run_dir, arguments.checkpoint, arguments.onnx)
    config = trained.config(flags.overrides_from(arguments))
    folder = arguments.out or Path(f"explain-{arguments.run_dir.resolve().name}")
    draws = can_draw()

    def shown(behavior: str, episode: Episode) -> dict[str, Any]:
        path = folder / f"{folder_name(behavior)}-episode-{episode.number}.png"
        facts = {"episode": episode.number, "seed": config.env_settings.seed, "reward": episode.reward}
        return facts | {"steps": len(episode.rewards), "plot": str(draw_episode(episode, path)) if draws else None}

    sections = []
    with stdout_for_json(arguments):
        if arguments.replay:
            played = replay(trained, config, arguments.replay, deterministic)
            results = {name: shown(name, each) for name, each in played.items()}
            texts = [str(_episodes(f"{name}:", [each])) for name, each in results.items()]
        else:
            results, texts = {}, []
            for name, each in explain(trained, config, arguments.episodes, deterministic).items():
                data = attrs.asdict(each, filter=lambda field, _: field.name not in ("spec", "measure_ci95"))
                worst = [shown(name, own) for own in each.worst_episodes]
                results[name] = data | {"worst_episodes": worst}
                tables = _tables(name, each, worst)
                texts += map(str, tables)
                model = trained.models.get(name)
                title = f"{name}, explained" + (f" at step {model.step:,}" if model and model.step is not None else "")
                plots = [_data_url(Path(own["plot"])) for own in worst if own["plot"]]
                sections.append({"title": title, "tables": [table._asdict() for table in tables], "plots": plots})
    print(json.dumps(results) if arguments.json else "\n\n".join(texts))
    if sections:
        log.info("These results are also in %s.", _add_to_report(sections, trained, folder))


def _add_to_report(sections: list[dict[str, Any]], trained: Any, folder: Path) -> Path:
    """Put `sections` in the run's report, or in a new report in `folder` if the run has none. Returns the file."""
    from rltrain.report import page
    from rltrain.store.files import write_for_user
    from rltrain.tools.plots import unused_name

    path = trained.folder and trained.folder.report
    if not (state := path and os.access(path.parent, os.W_OK) and page.state_in(path)):
        path = unused_name(folder / "report.html")
        state = {"run": trained.name, "status": "ended"}
    write_for_user(path, page.render(state | {"explanations": sections}))
    return path


def _data_url(png: Path) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.read_bytes()).decode()}"


def _tables(name: str, found: Any, worst: list[dict[str, Any]]) -> list[_Table]:
    mean = found.score.mean
    losses = [["Sensor", "Hidden", "Score lost", "+/- (95%)", "Verdict"]]
    for each in [*found.sensors, *(each for each in found.inputs if each.part != "all")]:
        losses.append([each.sensor, each.part, *(score_text(x, mean) for x in (each.score_lost, each.ci95))])
        losses[-1].append(each.verdict)
    actions = [["Action", "Use", "Change for each step", "Findings"]]
    for each in found.actions:
        shares = " ".join(f"{share:.0%}" for share in each.get("shares", ()))
        use = shares or f"{each['at_limit']:.0%} at its limits"
        actions.append([each["action"], use, f"{each['change']:.2f}", "; ".join(each["findings"])])
    tables = [
        _Table(f"{name}: {found.score}\nWith all inputs hidden: {found.blind_score}\n", losses, (0, 1, 4)),
        _Table("How it uses its actions:", actions, (0, 1, 3)),
        _episodes("The worst episodes. To play one again, add --replay and its number to the command.", worst),
    ]
    if found.reward_terms:
        caption = found.spec.advice("The reward's terms:", "The reward's terms, in the last step's info:")
        terms = [[key, f"{mean:.4g}"] for key, mean in found.reward_terms.items()]
        tables.append(_Table(caption, [["Reward term", "Mean"], *terms]))
    return tables


def _episodes(caption: str, episodes: list[dict[str, Any]]) -> _Table:
    rows = [
        [str(x["episode"]), str(x["seed"]), score_text(x["reward"]), str(x["steps"]), x["plot"] or "-"]
        for x in episodes
    ]
    return _Table(caption, [["Episode", "Seed", "Reward", "Steps", "Plot"], *rows], (4,))
