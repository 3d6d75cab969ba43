"""The pytest side of the harness: fixtures, `--full`, and logs for a failed test."""

import zlib
from collections.abc import Generator, Iterator

import pytest

from harness.lab import Lab, Pool
from harness.relay import DRIVERS

_LAB = pytest.StashKey[Lab]()
_PASSED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--full", action="store_true", help="run every version and mode, not one of each feature")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if not _selected(item)])
    items[:] = filter(_selected, items)


def _selected(item: pytest.Item) -> bool:
    if not item.get_closest_marker("full"):
        return True
    if not item.config.getoption("full"):
        return False
    if item.get_closest_marker("every_driver") or not isinstance(item, pytest.Function):
        return True
    # What a replica makes of the events does not depend on the driver, so the combinations share them out.
    others = dict(item.callspec.params)
    driver = others.pop("driver", None)
    return driver in (None, DRIVERS[zlib.crc32(repr((item.originalname, others)).encode()) % len(DRIVERS)])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield
    if lab := item.stash.get(_LAB, None):
        lab.check()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call":
        item.stash[_PASSED] = report.passed
    if report.failed and report.when != "teardown" and (lab := item.stash.get(_LAB, None)):
        report.sections.extend(lab.report().items())
    return report


@pytest.fixture(scope="session")
def pool() -> Iterator[Pool]:
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture(params=DRIVERS)
def driver(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture
def lab(request: pytest.FixtureRequest, driver: str, pool: Pool) -> Iterator[Lab]:
    """A test that uses it runs once on each driver."""
    lab = request.node.stash[_LAB] = Lab(driver, pool)
    yield lab
    # pytest keeps every test's stash to the end, and the proxies' records are large.
    del request.node.stash[_LAB]
    lab.close(reuse=request.node.stash.get(_PASSED, False))
