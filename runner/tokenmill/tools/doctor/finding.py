"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["ok", "note", "FAIL"]


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Verdict
    text: str
    """What was seen and, unless all is well, how to mend it."""

    def __str__(self) -> str:
        heading = f"{self.verdict:<6}{self.subject:<17}"
        return heading + self.text.replace("\n", "\n" + " " * len(heading))
