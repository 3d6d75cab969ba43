//! Applies a statement's clauses to a schema, in the order that the server does.
//!
//! DROP, CHANGE and RENAME name columns as they were before the statement; AFTER and new keys name
//! them as they are after it.

use binlog::charset::Charset;
use binlog::columns::ColumnType;
use binlog::session::SessionVars;

use super::table::{ColumnSchema, DataType, Presence, TableSchema, TypeKind, same_name};
use super::{collation, fit, foreign_keys, indexes};
use crate::change::text::charset::decode;
use crate::sql::definition::{
    CharsetChoice, Clauses, ColumnClause, ColumnEdit, ColumnPosition, ColumnRef, DdlError,
    DdlResult, PeriodEdge,
};

/// A column, and what it was called before the statement.
struct ColumnSlot {
    column: ColumnSchema,
    was: Option<String>,
}

struct Alteration<'a> {
    old: &'a TableSchema,
    clauses: &'a Clauses,
    session: &'a SessionVars,
    /// The default for new columns.
    charset: Option<Charset>,
    /// `Some(None)` converts to a database default that is not known.
    conversion: Option<Option<Charset>>,
    /// The collations that go with those two.
    collation: Option<String>,
    converted_collation: Option<String>,
}

/// To create a table, alter an empty one that has its database's character set.
pub(crate) fn altered(
    old: &TableSchema,
    clauses: &Clauses,
    (database_charset, database_collation): (Option<Charset>, Option<String>),
    session: &SessionVars,
) -> DdlResult<TableSchema> {
    let resolve = |choice| match choice {
        CharsetChoice::Named(charset) => Some(charset),
        CharsetChoice::Inherited => database_charset,
    };
    let implied = |choice| match choice {
        CharsetChoice::Named(charset) => collation::default_of(charset, session),
        CharsetChoice::Inherited => database_collation.clone(),
    };
    let converted_collation =
        (clauses.convert_to_collation.clone()).or_else(|| implied(clauses.convert_to?));
    let change = Alteration {
        collation: match (&clauses.collation, clauses.charset, clauses.convert_to) {
            (Some(named), ..) => Some(named.clone()),
            (_, Some(choice), _) => implied(choice),
            (.., Some(_)) => converted_collation.clone(),
            _ => old.collation.clone(),
        },
        converted_collation,
        old,
        clauses,
        session,
        charset: clauses
            .charset
            .or(clauses.convert_to)
            .map_or(old.charset, resolve),
        conversion: clauses.convert_to.map(resolve),
    };
    let mut slots = change.surviving_columns()?;
    change.place_columns(&mut slots)?;
    // A key takes the first column that had or has the name, even one that is dropped and added.
    let new_name = |name: &str| {
        let answers =
            |slot: &&ColumnSlot| same_name(slot.was.as_ref().unwrap_or(&slot.column.name), name);
        slots.iter().find(answers).map(|slot| &slot.column)
    };
    let kept_indexes = indexes::surviving(&old.indexes, clauses, new_name);
    let foreign_keys = foreign_keys::altered(old, clauses, new_name);
    let comment = clauses.comment.clone().or_else(|| old.comment.clone());
    let source = |slot: &ColumnSlot| old.position_of(slot.was.as_ref()?);
    let sources: Vec<_> = slots.iter().map(source).collect();
    let mut table = TableSchema {
        former_names: old.former_names.clone(),
        is_from_query: old.is_from_query,
        columns: slots.into_iter().map(|slot| slot.column).collect(),
        indexes: kept_indexes,
        foreign_keys,
        engine: clauses.engine.clone().or_else(|| old.engine.clone()),
        charset: change.charset,
        collation: change.collation.clone(),
        comment: comment.filter(|comment| !comment.is_empty()),
        ..TableSchema::new(old.name.clone())
    };
    table.trace_inputs(old, &sources, clauses);
    indexes::add(&mut table, clauses)?;
    let was_versioned = old.columns.iter().any(|column| column.period.is_some());
    if clauses.versioning.unwrap_or(was_versioned) {
        add_period(&mut table);
    }
    Ok(table)
}

impl Alteration<'_> {
    /// The old columns that stay, redefined but not yet moved.
    fn surviving_columns(&self) -> DdlResult<Vec<ColumnSlot>> {
        let clauses = self.clauses;
        if let Some(missing) = clauses
            .dropped_columns
            .iter()
            .find(|it| !it.if_exists && !self.had(&it.name))
        {
            return Err(DdlError::NoColumn(missing.name.clone()));
        }
        let mut slots = Vec::new();
        for old in &self.old.columns {
            let is_named = |target: &ColumnRef| same_name(&target.name, &old.name);
            if old.presence == Presence::Period || clauses.dropped_columns.iter().any(is_named) {
                continue;
            }
            let mut column = match clauses
                .columns
                .iter()
                .find(|it| it.replaces.as_ref().is_some_and(is_named))
            {
                Some(clause) => self.redefined(clause, &old.data_type),
                None => self.edited(self.converted(old.clone())),
            };
            column.inherit_names(old);
            slots.push(ColumnSlot {
                column,
                was: Some(old.name.clone()),
            });
        }
        Ok(slots)
    }

    /// Adds the new columns and moves the old ones, clause by clause.
    fn place_columns(&self, slots: &mut Vec<ColumnSlot>) -> DdlResult<()> {
        let called = |slots: &[ColumnSlot], name: &str| {
            slots
                .iter()
                .position(|slot| same_name(&slot.column.name, name))
        };
        for clause in &self.clauses.columns {
            let mut slot = ColumnSlot {
                column: self.edited_if_new(clause),
                was: None,
            };
            if let Some(target) = &clause.replaces {
                let old = slots.iter().position(|it| {
                    it.was
                        .as_ref()
                        .is_some_and(|was| same_name(was, &target.name))
                });
                match (old, called(slots, &clause.name)) {
                    (Some(_), _) if clause.position.is_none() => continue,
                    (Some(old), _) => slot = slots.remove(old),
                    _ if target.if_exists => continue,
                    // MariaDB lets a statement redefine a column that it adds.
                    (None, Some(added)) if slots[added].was.is_none() => drop(slots.remove(added)),
                    _ => return Err(DdlError::NoColumn(target.name.clone())),
                }
            } else if clause.if_not_exists
                && (self.had(&clause.name) || called(slots, &clause.name).is_some())
            {
                continue;
            }
            if called(slots, &clause.name).is_some() {
                return Err(DdlError::DuplicateColumn(clause.name.clone()));
            }
            let index = match &clause.position {
                None => slots.len(),
                Some(ColumnPosition::First) => 0,
                Some(ColumnPosition::After(name)) => {
                    1 + called(slots, name).ok_or_else(|| DdlError::NoColumn(name.clone()))?
                }
            };
            slots.insert(index, slot);
        }
        let mut touched = self.clauses.edited_columns.iter().map(|(target, _)| target);
        match touched
            .find(|it| !it.if_exists && !self.had(&it.name) && called(slots, &it.name).is_none())
        {
            Some(missing) => Err(DdlError::NoColumn(missing.name.clone())),
            None => Ok(()),
        }
    }

    fn is_mysql_8(&self) -> bool {
        !self.session.mariadb && self.session.server_version >= 80_000
    }

    fn had(&self, column: &str) -> bool {
        self.old.position_of(column).is_some()
    }

    /// MariaDB lets a statement set the default of a column that it adds.
    fn edited_if_new(&self, clause: &ColumnClause) -> ColumnSchema {
        let column = self.defined(clause);
        if self.had(&clause.name) {
            column
        } else {
            self.edited(column)
        }
    }

    fn edited(&self, mut column: ColumnSchema) -> ColumnSchema {
        let name = column.name.clone();
        for (_, touch) in self
            .clauses
            .edited_columns
            .iter()
            .filter(|(target, _)| same_name(&target.name, &name))
        {
            match touch {
                ColumnEdit::Rename(name) => column.name.clone_from(name),
                ColumnEdit::Default(default) => column.default.clone_from(default),
                ColumnEdit::Invisible(invisible) => column.presence = presence(*invisible),
            }
        }
        column
    }

    fn defined(&self, clause: &ColumnClause) -> ColumnSchema {
        let mut data_type = clause.data_type.clone();
        if data_type.kind.has_charset() && data_type.charset != Some(Charset::Binary) {
            data_type.charset = self
                .conversion
                .unwrap_or(data_type.charset.or(self.charset));
        }
        self.resolve_size(&mut data_type);
        decode_raw_labels(&mut data_type);
        let implicitly_required = data_type.kind == TypeKind::Timestamp
            && self.session.implicit_timestamps
            && !clause.generated;
        ColumnSchema {
            collation: self.collation_of(clause, &data_type),
            nullable: clause.nullable.unwrap_or(!implicitly_required),
            default: clause.default.clone(),
            auto_increment: clause.auto_increment,
            generated: clause.generated,
            period: clause.period,
            comment: clause.comment.clone(),
            presence: presence(clause.invisible),
            ..ColumnSchema::new(clause.name.clone(), data_type)
        }
    }

    fn collation_of(&self, clause: &ColumnClause, resolved: &DataType) -> Option<String> {
        let is_json = resolved.spelling.eq_ignore_ascii_case("json");
        match clause.data_type.charset {
            _ if !resolved.kind.has_charset() => None,
            _ if self.conversion.is_some() => self.converted_collation.clone(),
            _ if clause.collation.is_some() => clause.collation.clone(),
            _ if clause.is_binary || is_json => Some(format!("{}_bin", resolved.charset?.name())),
            Some(charset) => collation::default_of(charset, self.session),
            None => self.collation.clone(),
        }
    }

    /// Together with CONVERT TO, MySQL 8 sizes a TEXT or BLOB below LONG by the column that it
    /// replaces.
    fn redefined(&self, clause: &ColumnClause, old: &DataType) -> ColumnSchema {
        let mut column = self.defined(clause);
        let new = &mut column.data_type;

        let is_unsized = matches!(new.kind.length_bytes(), Some(1..=3)) && new.length.is_none();
        if self.is_mysql_8() && self.conversion.is_some() && is_unsized {
            let width = |data_type: &DataType| data_type.charset.map_or(1, Charset::width);
            let characters = match fit::storage_of(old) {
                Some(
                    ColumnType::Blob { length_bytes }
                    | ColumnType::Json { length_bytes }
                    | ColumnType::Geometry { length_bytes },
                ) => ((1 << (8 * length_bytes)) - 1) / width(old),
                _ => old.length.unwrap_or(1).into(),
            };
            new.convert_to(smallest_to_hold(characters * width(new), new.kind));
        }
        column
    }

    /// CONVERT TO keeps room for as many characters, so TEXT may become MEDIUMTEXT.
    fn converted(&self, mut column: ColumnSchema) -> ColumnSchema {
        let data_type = &mut column.data_type;
        let is_text = data_type.kind.has_charset() && data_type.charset != Some(Charset::Binary);
        let Some(charset) = self.conversion.filter(|_| is_text) else {
            return column;
        };
        column.collation.clone_from(&self.converted_collation);
        let old = std::mem::replace(&mut data_type.charset, charset);
        if let Some(length_bytes) = data_type.kind.length_bytes() {
            data_type.length = None;
            if old
                .zip(charset)
                .is_some_and(|(old, new)| new.width() > old.width())
            {
                data_type.convert_to(TypeKind::TEXTS[usize::from(length_bytes).min(3)]);
            }
        }
        self.resolve_size(data_type);
        column
    }

    /// `TEXT(n)` and an overlong VARCHAR become the smallest TEXT that holds them.
    fn resolve_size(&self, data_type: &mut DataType) {
        let width = match data_type.charset {
            None if data_type.kind.has_charset() => return,
            charset => charset.map_or(1, Charset::width),
        };
        let bytes = u64::from(data_type.length.unwrap_or(0)) * width;
        let smallest = smallest_to_hold(bytes, data_type.kind);
        let is_sized = data_type
            .length
            .is_some_and(|length| length > 0 || self.is_mysql_8());
        let varchar_max = if self.session.mariadb { 65_532 } else { 65_535 };
        match data_type.kind {
            TypeKind::Text | TypeKind::Blob if is_sized => data_type.kind = smallest,
            TypeKind::Varchar | TypeKind::Varbinary if bytes > varchar_max => {
                data_type.convert_to(smallest);
                data_type.length = None;
            }
            _ => {}
        }
    }
}

/// A server takes a label that is written as bytes to be in the column's character set.
pub(crate) fn decode_raw_labels(data_type: &mut DataType) {
    let Some(charset) = data_type.charset else {
        return;
    };
    let unit_len = match charset {
        Charset::Ucs2 | Charset::Utf16 | Charset::Utf16le => 2,
        Charset::Utf32 => 4,
        _ => 1,
    };
    for (index, mut bytes) in std::mem::take(&mut data_type.raw_labels) {
        let padding = bytes.len().next_multiple_of(unit_len) - bytes.len();
        bytes.splice(..0, vec![0; padding]);
        data_type.labels[index] = match (charset, str::from_utf8(&bytes)) {
            (Charset::Binary, Ok(text)) => text.to_owned(),
            _ => decode(&bytes, charset).trim_end_matches(' ').to_owned(),
        };
    }
}

fn smallest_to_hold(bytes: u64, like: TypeKind) -> TypeKind {
    let kinds = if like.has_charset() {
        TypeKind::TEXTS
    } else {
        TypeKind::BLOBS
    };
    kinds[[0xff, 0xffff, 0xff_ffff].partition_point(|&max| max < bytes)]
}

fn presence(invisible: bool) -> Presence {
    if invisible {
        Presence::Invisible
    } else {
        Presence::Visible
    }
}

/// Gives a system-versioned table its period, unless it declares one. Old versions of a row stay
/// in the table, so the period's end is part of the key.
fn add_period(table: &mut TableSchema) {
    if table.columns.iter().all(|column| column.period.is_none()) {
        for (name, edge) in [
            ("row_start", PeriodEdge::Start),
            ("row_end", PeriodEdge::End),
        ] {
            let data_type = DataType {
                length: Some(6),
                ..DataType::plain(TypeKind::Timestamp)
            };
            table.columns.push(ColumnSchema {
                nullable: false,
                generated: true,
                period: Some(edge),
                presence: Presence::Period,
                ..ColumnSchema::new(name.to_owned(), data_type)
            });
        }
    }
    let end = table
        .columns
        .iter()
        .position(|column| column.period == Some(PeriodEdge::End));
    let key = &mut table.primary_key;
    key.extend(end.filter(|end| !key.is_empty() && !key.contains(end)));
}
