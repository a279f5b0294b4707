"""One thing that is wrong."""

import attrs


@attrs.frozen
class Finding:
    """`message` has the cause and the cure. A field that does not apply is None."""

    code: str
    behavior: str | None
    sensor: str | None
    indices: list[int] | None  # of inputs within the sensor
    message: str

    def __str__(self) -> str:
        return f"[{self.code}] {f'{self.behavior!r}: ' if self.behavior else ''}{self.message}"
