//! Loads rows with COPY, which costs PostgreSQL a fraction of what INSERT does.

use bytes::{Bytes, BytesMut};
use futures_util::SinkExt;

use super::{Postgres, put_text};
use crate::sql::binding::TableBinding;
use crate::sql::target::TargetError;
use crate::sql::text::{Operand, Param};

const MESSAGE_LEN: usize = 128 << 10;

/// Whether COPY can take a row with these values.
pub(in crate::sql) fn can_copy<'v>(mut values: impl Iterator<Item = &'v Operand>) -> bool {
    values.all(|it| matches!(it, Operand::Plain(_)))
}

impl Postgres {
    /// Each row has a value for each of the binding's columns, and passes [`can_copy`].
    pub(in crate::sql) async fn copy<'v>(
        &mut self,
        binding: &TableBinding,
        rows: impl Iterator<Item = impl Iterator<Item = &'v Operand>>,
    ) -> Result<(), TargetError> {
        let columns = Vec::from_iter(binding.columns.iter().map(|it| &*it.name)).join(",");
        let statement =
            (self.prepare(&format!("COPY {} ({columns}) FROM STDIN", binding.table))).await?;
        let mut sink = std::pin::pin!(self.client.copy_in::<_, Bytes>(&statement).await?);
        let mut message = BytesMut::with_capacity(2 * MESSAGE_LEN);
        for row in rows {
            put_row(&mut message, row);
            if message.len() >= MESSAGE_LEN {
                sink.send(message.split().freeze()).await?;
                message.reserve(2 * MESSAGE_LEN);
            }
        }
        sink.send(message.freeze()).await?;
        Ok(sink.finish().await.map(drop)?)
    }
}

fn put_row<'v>(out: &mut BytesMut, values: impl Iterator<Item = &'v Operand>) {
    for (place, value) in values.enumerate() {
        if place > 0 {
            out.extend_from_slice(b"\t");
        }
        match value {
            Operand::Plain(Param::Bytes(text)) => put_escaped(out, text),
            Operand::Plain(Param::Shared(text)) => put_escaped(out, text),
            Operand::Plain(number) if *number != Param::Null => put_text(out, number),
            _ => out.extend_from_slice(br"\N"),
        }
    }
    out.extend_from_slice(b"\n");
}

fn put_escaped(out: &mut BytesMut, text: &[u8]) {
    let is_special = |byte: &u8| *byte == b'\\' || (b'\t'..=b'\r').contains(byte);
    // Without an early exit, the compiler vectorises the test.
    if !text.iter().fold(false, |any, it| any | is_special(it)) {
        return out.extend_from_slice(text);
    }
    for piece in text.split_inclusive(is_special) {
        match piece.split_last().filter(|(last, _)| is_special(last)) {
            Some((&last, plain)) => {
                let letter = if last == b'\\' {
                    last
                } else {
                    b"tnvfr"[usize::from(last - b'\t')]
                };
                out.extend_from_slice(plain);
                out.extend_from_slice(&[b'\\', letter]);
            }
            None => out.extend_from_slice(piece),
        }
    }
}
