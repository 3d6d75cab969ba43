"""Documents made of several tables, judged by the same join on the source."""

# Its fixtures are imported.
# ruff: noqa: F811

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e import adapter, operating, snapshots
from e2e.checking import check, relay_of
from e2e.cluster import Cluster
from e2e.keyed import Fixtures, drifted
from e2e.test_elasticsearch import node, target  # noqa: F401
from e2e.test_snapshot_load import semi_synchronous
from harness.matrix import matrix
from harness.wait import until
from harness.zookeeper import ZooKeeper

pytestmark = pytest.mark.xdist_group("opensearch")

COUNT = 60
TABLES = f"""
    CREATE DATABASE IF NOT EXISTS shop; USE shop;
    CREATE TABLE categories (id INT PRIMARY KEY, name VARCHAR(40), note TEXT);
    CREATE TABLE tags (code VARCHAR(9) PRIMARY KEY, label VARCHAR(40));
    CREATE TABLE products (id INT PRIMARY KEY, title VARCHAR(40), category_id INT, KEY (category_id));
    CREATE TABLE product_tags (product_id INT, tag VARCHAR(9), PRIMARY KEY (product_id, tag), KEY (tag));
    INSERT INTO categories VALUES (0, 'it''s', ''), (1, 'one', ''), (2, NULL, ''), (3, '三', '');
    INSERT INTO tags VALUES ('t0', 'zero'), ('t1', 'one'), ('t2', 'two');
    INSERT INTO products SELECT n, 'title', NULLIF(n % 6, 5) FROM {snapshots.numbers(COUNT)};
    INSERT INTO product_tags SELECT id, CONCAT('T', id % 4) FROM products
        UNION SELECT id, 't1' FROM products WHERE id % 4 = 2
"""
CATEGORY = {"field": "category", "table": "shop.categories", "on": {"category_id": "id"}, "columns": ["id", "name"]}
TAGS = {
    "field": "tags",
    "through": "{database}.product_tags",
    "on": {"id": "product_id"},
    "table": "shop.tags",
    "through_on": {"tag": "code"},
    "value": "label",
}


def catalogue(lab, version="8.4", **options):
    source = lab.server(version, **options)
    source.sql(TABLES)
    return source


def search(target, lookups=(CATEGORY, TAGS), **settings):
    sink = target.sink(mapping=[{"table": "shop.products", "lookup": list(lookups)}])
    return {"copy": {"snapshot": "initial", "exclude": r"shop\.t", "sink": sink, **settings}}


def joined(source, name="c.name", condition="TRUE"):
    products = source.sql(f"""
        SELECT p.id, p.title, p.category_id, c.id, {name} FROM shop.products p
        LEFT JOIN shop.categories c ON c.id = p.category_id AND {condition}
    """)
    tags = source.sql("SELECT product_id, label FROM shop.product_tags JOIN shop.tags ON code = tag ORDER BY code")
    return {
        str(key): {
            "id": key,
            "title": title,
            "category_id": category_id,
            "category": None if category is None else {"id": category, "name": category_name},
            "tags": [label for product, label in tags if product == key],
        }
        for key, title, category_id, category, category_name in products
    }


def assert_documents(target, expected, table="products"):
    with contextlib.suppress(TimeoutError):
        until(lambda: target.rows(table) == expected, "the documents")
    assert target.rows(table) == expected


def random_statement(rng):
    product, category, tag, text = rng.randrange(COUNT), rng.randrange(6), f"'t{rng.randrange(5)}'", rng.random()
    return rng.choice([
        f"REPLACE INTO products VALUES ({product}, '{text}', {category})",
        f"UPDATE products SET category_id = NULLIF({category}, 5) WHERE id = {product}",
        f"UPDATE IGNORE products SET id = {rng.randrange(COUNT)} WHERE id = {product}",
        f"DELETE FROM products WHERE id = {product}",
        f"REPLACE INTO categories VALUES ({category}, '{text}', '')",
        f"UPDATE IGNORE categories SET id = {rng.randrange(6)} WHERE id = {category}",
        f"DELETE FROM categories WHERE id = {category}",
        f"REPLACE INTO tags VALUES ({tag}, '{text}')",
        f"DELETE FROM tags WHERE code = {tag}",
        f"INSERT IGNORE INTO product_tags VALUES ({product}, UPPER({tag}))",
        f"DELETE FROM product_tags WHERE product_id = {product} LIMIT 1",
    ])  # fmt: skip


@contextlib.contextmanager
def random_load(source):
    ended, rng = threading.Event(), random.Random(1)

    def write():
        for _ in range(5000):
            source.sql(f"USE shop; BEGIN; {random_statement(rng)}; {random_statement(rng)}; COMMIT")
            if ended.wait(0.02):
                return

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        try:
            yield
        finally:
            ended.set()
        writer.result()


def wait_for_changes(target, times=2):
    for _ in range(times):
        seen = target.rows("products")
        until(lambda seen=seen: target.rows("products") != seen, "more changes")


class TestLookups(Fixtures):
    @matrix(["8.4"], version=["5.7", "8.4", "9.6", "mariadb"])
    def test_the_index_equals_the_join_after_load_and_kills(self, lab, target, version):
        source = catalogue(lab, version)
        relay = lab.relay(source, search(target))
        assert_documents(target, joined(source))
        with random_load(source):
            for _ in range(3):
                wait_for_changes(target)
                relay.kill()
                relay.start()
            if version == "8.4":
                target.node.kill()
                target.node.start()
            wait_for_changes(target)
        assert_documents(target, joined(source))
        assert target.rows("categories") == {}
        fields = target.node.call("GET", f"/{target.name('products')}/_mapping")[target.name("products")]
        assert fields["mappings"]["properties"]["category"]["properties"]["id"] == {"type": "long"}

    @pytest.mark.full
    def test_a_standby_and_a_restarted_source_lose_nothing(self, lab, target):
        source = catalogue(lab)
        with contextlib.closing(ZooKeeper()) as zookeeper, Cluster(lab, zookeeper, source, search(target)) as cluster:
            leader = cluster.add()
            cluster.wait_until_leading(leader)
            assert_documents(target, joined(source))
            standby = cluster.add()
            with random_load(source):
                wait_for_changes(target)
                leader.kill()
                cluster.wait_until_leading(standby)
                wait_for_changes(target)
            source.kill()
            source.start()
            source.sql("UPDATE shop.categories SET name = 'last'")
            assert_documents(target, joined(source))

    @matrix(
        ["8.4-gtid"],
        version=["5.7", "8.4", "mariadb"],
        mode=["gtid", "position"],
        unless=lambda version, mode: (version, mode) == ("mariadb", "position"),
    )
    def test_a_row_that_is_logged_before_it_is_visible(self, lab, target, version, mode):
        source, switch = semi_synchronous(lab, version, mode)
        source.sql(TABLES)
        relay = lab.relay(source, search(target))
        assert_documents(target, joined(source))
        source.sql(switch + "ON")
        before = source.position()
        with ThreadPoolExecutor() as pool:
            commit = pool.submit(source.sql, "UPDATE shop.categories SET name = 'renamed' WHERE id = 1")
            try:
                until(lambda: source.position() > before, "the commit to be logged")
                until(lambda: "the source to show" in str(operating.subscription(relay, "copy")), "the sink to wait")
            finally:
                source.sql(switch + "OFF")
            commit.result()
        assert_documents(target, joined(source))
        assert target.rows("products")["1"]["category"]["name"] == "renamed"

    @matrix(["8.4"], version=["8.4", "mariadb"])
    def test_changes_whose_rows_are_not_logged(self, lab, target, version):
        source = catalogue(lab, version)
        source.sql("""
            USE shop; DELETE FROM product_tags WHERE tag = 't3';
            ALTER TABLE product_tags ADD FOREIGN KEY (tag) REFERENCES tags (code) ON DELETE CASCADE ON UPDATE CASCADE
        """)
        relay = lab.relay(source, search(target))
        for statement in [
            "DO 0",
            "UPDATE tags SET code = 'z' WHERE code = 't0'",
            "DELETE FROM tags WHERE code = 't1'",
            "SET sql_mode = ''; ALTER TABLE categories MODIFY name VARCHAR(2)",
            "TRUNCATE product_tags",
            "CREATE TABLE t LIKE categories; INSERT INTO t VALUES (4, 'n', '')",
            "RENAME TABLE categories TO old_categories, t TO categories",
        ]:
            source.sql(f"USE shop; {statement}")
            assert_documents(target, joined(source))
        assert drifted(relay).keys() <= {"shop.old_categories"}

    def test_a_deleted_row_leaves_the_documents_that_link_to_it(self, lab, target):
        source = catalogue(lab)
        source.sql("""
            USE shop; CREATE TABLE related (
                product_id INT, other_id INT, PRIMARY KEY (product_id, other_id),
                FOREIGN KEY (product_id) REFERENCES products (id) ON DELETE CASCADE,
                FOREIGN KEY (other_id) REFERENCES products (id) ON DELETE CASCADE
            );
            INSERT INTO related VALUES (3, 7), (3, 8)
        """)
        related = {**TAGS, "field": "related", "through": "shop.related", "table": "shop.products", "value": "id"}
        lab.relay(source, search(target, [{**related, "through_on": {"other_id": "id"}}]))
        until(lambda: target.rows("products").get("3", {}).get("related") == [7, 8], "the links")
        source.sql("DELETE FROM shop.products WHERE id = 7")
        until(lambda: target.rows("products")["3"]["related"] == [8], "the link to go")

    @pytest.mark.parametrize(
        ("tag_type", "code_type", "code"),
        [
            ("VARCHAR(9) CHARACTER SET latin1", "VARCHAR(9) CHARACTER SET utf8mb4", "😀"),
            ("VARCHAR(9) CHARACTER SET utf8mb4", "ENUM('é', 't2', 't1', 't0') CHARACTER SET utf8mb4", "é"),
        ],
        ids=["charsets", "enum"],
    )
    def test_join_columns_of_different_types(self, lab, target, tag_type, code_type, code):
        source = catalogue(lab)
        source.sql(f"ALTER TABLE shop.product_tags MODIFY tag {tag_type}")
        source.sql(f"ALTER TABLE shop.tags MODIFY code {code_type}")
        lab.relay(source, search(target))
        change = f"INSERT INTO tags VALUES ('{code}', ''); UPDATE tags SET label = 'new' WHERE code = 't0'"
        for statement in ["DO 0", change]:
            source.sql(f"USE shop; {statement}")
            assert_documents(target, joined(source))

    def test_masks_and_row_conditions_apply_to_looked_up_rows(self, lab, target):
        source = catalogue(lab)
        rules = {"masks": {"shop.categories": {"name": "first:2"}}, "rows": {"shop.categories": "note = ''"}}
        lab.relay(source, search(target, **rules))
        for statement in ["DO 0", "UPDATE shop.categories SET name = 'secret', note = IF(id = 1, 'hidden', '')"]:
            source.sql(statement)
            assert_documents(target, joined(source, "LEFT(c.name, 2)", "c.note = ''"))

    def test_a_hidden_row_with_the_same_key_adds_nothing(self, lab, target):
        source = catalogue(lab)
        source.sql("""
            USE shop; CREATE TABLE offers (tenant INT, id INT, category_id INT, PRIMARY KEY (tenant, id));
            INSERT INTO offers VALUES (7, 1, 1), (8, 1, 3), (8, 2, 1)
        """)
        sink = target.sink(mapping=[{"table": "shop.offers", "key": ["id"], "lookup": [CATEGORY]}])
        rules = {"tables": ["shop.offers", "shop.categories"], "rows": {"shop.offers": "tenant = 7"}}
        lab.relay(source, {"copy": {"snapshot": "initial", **rules, "sink": sink}})
        for name in ("one", "renamed"):
            source.sql(f"UPDATE shop.categories SET name = '{name}' WHERE id = 1")
            document = {"tenant": 7, "id": 1, "category_id": 1, "category": {"id": 1, "name": name}}
            assert_documents(target, {"1": document}, "offers")

    def test_minimal_row_images(self, lab, target):
        source = catalogue(lab, options={"binlog-row-image": "MINIMAL"})
        lab.relay(source, search(target))
        assert_documents(target, joined(source))
        source.sql("UPDATE shop.products SET id = 900 WHERE id = 10")
        assert_documents(target, joined(source))
        with random_load(source):
            wait_for_changes(target, 5)
        assert_documents(target, joined(source))

    def test_mistakes_are_explained(self, lab, target):
        source = catalogue(lab)
        cases = {
            "column": (search(target, [CATEGORY | {"columns": ["nam"]}]), "a lookup names `nam` of shop.categories"),
            "filter": (search(target, tables=["shop.products"]), "a lookup reads shop.categories, which the sub"),
        }
        report = check(relay_of(lab, source.login.url, {name: it[0]["copy"] for name, it in cases.items()}))
        for name, (_, words) in cases.items():
            assert report.has(f"subscription {name}", "error", words), name
        several = {"field": "tag", "table": "shop.product_tags", "on": {"id": "product_id"}}
        lab.relay(source, search(target, [several])).wait_for_log("2 rows of shop.product_tags .* set list = true")

    def test_children_move_with_their_parent_and_are_deleted_under_it(self, lab, target):
        source = lab.server()
        source.sql("""
            CREATE DATABASE shop; USE shop; CREATE TABLE customers (id VARCHAR(9) PRIMARY KEY);
            CREATE TABLE orders (id INT PRIMARY KEY, customer VARCHAR(9));
        """)
        source.sql(f"""
            USE shop; INSERT INTO customers SELECT CONCAT('c', n) FROM {snapshots.numbers(8)};
            INSERT INTO orders SELECT n, CONCAT('c', n % 7 + 1) FROM {snapshots.numbers(40)}
        """)
        index = target.name("family")
        join = {"type": "join", "relations": {"customer": "order"}}
        target.node.call(
            "PUT", f"/{index}", {"settings": {"number_of_shards": 4}, "mappings": {"properties": {"j": join}}}
        )
        mappings = [
            {"table": "shop.customers", "target": index, "join": {"field": "j", "name": "customer"}},
            {"table": "shop.orders", "target": index, "join": {"field": "j", "name": "order", "parent": "customer"}},
        ]
        relay = lab.relay(source, {"copy": {"snapshot": "initial", "sink": target.sink(mapping=mappings)}})

        def found(query):
            target.node.call("POST", f"/{index}/_refresh")
            hits = target.node.call("POST", f"/{index}/_search?size=999", {"query": query})["hits"]["hits"]
            return sorted((int(it["_id"]), it["_routing"]) for it in hits)

        for statement in [
            "DO 0",
            "UPDATE shop.orders SET customer = CONCAT('c', id % 3 + 1); DELETE FROM shop.orders WHERE id % 5 = 0",
            "UPDATE shop.orders SET customer = 'c5'; UPDATE shop.orders SET customer = 'c6', id = -id WHERE id > 20",
        ]:
            source.sql(statement)
            expected = sorted(source.sql("SELECT * FROM shop.orders"))
            with_parent = {"has_parent": {"parent_type": "customer", "query": {"match_all": {}}}}
            until(lambda expected=expected, query=with_parent: found(query) == expected, "the orders")
            until(lambda expected=expected: found({"term": {"j": "order"}}) == expected, "no other orders")
        snapshots.wait_until_done(relay)
        assert "equal" in operating.command(relay, "verify", "copy")

    def test_routing_by_a_column(self, lab, target):
        source = catalogue(lab)
        source.sql("UPDATE shop.products SET category_id = id % 4")
        index = target.name("products")
        target.node.call("PUT", f"/{index}", {"settings": {"number_of_shards": 4}})
        subscriptions = search(target)
        subscriptions["copy"]["sink"]["mapping"][0]["routing"] = "category_id"
        lab.relay(source, subscriptions)
        assert_documents(target, joined(source))
        source.sql("""
            USE shop; UPDATE products SET category_id = id % 3; DELETE FROM products WHERE id > 50;
            UPDATE categories SET name = 'renamed'
        """)
        assert_documents(target, joined(source))
        assert target.node.call("GET", f"/{index}/_count")["count"] == len(joined(source))
        assert target.node.call("GET", f"/{index}/_doc/7?routing=1")["_routing"] == "1"

    def test_an_imported_left_join_gives_the_rows_of_its_sql(self, lab, target):
        source = catalogue(lab)
        select = """SELECT p.id AS _id, p.title, c.name AS category, t.tags FROM products p
            LEFT JOIN categories c ON c.id = p.category_id
            LEFT JOIN (SELECT product_id, GROUP_CONCAT(tag ORDER BY tag SEPARATOR ';') AS tags
                       FROM product_tags GROUP BY product_id) t ON t.product_id = p.id"""
        mapping = f"esMapping:\n  _index: {target.name('products')}\n  _id: _id\n"
        mapping += f'  objFields: {{tags: "array:;"}}\n  sql: "{select}"'
        outer = f'{{name: es7, hosts: "{target.node.url}", properties: {{mode: rest}}}}'
        relay = adapter.imported_relay(lab, source, outer, "es7", mapping)
        relay.start()
        source.sql("USE shop; UPDATE products SET title = 'new'")
        until(lambda: target.rows("products"), "documents")
        source.sql("USE shop; UPDATE categories SET name = 'x' WHERE id = 1; DELETE FROM product_tags WHERE tag = 't1'")
        assert_documents(
            target,
            {
                str(key): {"title": title, "category": category, "tags": tags.split(";") if tags else []}
                for key, title, category, tags in source.sql(f"USE shop; {select}")
            },
        )
