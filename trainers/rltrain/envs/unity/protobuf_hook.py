"""Lets `mlagents_envs` import on a current protobuf.

Its generated `*_pb2.py` files raise on protobuf 4 and later, but the schemas inside them are sound.
This import hook reads each schema out of the file, and builds the classes from that.
"""

import ast
import importlib
import importlib.machinery
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

_PACKAGE = "mlagents_envs.communicator_objects."


class _SchemaLoader(importlib.machinery.SourceFileLoader):
    """Builds a generated module from the schema inside it, without running its code."""

    def exec_module(self, module: ModuleType) -> None:
        from google.protobuf import descriptor_pb2, descriptor_pool
        from google.protobuf.internal import builder

        line = next(line for line in Path(self.path).read_text().splitlines() if "serialized_pb=" in line)
        schema = ast.literal_eval(line.strip().removeprefix("serialized_pb=_b")).encode("latin1")
        for dependency in descriptor_pb2.FileDescriptorProto.FromString(schema).dependency:
            importlib.import_module(dependency.removesuffix(".proto").replace("/", ".") + "_pb2")
        namespace = vars(module)
        namespace["DESCRIPTOR"] = descriptor = descriptor_pool.Default().AddSerializedFile(schema)
        builder.BuildMessageAndEnumDescriptors(descriptor, namespace)
        builder.BuildTopDescriptorsAndMessages(descriptor, module.__name__, namespace)


class _SchemaFinder:
    """Routes the generated modules of `mlagents_envs` to `_SchemaLoader`."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not (name.startswith(_PACKAGE) and name.endswith("_pb2")):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _SchemaLoader(name, spec.origin)
        return spec


def install() -> None:
    if _SchemaFinder not in sys.meta_path:
        sys.meta_path.insert(0, _SchemaFinder)
