"""Fixtures for the tests that need Kafka. A process has one node, however many files import them."""

import uuid

import pytest

from harness.kafka import Kafka

_NODE = pytest.StashKey[Kafka]()


@pytest.fixture
def kafka(pytestconfig):
    if _NODE not in pytestconfig.stash:
        pytestconfig.stash[_NODE] = Kafka()
        pytestconfig.add_cleanup(pytestconfig.stash[_NODE].close)
    pytestconfig.stash[_NODE].start()
    return pytestconfig.stash[_NODE]


@pytest.fixture
def topic():
    return f"t{uuid.uuid4().hex[:8]}"
