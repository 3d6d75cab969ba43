"""Which combinations of a test run by default, and which only with `--full`."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import pytest

MODES = ("gtid", "position")
APPLIERS = ("serial", "parallel")


def matrix(
    plain: Iterable[str], *, unless: Callable[..., object] = lambda *_: False, **axes: Sequence[str]
) -> pytest.MarkDecorator:
    """Runs a test for every combination of `axes`, except those for which `unless` is true.

    `plain` lists the ones that run without `--full`, as their values joined by hyphens.
    """
    cases = {"-".join(case): case for case in itertools.product(*axes.values()) if not unless(*case)}
    plain = set(plain)
    if unknown := plain - cases.keys():
        raise ValueError(f"no such combination: {', '.join(sorted(unknown))}")
    return pytest.mark.parametrize(
        tuple(axes),
        [pytest.param(*case, id=name, marks=() if name in plain else pytest.mark.full) for name, case in cases.items()],
    )
