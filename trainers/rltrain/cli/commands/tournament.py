"""Play runs, checkpoints and ONNX files against each other, and rate them."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

import attrs

from rltrain.cli import flags
from rltrain.tools.terminal import aligned


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("players", type=Path, nargs="+", metavar="run_or_checkpoint", help="a run's folder, a .pt or an .onnx")
    add("--checkpoint", metavar="WHICH", help="latest, best, a step or all (all for one run, else the shipped one)")
    add(
        "--games", "--episodes", type=flags.count, default=100, metavar="N", help="games for each pair of players (100)"
    )
    add("--by", choices=["last", "total"], default="last", help="decide a game by the last or the total reward (last)")
    add("--deterministic", action="store_true", help="always take the likeliest action; games may then repeat")
    add("--json", action="store_true", help="print JSON")
    flags.add_config_flags(parser, flags.FOR_PLAYING)


def run(arguments: Namespace) -> None:
    from rltrain.tools import tournament

    entrants = tournament.entrants_at(arguments.players, arguments.checkpoint)
    overrides = flags.overrides_from(arguments)
    table = tournament.play(entrants, overrides, arguments.games, arguments.deterministic, arguments.by == "total")
    if arguments.json:
        print(json.dumps({"ratings": list(map(attrs.asdict, table.ranking))}))
        return
    places = [str(index + 1) for index in range(len(table.ranking))]
    ratings = [["", "Player", "Rating", "+/- (95%)", "Games"]]
    results = [["", *places]]
    for index, (place, each) in enumerate(zip(places, table.ranking, strict=True)):
        ratings.append([place, each.name, f"{each.rating:.0f}", f"{each.ci95:.0f}", f"{each.games:,}"])
        records = zip(table.wins[index], table.draws[index], table.wins[:, index], strict=True)
        results.append([place, *("-".join(map(str, record)) if any(record) else "." for record in records)])
    print(aligned(ratings, left=[1]))
    print("\nWins, draws and losses of each row against each column:")
    print(aligned(results, left=[]))
