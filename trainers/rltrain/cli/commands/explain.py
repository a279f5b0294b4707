"""Show which inputs a model needs, its worst episodes, and how it uses its actions."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import attrs

from rltrain.cli import flags
from rltrain.cli.commands.eval import add_scoring_flags, deterministic_from, stdout_for_json
from rltrain.errors import score_text
from rltrain.tools.terminal import aligned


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

    with stdout_for_json(arguments):
        if arguments.replay:
            played = replay(trained, config, arguments.replay, deterministic)
            results = {name: shown(name, each) for name, each in played.items()}
            texts = [f"{name}:\n{_episodes([each])}" for name, each in results.items()]
        else:
            results, texts = {}, []
            for name, each in explain(trained, config, arguments.episodes, deterministic).items():
                data = attrs.asdict(each, filter=lambda field, _: field.name not in ("spec", "measure_ci95"))
                results[name] = data | {"worst_episodes": [shown(name, own) for own in each.worst_episodes]}
                texts.append(_text(name, each, results[name]["worst_episodes"]))
    print(json.dumps(results) if arguments.json else "\n\n".join(texts))


def _text(name: str, found: Any, worst: list[dict[str, Any]]) -> str:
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
    sections = [
        f"{name}: {found.score}\nWith all inputs hidden: {found.blind_score}",
        aligned(losses, left=(0, 1, 4)),
        aligned(actions, left=(0, 1, 3)),
        f"The worst episodes. To play one again, add --replay and its number to this command.\n{_episodes(worst)}",
    ]
    if found.reward_terms:
        title = found.spec.advice("Reward term", "Reward term, in the last step's info")
        sections.append(aligned([[title, "Mean"], *([key, f"{x:.4g}"] for key, x in found.reward_terms.items())]))
    return "\n\n".join(sections)


def _episodes(episodes: list[dict[str, Any]]) -> str:
    rows = [[str(x["episode"]), score_text(x["reward"]), str(x["steps"]), x["plot"] or "-"] for x in episodes]
    return aligned([["Episode", "Reward", "Steps", "Plot"], *rows], left=(3,))
