//! Finds where transactions start and end.

use super::Malformed;
use super::batch::Marks;
use super::event::{Event, Kind};
use super::gtid_event::MariaGtidEvent;
use super::query::{Control, Query};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Between,
    /// Started without BEGIN so far: the next statement is all of it.
    Single,
    /// After BEGIN: only a commit, a rollback or a prepare ends it.
    Open,
}

impl Phase {
    /// Moves past `event` and says whether it starts or ends a transaction.
    ///
    /// An event that starts a transaction inside another one leaves the first without an end.
    #[inline]
    pub fn advance(&mut self, event: Event<'_>, ends_statement: bool) -> Result<Marks, Malformed> {
        let kind = event.kind();
        if kind.is_file_event() {
            *self = Self::Between;
            return Ok(Marks::OUTSIDE);
        }
        let starts = *self == Self::Between || kind.is_gtid();
        let within = if starts { Self::Single } else { *self };
        let last_unless_open = if within == Self::Open {
            Self::Open
        } else {
            Self::Between
        };
        *self = match kind {
            Kind::XID | Kind::XA_PREPARE => Self::Between,
            Kind::MARIADB_GTID if !MariaGtidEvent::parse(event)?.is_standalone() => Self::Open,
            Kind::QUERY => match Query::parse(event)?.control() {
                Some(Control::Begin | Control::XaStart(_)) => Self::Open,
                Some(Control::Commit | Control::Rollback) => Self::Between,
                _ => last_unless_open,
            },
            Kind::TRANSACTION_PAYLOAD | Kind::COMPRESSED_QUERY | Kind::EXECUTE_LOAD_QUERY => {
                last_unless_open
            }
            _ if ends_statement => last_unless_open,
            _ if starts && !opens_transaction(kind) => return Ok(Marks::OUTSIDE),
            Kind::INCIDENT => last_unless_open,
            _ => within,
        };
        Ok(Marks::within(
            starts,
            *self == Self::Between,
            ends_statement,
        ))
    }
}

fn opens_transaction(kind: Kind) -> bool {
    kind.is_gtid()
        || kind.is_statement_context()
        || kind.is_statement_text()
        || kind.is_rows()
        || kind == Kind::TABLE_MAP
}
