"""Writes the weight tables of crates/cdc/src/filter/rows/weights from what a real server reports.

Each line is `FIRST COUNT STEP WEIGHTS` in hexadecimal: a run of characters whose weights are equal, except that the
last 16 bits grow by STEP from one to the next.
"""

import gzip
from pathlib import Path

from harness.lab import Lab
from harness.server import Server

DIRECTORY = Path(__file__).parents[2] / "crates/cdc/src/filter/rows/weights"
COLLATIONS = (
    "latin1_swedish_ci",
    "utf8mb4_general_ci",
    "utf8mb4_unicode_ci",
    "utf8mb4_unicode_520_ci",
    "utf8mb4_0900_ai_ci",
)


def path(collation: str) -> Path:
    return DIRECTORY / f"{collation}.txt.gz"


def table(server: Server, collation: str) -> str:
    runs: list[tuple[int, int, int, str]] = []
    for code, weights in _weights(server, collation):
        if runs:
            first, count, step, base = runs[-1]
            is_alike = code == first + count and (len(weights), weights[:-4]) == (len(base), base[:-4])
            growth = int(weights or "0", 16) - int(base or "0", 16)
            if is_alike and (growth in (0, 1) if count == 1 else growth == step * count):
                runs[-1] = (first, count + 1, growth // count, base)
                continue
        runs.append((code, 1, 0, weights))
    return "".join(f"{first:X} {count:X} {step} {weights}\n" for first, count, step, weights in runs)


def _weights(server: Server, collation: str) -> list[tuple[int, str]]:
    digits = "(" + " UNION ALL ".join(f"SELECT {it} AS n" for it in range(256)) + ")"
    if collation.startswith("latin1"):
        weight = f"CONCAT('00', HEX(WEIGHT_STRING(CHAR(n USING latin1) COLLATE {collation})))"
        return server.sql(f"SELECT n, {weight} FROM {digits} a ORDER BY n")
    codes = f"SELECT a.n << 16 | b.n << 8 | c.n AS n FROM {digits} a, {digits} b, {digits} c WHERE a.n <= 16"
    weight = (
        f"HEX(WEIGHT_STRING(CONVERT(CONVERT(UNHEX(LPAD(HEX(n), 8, 0)) USING utf32) USING utf8mb4) COLLATE {collation}))"
    )
    return sorted(server.sql(f"SELECT n, {weight} FROM ({codes}) codes WHERE n NOT BETWEEN 55296 AND 57343"))


if __name__ == "__main__":
    with Lab() as lab:
        started = lab.server()
        for name in COLLATIONS:
            path(name).write_bytes(gzip.compress(table(started, name).encode(), mtime=0))
