//! Turns a table's rows into keys to set and to delete. No I/O.

use binlog::rows::{Cell, Operation, RowImage};
use cdc::change::Rows;
use cdc::change::format::plain;
use cdc::change::layout::TableLayout;
use jiff::tz::TimeZone;

use super::KeyRule;
use super::batch::KeyBatch;
use super::template::BoundTemplate;

/// The rules for one version of a table.
pub(super) struct TableKeys {
    /// Each template, and whether its keys are set.
    templates: Vec<(BoundTemplate, bool)>,
    /// For each field, what precedes its value in a JSON object.
    names: Vec<Vec<u8>>,
}

impl TableKeys {
    pub(super) fn new(rules: &[&KeyRule], layout: &TableLayout) -> Result<Self, String> {
        let name = |(index, field)| {
            let mut text = vec![if index == 0 { b'{' } else { b',' }];
            plain::put_string(&mut text, &layout.column(field).name);
            text.push(b':');
            text
        };
        let bind = |rule: &&KeyRule| Ok((rule.template.bind(layout)?, rule.is_set));
        Ok(Self {
            templates: rules.iter().map(bind).collect::<Result<_, String>>()?,
            names: layout.fields.iter().enumerate().map(name).collect(),
        })
    }

    /// Deletes each old key, and sets or deletes each new one.
    pub(super) fn write(
        &self,
        rows: Rows<'_>,
        zone: &TimeZone,
        batch: &mut KeyBatch,
    ) -> Result<(), String> {
        for (before, after) in (0..rows.count()).map(|row| rows.images(row)) {
            for (template, is_set) in &self.templates {
                let mut key = |image, is_wanted: bool| {
                    let start = batch.bytes.len();
                    let exists =
                        is_wanted && template.put(&mut batch.bytes, rows.layout, image, before)?;
                    Ok::<_, String>(exists.then_some(start..batch.bytes.len()))
                };
                let old = key(before, rows.operation != Operation::Insert)?;
                let new = key(after, rows.operation != Operation::Delete)?;
                let is_kept = |old: &_| {
                    new.clone()
                        .is_some_and(|new| batch.bytes[new] == batch.bytes[Clone::clone(old)])
                };
                if let Some(old) = old.filter(|it: &std::ops::Range<usize>| !is_kept(it)) {
                    batch.add(old, None);
                }
                if let Some(new) = new {
                    let start = batch.bytes.len();
                    let has_value = *is_set
                        && self.put_row(&mut batch.bytes, rows.layout, (before, after), zone)?;
                    batch.add(new, has_value.then_some(start..batch.bytes.len()));
                }
            }
        }
        Ok(())
    }

    /// Returns false if the row was logged only in part.
    fn put_row(
        &self,
        out: &mut Vec<u8>,
        layout: &TableLayout,
        (before, after): (RowImage<'_>, RowImage<'_>),
        zone: &TimeZone,
    ) -> Result<bool, String> {
        for (field, name) in layout.fields.iter().zip(&self.names) {
            out.extend_from_slice(name);
            match field.latest(before, after) {
                Cell::Bytes(bytes) => (field.codec.decode(bytes))
                    .and_then(|value| {
                        plain::put_json(out, value, &layout.column(field).data_type, zone)
                    })
                    .map_err(|it| it.to_string())?,
                Cell::Null => out.extend_from_slice(b"null"),
                Cell::Absent | Cell::JsonDiffOnly => return Ok(false),
            }
        }
        out.push(b'}');
        Ok(!self.names.is_empty())
    }
}
