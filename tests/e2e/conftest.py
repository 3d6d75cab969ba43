import pytest

pytest.register_assert_rewrite("e2e.common", "e2e.filtered", "e2e.queues")
