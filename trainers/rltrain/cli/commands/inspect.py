"""Describe a run, a demo, a checkpoint or a model."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="a run's folder, a .pt, an .onnx, a .demo, a folder of them, or minari:ID")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> None:
    from rltrain.tools.inspection import inspect

    facts = inspect(arguments.file)
    print(json.dumps(facts) if arguments.json else _indented(facts))


def _indented(facts: dict[str, Any], indent: str = "") -> str:
    lines = []
    for name, value in facts.items():
        is_section = isinstance(value, dict) and (name == "behaviors" or "kind" in value)
        lines.append(f"{indent}{name}:" + (f"\n{_indented(value, indent + '  ')}" if is_section else f" {value}"))
    return "\n".join(lines)
