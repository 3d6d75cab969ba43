"""Renaming a category that every product's document holds, beside indexing those products."""

import contextlib
import time
from collections.abc import Iterator

from harness.lab import Lab
from harness.opensearch import OpenSearch
from harness.wait import until
from perf import loads
from perf.report import Comparison

PRODUCTS = 100_000
TABLES = f"""
    CREATE DATABASE shop; USE shop;
    CREATE TABLE categories (id INT PRIMARY KEY, name VARCHAR(40));
    CREATE TABLE products (
        id INT PRIMARY KEY, title VARCHAR(80), price DECIMAL(8, 2), category_id INT, KEY (category_id)
    );
    INSERT INTO categories VALUES (1, 'first');
    SET cte_max_recursion_depth = {PRODUCTS};
    INSERT INTO products WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {PRODUCTS})
        SELECT n, CONCAT('product ', SHA2(n, 256)), n / 100, 1 FROM s
"""
LOOKUP = {"field": "category", "table": "shop.categories", "on": {"category_id": "id"}}


def measure(rounds: int) -> Iterator[Comparison]:
    comparison = Comparison(f"Renaming the category of {PRODUCTS:,} documents", "indexing them", "s", 2, is_cost=True)
    with Lab() as lab, contextlib.closing(OpenSearch()) as node:
        source = lab.server()
        source.sql(TABLES)
        # The first round is not counted, since the node's code is not compiled yet.
        for number in range(rounds + 1):
            index, name = f"products{number}", f"name{number}"
            mapping = {"table": "shop.products", "target": index, "lookup": [LOOKUP]}
            sink = {"type": "elasticsearch", "url": node.url, "mapping": [mapping]}
            relay = lab.relay(source, {"perf": {"snapshot": "initial", "sink": sink}}, url=loads.plain_url(source))
            indexing = _seconds_until_written(node, index, PRODUCTS)
            source.sql(f"UPDATE shop.categories SET name = '{name}'")
            renaming = _seconds_until_written(node, index, 2 * PRODUCTS)
            loads.discard(relay)
            node.call("POST", f"/{index}/_refresh")
            if (found := node.call("GET", f"/{index}/_count?q=category.name:{name}")["count"]) != PRODUCTS:
                raise RuntimeError(f"only {found} documents have the new name")
            node.call("DELETE", f"/{index}")
            if number:
                comparison.add(renaming, indexing)
    yield comparison


def _seconds_until_written(node: OpenSearch, index: str, count: int) -> float:
    def is_done() -> bool:
        time.sleep(0.1)
        status, reply = node.ask("GET", f"/{index}/_stats/indexing")
        return status == 200 and reply["_all"]["primaries"].get("indexing", {}).get("index_total", 0) >= count

    start = time.monotonic()
    until(is_done, f"{count} writes", 600)
    return time.monotonic() - start
