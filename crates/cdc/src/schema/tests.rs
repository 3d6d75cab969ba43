//! Tests that need no server. The end-to-end tests compare schemas with those of real servers.

use binlog::charset::Charset;
use binlog::columns::{ColumnType, MappedColumn};

use super::record::FetchedSchema;
use super::*;

const INT: ColumnType = ColumnType::Integer { bytes: 4 };

pub(crate) fn at(offset: u64) -> LogOffset {
    LogOffset { file: 1, offset }
}

pub(crate) fn name(table: &str) -> TableName {
    TableName {
        database: "d".into(),
        table: table.into(),
    }
}

fn statement(offset: u64, text: &str, session: SessionVars) -> SchemaRecord {
    let (file, database) = ("binlog.000001".into(), "d".into());
    SchemaRecord {
        at: at(offset),
        entry: SchemaEntry::Statement {
            file,
            database,
            text: StatementBytes::Utf8(text.into()),
            session,
        },
    }
}

/// The statements lie at offsets 10, 20 and so on.
fn script(text: &str, mariadb: bool) -> Vec<SchemaRecord> {
    let session = SessionVars {
        mariadb,
        server_collation: 45,
        ..SessionVars::default()
    };
    (10..)
        .step_by(10)
        .zip(text.split(';'))
        .map(|(offset, text)| statement(offset, text, session))
        .collect()
}

fn replay(records: &[SchemaRecord]) -> SchemaHistory {
    let schemas = SchemaHistory::default();
    records.iter().for_each(|record| schemas.enter(record));
    schemas
}

fn compacted(records: &[SchemaRecord], start: LogOffset) -> Vec<SchemaRecord> {
    let mut baseline = baseline::Baseline::new(start);
    records.iter().for_each(|record| baseline.enter(record));
    let later = records.iter().filter(|record| !baseline.covers(record));
    baseline.records().chain(later.cloned()).collect()
}

pub(crate) fn after(text: &str) -> SchemaHistory {
    replay(&script(text, false))
}

fn map(storages: &[ColumnType]) -> MappedColumns {
    let column = |&storage| MappedColumn {
        column_type: storage,
        nullable: true,
        unsigned: None,
        collation: None,
        name: None,
        labels: None,
        geometry: None,
        dimensions: None,
        visible: None,
    };
    MappedColumns {
        columns: storages.iter().map(column).collect(),
        primary_key: Vec::new(),
        mariadb: false,
    }
}

/// The names given to a row of `count` integers, or the refusal.
fn labels(schemas: &SchemaHistory, offset: u64, table: &str, count: usize) -> String {
    match schemas.resolve(at(offset), &name(table), &map(&vec![INT; count])) {
        Ok(it) => Vec::from_iter(it.table.columns.iter().map(|it| it.name.as_str())).join(" "),
        Err(refusal) => refusal.to_string(),
    }
}

fn shown(table: &str, columns: &str) -> SchemaEntry {
    let text = format!("CREATE TABLE `{table}` ({columns}) DEFAULT CHARSET=latin1");
    let finding = FetchedSchema::Definition {
        collations: Vec::new(),
        text,
        mariadb: false,
        spellings: Vec::new(),
    };
    SchemaEntry::Table {
        name: name(table),
        schema: finding,
        lineage: Default::default(),
    }
}

fn answer(schemas: &SchemaHistory, since: u64, offset: u64, mut entries: Vec<SchemaEntry>) {
    schemas.retain_current(&mut entries, at(since));
    entries.into_iter().for_each(|fact| {
        schemas.enter(&SchemaRecord {
            at: at(offset),
            entry: fact,
        })
    });
}

#[test]
fn each_position_has_the_names_of_its_own_time() {
    let schemas = after(
        "create table t (a int, b int); alter table t change a b int, change b a int; drop table t",
    );
    assert_eq!(labels(&schemas, 25, "t", 2), "b a");
    assert_eq!(labels(&schemas, 15, "t", 2), "a b");
    assert!(labels(&schemas, 35, "t", 2).contains("CREATE TABLE"));
    assert!(labels(&schemas, 15, "t", 3).contains("3 columns"));

    let mut labelled = schemas
        .resolve(at(15), &name("t"), &map(&[INT, INT]))
        .unwrap();
    schemas.enter(&statement(
        40,
        "create table u (a int)",
        SessionVars::default(),
    ));
    assert!(schemas.is_still_valid(&mut labelled, at(19)));
    assert!(!schemas.is_still_valid(&mut labelled, at(25)));
}

#[test]
fn a_statement_that_is_not_understood_costs_only_its_table() {
    let schemas =
        after("create table t (a int); create table u (b int); alter table t swizzle a, rename v");
    assert!(labels(&schemas, 35, "v", 1).contains("binlog.000001:30"));
    assert_eq!(labels(&schemas, 35, "u", 1), "b");
    assert_eq!(schemas.wanted(9), [name("v")]);
    assert_eq!(
        schemas
            .schema_or_lineage_at(at(35), &name("v"))
            .former_names,
        [name("t")]
    );
}

#[test]
fn create_if_not_exists_defines_only_what_was_known_to_be_absent() {
    let text = "create table if not exists t (a int)";
    assert!(labels(&after(text), 99, "t", 1).contains("already"));
    assert_eq!(
        labels(&after(&format!("create database d; {text}")), 99, "t", 1),
        "a"
    );
    assert_eq!(
        labels(
            &after(&format!("create table t (z int); {text}")),
            99,
            "t",
            1
        ),
        "z"
    );
}

#[test]
fn the_seed_reaches_back_to_the_last_statement_and_no_further() {
    let schemas = after("alter table t change ssn b int; alter table busy add c int");
    schemas.set_source(SchemaSource::Available);
    assert_eq!(
        labels(&schemas, 15, "t", 1),
        UnresolvedSchema::Pending.to_string()
    );
    let tables = vec![
        shown("t", "b int"),
        shown("quiet", "q int"),
        shown("busy", "a int"),
        SchemaEntry::Seeded,
    ];
    answer(&schemas, 20, 30, tables);
    assert_eq!(labels(&schemas, 15, "t", 1), "b");
    assert_eq!(labels(&schemas, 5, "quiet", 1), "q");
    assert!(labels(&schemas, 5, "t", 1).contains("binlog.000001:10"));
    assert!(labels(&schemas, 35, "hidden", 1).contains("SELECT privilege"));
    assert_eq!(
        schemas.table_at(at(35), &name("t")).unwrap().columns[0].former_names,
        ["ssn"]
    );

    assert_eq!(schemas.wanted(9), [name("busy")]);
    answer(&schemas, 40, 40, vec![shown("busy", "a int, c int")]);
    assert_eq!(labels(&schemas, 25, "busy", 2), "a c");
    assert_eq!(schemas.wanted(9), []);
}

#[test]
fn a_reload_fixes_rows_that_no_longer_fit_and_keeps_the_older_ones() {
    let schemas = after("create table t (a int)");
    schemas.set_source(SchemaSource::Available);
    answer(&schemas, 20, 20, vec![SchemaEntry::Seeded]);
    assert!(labels(&schemas, 40, "t", 2).contains("schema reload -c FILE d.t"));
    answer(&schemas, 50, 50, vec![shown("t", "z int, a int")]);
    assert_eq!(labels(&schemas, 40, "t", 2), "z a");
    assert_eq!(labels(&schemas, 30, "t", 1), "a");
}

#[test]
fn a_table_from_before_the_seed_has_its_unchanged_databases_charset() {
    let schemas = after("create table t (a varchar(5)); drop table t");
    let charset = Some("gbk".into());
    let database = SchemaEntry::Database {
        collation: None,
        name: "d".into(),
        charset,
        is_listed: true,
        defined_at: None,
    };
    answer(&schemas, 30, 30, vec![database, SchemaEntry::Seeded]);
    let label = |max_bytes| {
        schemas.resolve(
            at(15),
            &name("t"),
            &map(&[ColumnType::Varchar { max_bytes }]),
        )
    };
    assert_eq!(
        label(10).unwrap().table.columns[0].data_type.charset,
        Some(Charset::Gbk)
    );
    assert!(label(5).is_err());
}

#[test]
fn case_matters_only_where_the_server_makes_it() {
    let twins = after("create table t (a int); create table T (b int); drop table if exists T");
    assert_eq!(
        [labels(&twins, 25, "T", 1), labels(&twins, 35, "t", 1)],
        ["b", "a"]
    );
    let folded = after("create table D.Lamp (a int); alter table LAMP add b int");
    assert_eq!(labels(&folded, 25, "lamp", 2), "a b");
}

#[test]
fn a_temporary_table_hides_a_real_one_from_its_own_session_only() {
    let own = SessionVars {
        thread_id: 7,
        uses_temporary_table: true,
        ..SessionVars::default()
    };
    let schemas = replay(&[
        statement(10, "create table t (a int)", own),
        statement(20, "create temporary table t (x int)", own),
        statement(30, "alter table t change x y int", own),
        statement(
            40,
            "alter table t change a b int",
            SessionVars {
                thread_id: 8,
                ..own
            },
        ),
        statement(50, "drop /*!40005 temporary */ table t", own),
    ]);
    assert_eq!(labels(&schemas, 55, "t", 1), "b");
}

#[test]
fn former_names_outlast_renames_and_an_online_schema_change() {
    let schemas = after(
        "create table users (ssn int); rename table users to people; create table _people_gho like people; \
         alter table _people_gho rename column ssn to code; rename table people to _people_del, _people_gho to people",
    );
    let table = schemas.table_at(at(99), &name("people")).unwrap();
    assert!(table.former_names.contains(&name("users")));
    assert_eq!(table.columns[0].former_names, ["ssn"]);
    assert_eq!(schemas.changes_at(at(50)).len(), 2);
}

const EVERYTHING: &str = r"create database d charset latin1;
    create table t (id SERIAL, `a``b` Boolean not null default true comment 'it''s \\', j json,
      e enum('a\\', 'it''s ') charset gbk default 'a\\', x text(100), n nchar(3), r real(7, 2) zerofill,
      b bit(9) default b'100000001', at timestamp(3) default now(3) on update now(3) invisible,
      g int as (id + 1), p int references t (id) on delete set null, primary key (n, e),
      unique (x) using hash, key ((g + 1), x(3))) comment 'c' with system versioning;
    create sequence s as int;
    alter table t change r q float(30) first, convert to charset utf8mb4, rename u;
    alter table u swizzle;
    create table v like s;
    drop table s";

#[test]
fn a_baseline_at_any_point_gives_the_same_definitions_after_it() {
    let records = script(EVERYTHING, true);
    let whole = replay(&records);
    assert_eq!(
        whole.table_at(at(45), &name("u")).unwrap().columns.len(),
        13
    );
    for start in (5..80).step_by(10) {
        let stored = serde_json::to_string(&compacted(&records, at(start))).unwrap();
        let from_baseline = replay(&serde_json::from_str::<Vec<SchemaRecord>>(&stored).unwrap());
        let pruned = replay(&records);
        pruned.forget_before(at(start));
        for (offset, table) in (start..80)
            .step_by(10)
            .flat_map(|offset| ["s", "t", "u", "v"].map(|it| (offset, name(it))))
        {
            let expected = whole.table_at(at(offset), &table);
            assert_eq!(from_baseline.table_at(at(offset), &table), expected);
            assert_eq!(pruned.table_at(at(offset), &table), expected);
        }
        assert_eq!(from_baseline.wanted(9), whole.wanted(9));
    }
}

#[test]
fn mangled_statements_never_panic_or_break_a_key() {
    let words: Vec<_> = EVERYTHING.split_inclusive([' ', '(', ')', ',']).collect();
    let mut random = fastrand::Rng::with_seed(5);
    let mut defined = 0;
    for _ in 0..1500 {
        let mut mangled = words.clone();
        for _ in 0..random.usize(1..4) {
            mangled[random.usize(..words.len())] = words[random.usize(..words.len())];
        }
        let records = script(&mangled.concat(), random.bool());
        let schemas = replay(&compacted(&records, at(45)));
        if let Some(table) = schemas.table_at(at(45), &name("u")) {
            defined += 1;
            assert!(
                table
                    .primary_key
                    .iter()
                    .all(|&column| column < table.columns.len())
            );
        }
    }
    assert!(defined > 100, "{defined}");
}

/// Work that grew with the square of either number would take minutes.
#[test]
fn many_tables_and_many_versions_stay_cheap() {
    let schemas = after("create table busy (a int)");
    for step in 1..=10_000 {
        let alter = format!(
            "alter table busy change {} int",
            ["b a", "a b"][step as usize % 2]
        );
        schemas.enter(&statement(step * 20, &alter, SessionVars::default()));
        schemas.enter(&SchemaRecord {
            at: at(step * 20 + 10),
            entry: shown(&format!("t{step}"), "z int"),
        });
        assert_eq!(labels(&schemas, 25, "busy", 1), "b");
    }
    assert_eq!(schemas.names_at(NOW).len(), 10_001);
}
