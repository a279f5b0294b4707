"""List the installed trainers and other plugins, with their packages and any that failed to load."""

from argparse import ArgumentParser, Namespace

from rltrain import registry


def add_arguments(parser: ArgumentParser) -> None:
    """This command has no arguments."""


def run(arguments: Namespace) -> None:
    found = registry.survey()
    for kind in registry.KINDS:
        print(f"rltrain.{kind}")
        for plugin in (each for each in found if each.kind == kind):
            print(f"  {plugin.name:<18} {plugin.package}{f'  FAILED: {plugin.problem}' if plugin.problem else ''}")
