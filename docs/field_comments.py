"""A Griffe extension for the API reference: the comment that ends a field's line stands in for its docstring."""

import re
from typing import Any

import griffe

COMMENT = re.compile(r"  # (?!type:|noqa)(.+)$")


class FieldComments(griffe.Extension):
    """The source keeps a field and its meaning on one line, which Griffe does not read by itself."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if not attr.docstring and (comment := COMMENT.search(attr.source)):
            attr.docstring = griffe.Docstring(comment[1], parent=attr)
