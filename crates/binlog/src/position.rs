//! Positions in a sequence of binlog files.

use serde::{Deserialize, Serialize};

/// A position in a sequence of binlog files. The caller numbers the files in order, since their
/// names may repeat or change after a failover.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogOffset {
    /// The file's number.
    pub file: u64,
    /// The offset in that file.
    pub offset: u64,
}

impl LogOffset {
    /// One byte on: the first position at which the statement that starts here has taken effect.
    pub fn just_after(self) -> Self {
        Self {
            offset: self.offset + 1,
            ..self
        }
    }
}
