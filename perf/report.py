"""What a measurement yields, and how it is printed."""

import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median


@dataclass
class Comparison:
    """Rates of both sides in `unit`, one pair for each round. Higher is better."""

    work: str
    peer: str
    unit: str
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)

    def row(self) -> str:
        ratios = [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        rates = f"{median(self.ours):,.0f} | {self.peer}: {median(self.theirs):,.0f}"
        return (
            f"| {self.work} | {self.unit} | {rates} | {median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f}) |"
        )


def table(comparisons: list[Comparison]) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, Linux {platform.release()}"
    head = ["| Work | Unit | binrelay | Peer | Ratio (range) |", "|---|---|---|---|---|"]
    return "\n".join([*head, *(comparison.row() for comparison in comparisons), "", machine])


def cpu_seconds(pid: int) -> float:
    """User and system time of a running process, with its ended threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
