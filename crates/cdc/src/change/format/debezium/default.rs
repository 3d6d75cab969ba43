//! A column's DEFAULT, for its schema.

use binlog::rows::CellSize;
use binlog::value::{ColumnCodec, Value};
use serde_json::Value as Json;

use super::value::{FieldEncoder, ValueForm};
use crate::change::layout::TableLayout;
use crate::filter::rows::constant;
use crate::schema::table::DefaultValue;
use crate::snapshot::cell;

/// What Debezium puts in place of CURRENT_TIMESTAMP.
const EPOCH: &str = "1970-01-01 00:00:00";

/// As a payload would hold it. `None` unless it is a constant other than NULL or a zero date.
pub(super) fn default_of(layout: &TableLayout, encoder: &FieldEncoder) -> Option<Json> {
    let (column, codec) = (layout.column(&encoder.field), encoder.field.codec);
    let size = *layout.cell_sizes.get(encoder.field.index)?;
    let of_text = |text: &str| match (size, codec) {
        // Unlike a mask's constant, a default may have a fraction of a second.
        (
            CellSize::Fixed(len),
            ColumnCodec::Time(_) | ColumnCodec::Datetime(_) | ColumnCodec::Timestamp(_),
        ) if text.contains('.') => {
            let mut bytes = Vec::new();
            cell::put_fixed(&mut bytes, codec, len, text.as_bytes()).map(|()| bytes)
        }
        _ => constant::cell(text, &column.data_type, (size, codec)),
    };
    let bytes = match (column.default.as_ref()?, codec) {
        (DefaultValue::Now, ColumnCodec::Timestamp(_)) => {
            return (!column.nullable).then(|| "1970-01-01T00:00:00Z".into());
        }
        (DefaultValue::Now, _) => of_text(EPOCH)?,
        (DefaultValue::Literal(text), _) => of_text(text)?,
        (DefaultValue::Bytes(bytes), ColumnCodec::Bytes { .. } | ColumnCodec::Text(_)) => {
            bytes.clone()
        }
        (DefaultValue::Bytes(bytes), _) if bytes.len() <= 8 => of_text(
            &bytes
                .iter()
                .fold(0, |all, &it| all << 8 | u64::from(it))
                .to_string(),
        )?,
        _ => return None,
    };
    let mut text = Vec::new();
    encoder.put_value(&mut text, &bytes).ok()?;
    let fits = match codec.decode(&bytes).ok()? {
        Value::UInt(number) => encoder.form != ValueForm::Plain || i64::try_from(number).is_ok(),
        _ => true,
    };
    serde_json::from_slice(&text)
        .ok()
        .filter(|it: &Json| fits && !it.is_null() && !it.is_object())
}
