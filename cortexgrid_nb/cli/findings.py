"""One line of `doctor`'s output."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
