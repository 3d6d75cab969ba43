"""What a measurement yields, and how it is printed."""

import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median


@dataclass
class Comparison:
    """Figures of both sides in `unit`, one pair for each round."""

    work: str
    peer: str
    unit: str
    # What the ratio, ours over theirs, should reach. With `is_cost`, what it should stay under.
    goal: float | None = None
    is_cost: bool = False
    in_chart: bool = False
    # Whether the peer does only the work that no program could leave out.
    is_floor: bool = False
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)

    def add(self, ours: float, theirs: float) -> None:
        self.ours.append(ours)
        self.theirs.append(theirs)

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def efficiency(self) -> float:
        """How many times the peer's work binrelay does at the same cost."""
        return 1 / median(self.ratios) if self.is_cost else median(self.ratios)

    def row(self) -> str:
        ratio, low, high = median(self.ratios), min(self.ratios), max(self.ratios)
        goal = ""
        if self.goal:
            is_met = ratio <= self.goal if self.is_cost else ratio >= self.goal
            goal = f"{'≤' if self.is_cost else '≥'} {self.goal:g}{'' if is_met else ', **missed**'}"
        sides = f"{figure(median(self.ours))} | {self.peer}: {figure(median(self.theirs))}"
        return f"| {self.work} | {self.unit} | {sides} | {figure(ratio)} ({figure(low)} to {figure(high)}) | {goal} |"


def figure(number: float) -> str:
    """Three significant digits."""
    return f"{float(f'{number:.3g}'):,.{0 if number >= 100 else 1 if number >= 10 else 2}f}"


HEAD = "| Task | Unit | binrelay | Baseline | Ratio (range) | Goal |\n|---|---|---|---|---|---|"


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, Linux {platform.release()}"
