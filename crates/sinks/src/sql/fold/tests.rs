use std::collections::BTreeMap;
use std::sync::Arc;

use binlog::table::TableName;
use cdc::schema::table::TableSchema;

use super::*;
use crate::sql::settings::{QualifiedName, SqlDialect};
use crate::sql::table::Dependencies;

/// Keyed by table and key. Each row has two mapped columns and one that only the target has.
type Tables = BTreeMap<(String, i64), [i64; 3]>;
const DEFAULT: i64 = -1;

fn binding(table: &str, covers_target: bool, dependencies: Dependencies) -> TableBinding {
    let name = TableName {
        database: "d".into(),
        table: table.into(),
    };
    TableBinding {
        copy_state: Default::default(),
        stale_keys: None,
        unique_keys: Vec::new(),
        flavor: SqlDialect::MySql,
        table: table.into(),
        source: Arc::new(TableSchema::new(name)),
        columns: Vec::new(),
        lookup_columns: Vec::new(),
        has_key: true,
        is_key_unique: true,
        can_upsert: true,
        has_other_unique_keys: false,
        is_mirror: false,
        covers_target,
        dependencies,
        name: QualifiedName {
            schema: None,
            table: table.into(),
        },
        is_transactional: true,
        is_sequence: false,
        has_same_columns: true,
        omits_required: false,
        has_counter: covers_target,
        has_generated: false,
        checks_generated: false.into(),
        events: None,
        is_postgres_mirror: false,
        deletion_mark: None,
        refuses_events: false.into(),
        children: Vec::new(),
        referenced: Vec::new(),
    }
}

fn number(operand: &Operand) -> Option<i64> {
    match operand {
        Operand::Plain(Param::Int(number)) => Some(*number),
        _ => None,
    }
}

fn change(operation: Operation, key: i64, values: &[Option<i64>]) -> RowChange {
    let operand =
        |it: &Option<i64>| it.map_or(Operand::Absent, |it| Operand::Plain(Param::Int(it)));
    RowChange {
        operation,
        key: vec![operand(&Some(key))],
        values: values.iter().map(operand).collect(),
        moves: values.first().is_some_and(|&new| new != Some(key)),
        checks_foreign_keys: true,
        skips_check_constraints: false,
        time_zone: None,
        logged: None,
        prefers_event: false,
        needs_event: None,
    }
}

/// Applies a row as strictly as a server would. Its values are the key and two columns.
fn apply(
    tables: &mut Tables,
    binding: &TableBinding,
    operation: Operation,
    item: &StatementRow<'_>,
) {
    let key = |operand| (binding.table.clone(), number(operand).unwrap());
    let mut row = match operation {
        Operation::Insert => [DEFAULT; 3],
        _ => tables.remove(&key(&item.key[0])).expect("the row is there"),
    };
    if let [new_key, values @ ..] = &item.values[..] {
        for (cell, value) in row.iter_mut().zip(values) {
            *cell = number(value).unwrap_or(*cell);
        }
        assert_eq!(tables.insert(key(new_key), row), None);
    }
}

#[test]
fn folded_changes_leave_the_same_rows() {
    let dependencies = Dependencies::default();
    let bindings = [
        binding("a", true, dependencies),
        binding("b", false, dependencies),
        binding("b", false, dependencies),
    ];
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let rows = (0..4).flat_map(|key| {
            [
                (("a".into(), key), [0, 0, DEFAULT]),
                (("b".into(), key), [0; 3]),
            ]
        });
        let mut folded: Tables = rows.collect();
        let (mut in_order, mut changes) = (folded.clone(), Vec::new());
        for _ in 0..random.usize(1..60) {
            let binding = &bindings[random.usize(..100) / 48];
            let has = |key| in_order.contains_key(&(binding.table.clone(), key));
            let (key, other) = (random.i64(0..8), random.i64(0..40));
            let [first, second] = [(); 2].map(|()| Some(random.i64(0..50)).filter(|it| *it > 5));
            let change = match (has(key), random.u8(..3)) {
                (false, _) => change(Operation::Insert, key, &[Some(key), first, second]),
                (true, 0) => change(Operation::Delete, key, &[]),
                _ if other < 8 && !has(other) => {
                    change(Operation::Update, key, &[Some(other), first, second])
                }
                _ => change(Operation::Update, key, &[Some(key), first, second]),
            };
            apply(
                &mut in_order,
                binding,
                change.operation,
                &StatementRow::of(&change),
            );
            changes.push((binding, change));
        }
        for step in steps(
            changes.iter().map(|(binding, change)| (*binding, change)),
            seed % 2 == 0,
        ) {
            let keys: foldhash::HashSet<_> = step.items.iter().map(|it| it.key).collect();
            assert_eq!(keys.len(), step.items.len(), "seed {seed}");
            for item in &step.items {
                assert!(item.has_same_columns_as(&step.items[0]), "seed {seed}");
                apply(&mut folded, step.binding, step.operation, item);
            }
        }
        assert_eq!(folded, in_order, "seed {seed}");
    }
}

#[test]
fn only_tables_without_dependencies_are_folded() {
    use Operation::{Delete, Insert, Update};
    let row = [Some(1), Some(2), Some(3)];
    let changes = [
        change(Update, 1, &row),
        change(Delete, 1, &[]),
        change(Insert, 1, &row),
    ];
    let operations = |dependencies| {
        let binding = binding("t", true, dependencies);
        let steps = steps(changes.iter().map(|change| (&binding, change)), false);
        steps.iter().map(|step| step.operation).collect::<Vec<_>>()
    };
    let none = Dependencies::default();
    assert_eq!(operations(none), [Update]);
    for dependencies in [
        Dependencies {
            is_parent: true,
            ..none
        },
        Dependencies {
            is_child: true,
            ..none
        },
        Dependencies {
            has_triggers: true,
            ..none
        },
    ] {
        assert_eq!(operations(dependencies), [Update, Delete, Insert]);
    }
}
