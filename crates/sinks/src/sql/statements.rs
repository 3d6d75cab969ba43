//! Builds INSERT, UPDATE and DELETE statements for one or more rows. No I/O.

use binlog::rows::Operation;

use super::binding::{BoundColumn, TableBinding};
use super::events::{EventTable, LoggedRow};
use super::fold::StatementRow;
use super::settings::SqlDialect;
use super::text::{Affixes, Operand, Param, Sql};

/// Row counts are powers of four up to this, so that few statements need to be prepared.
const ROWS_MAX: usize = 256;
const PARAMS_MAX: usize = 8192;
/// Well below the smallest default of `max_allowed_packet`.
const LEN_MAX: usize = 1 << 20;
/// mysql_async pools 128 buffers, and each grows to the longest statement text.
const EVENTS_LEN_MAX: usize = 256 << 10;

/// How many of `items` go into the next statement. At least one.
pub(crate) fn next_count(
    binding: &TableBinding,
    operation: Operation,
    items: &[StatementRow<'_>],
) -> usize {
    if items[0].logged.is_some() {
        return event_count(binding, items.iter().map_while(|it| it.logged));
    }
    let is_shared = operation != Operation::Update
        || binding.flavor == SqlDialect::Postgres
        || (binding.can_upsert && items[0].is_whole());
    let width = items[0].values.len() + items[0].key.len();
    let mut len = 0;
    let fits = |item: &&StatementRow<'_>| {
        let operands = item.values.iter().copied().chain(item.key);
        len += operands.map(Operand::size).sum::<usize>();
        is_shared && len <= LEN_MAX
    };
    let rows_max = ROWS_MAX.min(PARAMS_MAX / width.max(1));
    let count = items.iter().take(rows_max).take_while(fits).count();
    1 << (count.max(1).ilog2() & !1)
}

/// How many of `rows` go into the next BINLOG statement. At least one.
pub(super) fn event_count<'r>(
    binding: &TableBinding,
    rows: impl Iterator<Item = &'r LoggedRow>,
) -> usize {
    let (overhead, mut len) = (binding.events.as_ref().map_or(0, EventTable::overhead), 0);
    let fits = |row: &&LoggedRow| {
        len += row.size() + overhead;
        len <= EVENTS_LEN_MAX
    };
    rows.take_while(fits).count().max(1)
}

/// Returns `None` for an update that sets no target column. Several items require a unique key.
pub(super) fn of<'r>(
    binding: &TableBinding,
    operation: Operation,
    items: &[StatementRow<'r>],
) -> Option<Sql<'r>> {
    let mut sql = Sql::new(binding.flavor);
    let is_set = |&index: &usize| {
        let column = &binding.columns[index];
        // PostgreSQL refuses to set an identity column, even to its current value.
        let is_kept = operation == Operation::Update
            && binding.flavor == SqlDialect::Postgres
            && binding.has_key
            && !items[0].moves
            && binding
                .lookup_columns
                .iter()
                .any(|it| it.field == column.field);
        !items[0].values[index].is_absent() && !is_kept && !column.is_generated
    };
    let set: Vec<_> = (0..items[0].values.len()).filter(is_set).collect();
    match (operation, items, binding.flavor) {
        // A partial image leaves the rest of a sequence's row unchanged.
        (Operation::Insert, [.., item], _) if binding.is_sequence && !item.is_whole() => {
            sql.put("INSERT INTO ").put(&binding.table).put(" SELECT ");
            sql.list(
                ",",
                binding.columns.iter().zip(&item.values),
                |sql, (column, value)| match value {
                    Operand::Absent => _ = sql.put(&column.name),
                    _ => store(sql, column, value),
                },
            );
            sql.put(" FROM ").put(&binding.table);
        }
        (Operation::Insert, ..) => insert(&mut sql, binding, &set, items),
        (Operation::Update, ..) if set.is_empty() => return None,
        (Operation::Update, [item], _) => {
            sql.put("UPDATE ").put(&binding.table).put(" SET ");
            sql.list(",", set, |sql, index| {
                let column = &binding.columns[index];
                store(sql.put(&column.name).put("="), column, item.values[index]);
            });
            for (column, value) in binding.columns.iter().zip(&item.values) {
                if column.updates_itself && value.is_absent() {
                    sql.put(",").put(&column.name).put("=").put(&column.name);
                }
            }
            find_one(&mut sql, binding, item.key);
        }
        (Operation::Update, _, SqlDialect::MySql) => upsert(&mut sql, binding, &set, items),
        (Operation::Update, _, SqlDialect::Postgres) => {
            sql.put("UPDATE ").put(&binding.table).put(" t SET ");
            sql.list(",", set.iter().enumerate(), |sql, (place, &index)| {
                let number = binding.lookup_columns.len() + place + 1;
                sql.put(&binding.columns[index].name)
                    .put(&format!("=v.column{number}"));
            });
            join_values(sql.put(" FROM "), binding, &set, items);
        }
        (Operation::Delete, [item], _) => {
            find_one(
                sql.put("DELETE FROM ").put(&binding.table),
                binding,
                item.key,
            );
        }
        (Operation::Delete, _, SqlDialect::MySql) => {
            find_many(sql.put("DELETE"), binding, items);
        }
        (Operation::Delete, _, SqlDialect::Postgres) => {
            sql.put("DELETE FROM ").put(&binding.table).put(" t USING ");
            join_values(&mut sql, binding, &[], items);
        }
    }
    Some(sql)
}

/// Makes an INSERT of whole rows replace those that have their keys.
pub(super) fn replace_existing(sql: &mut Sql<'_>, binding: &TableBinding) {
    let written = binding.columns.iter().filter(|it| !it.is_generated);
    if binding.flavor == SqlDialect::MySql {
        sql.put(" ON DUPLICATE KEY UPDATE ")
            .list(",", written, |sql, it| {
                sql.put(&it.name).put("=VALUES(").put(&it.name).put(")");
            });
        return;
    }
    let key = &binding.lookup_columns;
    sql.put(" ON CONFLICT (")
        .list(",", key, |sql, it| _ = sql.put(&it.name));
    // PostgreSQL refuses to set an identity column.
    let others =
        Vec::from_iter(written.filter(|it| !key.iter().any(|part| part.field == it.field)));
    sql.put(if others.is_empty() {
        ") DO NOTHING"
    } else {
        ") DO UPDATE SET "
    });
    sql.list(",", others, |sql, it| {
        _ = sql.put(&it.name).put("=EXCLUDED.").put(&it.name)
    });
}

/// Selects the rows that have one of the unique values of `values`, a whole row.
pub(super) fn conflicts<'r>(sql: &mut Sql<'r>, binding: &TableBinding, values: &[&'r Operand]) {
    let is_known = |&it: &usize| {
        values.get(it).is_some_and(|it| {
            it.is_simple() && !it.is_absent() && **it != Operand::Plain(Param::Null)
        })
    };
    sql.put("(FALSE");
    for key in binding
        .unique_keys
        .iter()
        .filter(|key| key.iter().all(is_known))
    {
        sql.put(" OR ").list(" AND ", key, |sql, &it| {
            condition(sql, &binding.columns[it], values[it], false)
        });
    }
    sql.put(")");
}

/// Deletes the rows that are marked as deleted and have a key or a unique value of `items`. `None`
/// if the statement for `items` cannot meet such a row.
pub(super) fn purge_marked<'r>(
    binding: &TableBinding,
    operation: Operation,
    items: &[StatementRow<'r>],
) -> Option<Sql<'r>> {
    let (mark, mut sql) = (binding.deletion_mark.as_ref()?, Sql::new(binding.flavor));
    let takes_key = binding.has_key && (operation == Operation::Insert || items[0].moves);
    if operation == Operation::Delete || !(takes_key || binding.has_other_unique_keys) {
        return None;
    }
    sql.put(&format!(
        "DELETE FROM {} WHERE {mark}='1' AND (",
        binding.table
    ));
    sql.list(" OR ", items, |sql, item| {
        conflicts(sql, binding, &item.values);
        if takes_key && (item.moves || !binding.is_key_unique) {
            sql.put(" OR TRUE");
            for (column, value) in key_after(binding, item) {
                condition(sql.put(" AND "), column, value, false);
            }
        }
    });
    sql.put(")");
    Some(sql)
}

/// The key of `item`'s row after the change.
pub(super) fn new_key(binding: &TableBinding, item: &StatementRow<'_>) -> Vec<Operand> {
    let part = |(lookup_column, before): (&BoundColumn, &Operand)| {
        let mut values = binding.columns.iter().zip(item.values.iter().copied());
        let set = values
            .find(|(column, value)| column.field == lookup_column.field && !value.is_absent());
        set.map_or(before, |(_, value)| value).clone()
    };
    binding
        .lookup_columns
        .iter()
        .zip(item.key)
        .map(part)
        .collect()
}

/// Counts how many of an upsert's rows exist. For a missing row, the upsert could instead update a
/// row that matches another unique key.
pub(super) fn count<'r>(binding: &TableBinding, items: &[StatementRow<'r>]) -> Sql<'r> {
    let mut sql = Sql::new(binding.flavor);
    find_many(sql.put("SELECT COUNT(*)"), binding, items);
    sql
}

/// Counts the rows whose values match `items`, in the generated columns or in the others.
pub(crate) fn count_stored<'r>(
    binding: &TableBinding,
    items: &[StatementRow<'r>],
    generated: bool,
) -> Sql<'r> {
    let mut sql = Sql::new(binding.flavor);
    sql.put("SELECT COUNT(*) FROM ")
        .put(&binding.table)
        .put(" WHERE ");
    sql.list(" OR ", items, |sql, item| {
        let is_checked = |(column, value): &(&BoundColumn, &Operand)| {
            column.is_generated == generated
                && !matches!(value, Operand::Absent | Operand::Edited(_))
        };
        let values = binding.columns.iter().zip(item.values.iter().copied());
        sql.put("TRUE");
        for (column, value) in key_after(binding, item) {
            condition(sql.put(" AND "), column, value, !binding.has_key);
        }
        // Without a key, the other columns are already compared above, and MySQL 5.7 mishandles a
        // repeated SET condition.
        for (column, value) in values
            .filter(is_checked)
            .filter(|_| generated || binding.has_key)
        {
            condition(sql.put(" AND "), column, value, true);
        }
    });
    sql
}

/// Selects the stored generated columns that `item` omits together with all their inputs, from its
/// row before or after the change. `None` if there are none.
pub(crate) fn select_preserved<'r>(
    binding: &TableBinding,
    item: &StatementRow<'r>,
    is_after: bool,
) -> Option<Sql<'r>> {
    if !binding.lacks_generated(item.values.iter().copied()) {
        return None;
    }
    let absent = || {
        binding
            .columns
            .iter()
            .zip(&item.values)
            .filter(|(_, value)| value.is_absent())
    };
    let is_untouched = |name: &String| {
        let index = binding.source.position_of(name);
        absent().any(|(column, _)| Some(column.field.index) == index && !column.is_generated)
    };
    let is_kept = |column: &&BoundColumn| {
        let inputs = &binding.source.columns[column.field.index].inputs;
        column.is_generated
            && inputs
                .as_ref()
                .is_some_and(|it| it.iter().all(is_untouched))
    };
    let mut preserved = absent()
        .map(|(column, _)| column)
        .filter(is_kept)
        .peekable();
    preserved.peek()?;
    let mut sql = Sql::new(binding.flavor);
    sql.put("SELECT ").list(",", preserved, |sql, column| {
        sql.put("HEX(CAST(").put(&column.name).put(" AS BINARY))");
    });
    sql.put(" FROM ").put(&binding.table).put(" WHERE ");
    match is_after {
        true => {
            _ = sql.list(" AND ", key_after(binding, item), |sql, (column, value)| {
                condition(sql, column, value, !binding.has_key)
            })
        }
        false => conditions(&mut sql, binding, item.key),
    }
    sql.put(" LIMIT 1");
    Some(sql)
}

/// Makes the target recompute the generated columns of `item`'s row, whatever the time zone.
/// MariaDB skips an update that changes no other column, so there the row `is_replaced`.
pub(crate) fn touch<'r>(
    binding: &TableBinding,
    item: &StatementRow<'r>,
    is_replaced: bool,
) -> Sql<'r> {
    let (mut sql, table) = (Sql::new(binding.flavor), &binding.table);
    let written = binding.columns.iter().filter(|it| !it.is_generated);
    if is_replaced {
        let names = Vec::from_iter(written.map(|it| it.name.as_str())).join(",");
        sql.put(&format!(
            "REPLACE INTO {table} ({names}) SELECT {names} FROM {table}"
        ));
    } else {
        sql.put("UPDATE ").put(table).put(" SET ");
        sql.list(",", written, |sql, it| {
            _ = sql.put(&it.name).put("=").put(&it.name)
        });
    }
    sql.put(" WHERE TRUE");
    for (column, value) in key_after(binding, item) {
        sql.put(" AND ");
        if column.syntax.is_instant() && *value != Operand::Plain(Param::Null) {
            let micros = Affixes::new("COALESCE(TIMESTAMPDIFF(MICROSECOND,'1970-01-01',", "),0)");
            sql.put("UNIX_TIMESTAMP(")
                .put(&column.name)
                .put(")*1000000=")
                .operand(&micros, value);
        } else {
            condition(&mut sql, column, value, !binding.has_key);
        }
    }
    sql
}

/// The known lookup values of the row after `item` is applied.
fn key_after<'b, 'r>(
    binding: &'b TableBinding,
    item: &StatementRow<'r>,
) -> Vec<(&'b BoundColumn, &'r Operand)> {
    let part = |(place, lookup_column): (usize, &'b BoundColumn)| {
        let mut values = binding.columns.iter().zip(item.values.iter().copied());
        let set = values
            .find(|(column, value)| column.field == lookup_column.field && !value.is_absent());
        let value = set.map(|(_, value)| value).or(item.key.get(place))?;
        (!matches!(value, Operand::Absent | Operand::Edited(_))).then_some((lookup_column, value))
    };
    binding
        .lookup_columns
        .iter()
        .enumerate()
        .filter_map(part)
        .collect()
}

fn find_many<'r>(sql: &mut Sql<'r>, binding: &TableBinding, items: &[StatementRow<'r>]) {
    sql.put(" FROM ").put(&binding.table).put(" WHERE ");
    sql.list(" OR ", items, |sql, item| {
        conditions(sql, binding, item.key)
    });
}

fn store<'r>(sql: &mut Sql<'r>, column: &BoundColumn, value: &'r Operand) {
    sql.invalid_enums += u16::from(matches!(value, Operand::InvalidEnum(_)));
    sql.operand(&column.syntax.store, value);
}

fn insert<'r>(
    sql: &mut Sql<'r>,
    binding: &TableBinding,
    set: &[usize],
    items: &[StatementRow<'r>],
) {
    sql.put("INSERT INTO ").put(&binding.table).put(" (");
    let first = set.is_empty().then_some(&0);
    sql.list(",", set.iter().chain(first), |sql, &index| {
        sql.put(&binding.columns[index].name);
    });
    sql.put(match binding.flavor {
        SqlDialect::MySql => ") VALUES ",
        SqlDialect::Postgres => ") OVERRIDING SYSTEM VALUE VALUES ",
    });
    sql.list(",", items, |sql, item| {
        sql.put(if set.is_empty() { "(DEFAULT" } else { "(" });
        sql.list(",", set, |sql, &index| {
            store(sql, &binding.columns[index], item.values[index])
        });
        sql.put(")");
    });
}

/// The only fast way in MySQL to update many rows to different values. The reply shows whether
/// every row existed.
fn upsert<'r>(
    sql: &mut Sql<'r>,
    binding: &TableBinding,
    set: &[usize],
    items: &[StatementRow<'r>],
) {
    insert(sql, binding, set, items);
    sql.upserts = Some(items.len() as u64);
    sql.put(" ON DUPLICATE KEY UPDATE ")
        .list(",", set, |sql, &index| {
            let name = &binding.columns[index].name;
            sql.put(name).put("=VALUES(").put(name).put(")");
        });
}

/// Writes a PostgreSQL VALUES list `v` of keys and values, joined to the table `t`.
fn join_values<'r>(
    sql: &mut Sql<'r>,
    binding: &TableBinding,
    set: &[usize],
    items: &[StatementRow<'r>],
) {
    sql.put("(VALUES ").list(",", items, |sql, item| {
        let values = set
            .iter()
            .map(|&index| (&binding.columns[index], item.values[index]));
        let pairs = binding.lookup_columns.iter().zip(item.key).chain(values);
        sql.put("(")
            .list(",", pairs, |sql, (column, value)| store(sql, column, value))
            .put(")");
    });
    sql.put(") v WHERE ");
    sql.list(
        " AND ",
        binding.lookup_columns.iter().enumerate(),
        |sql, (place, column)| {
            sql.put("t.")
                .put(&column.name)
                .put(&format!("=v.column{}", place + 1));
        },
    );
}

/// Without a key there may be several equal rows, and the change applies to only one.
fn find_one<'r>(sql: &mut Sql<'r>, binding: &TableBinding, key: &'r [Operand]) {
    sql.put(" WHERE ");
    if binding.has_key {
        return conditions(sql, binding, key);
    }
    match binding.flavor {
        SqlDialect::MySql => {
            conditions(sql, binding, key);
            sql.put(" LIMIT 1");
        }
        SqlDialect::Postgres => {
            sql.put("(tableoid,ctid)=(SELECT tableoid,ctid FROM ");
            conditions(sql.put(&binding.table).put(" WHERE "), binding, key);
            sql.put(" LIMIT 1)");
        }
    }
}

pub(super) fn conditions<'r>(sql: &mut Sql<'r>, binding: &TableBinding, key: &'r [Operand]) {
    let known = (binding.lookup_columns.iter().zip(key)).filter(|(_, value)| !value.is_absent());
    sql.list(" AND ", known, |sql, (column, value)| {
        condition(sql, column, value, !binding.has_key)
    });
}

/// With `is_exact`, values that are equal only under the collation do not match.
fn condition<'r>(sql: &mut Sql<'r>, column: &BoundColumn, value: &'r Operand, is_exact: bool) {
    if *value == Operand::Plain(Param::Null) {
        sql.put(&column.name).put(" IS NULL");
        return;
    }
    let (equal, exact) = (column.syntax.equal.as_ref(), column.syntax.exact.as_ref());
    let exact = exact.filter(|_| is_exact || equal.is_none());
    if let Some(affixes) = equal {
        sql.put(&column.name).put("=").operand(affixes, value);
        sql.put(if exact.is_some() { " AND " } else { "" });
    }
    if let Some((column_affixes, affixes)) = exact {
        sql.put(&column_affixes.0)
            .put(&column.name)
            .put(&column_affixes.1);
        sql.put("=").operand(affixes, value);
    }
}
