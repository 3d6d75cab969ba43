//! MySQL's client and replication protocols, for both ends.

pub mod dump;
pub mod framing;
pub mod handshake;
pub mod packet;
pub mod reply;

/// The first byte of a client's request.
pub mod command {
    pub const QUIT: u8 = 0x01;
    pub const INIT_DB: u8 = 0x02;
    pub const QUERY: u8 = 0x03;
    pub const PING: u8 = 0x0e;
    pub const BINLOG_DUMP: u8 = 0x12;
    pub const REGISTER_REPLICA: u8 = 0x15;
    pub const BINLOG_DUMP_GTID: u8 = 0x1e;
    pub const RESET_CONNECTION: u8 = 0x1f;
}

/// The peer has sent bytes that violate the protocol.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the peer violated the MySQL protocol: {0}")]
pub struct ProtocolError(pub String);

impl From<binlog::DecodeError> for ProtocolError {
    fn from(cause: binlog::DecodeError) -> Self {
        match cause {
            binlog::DecodeError::Truncated => Self("a packet ends before its fields do".into()),
            other => Self(other.to_string()),
        }
    }
}
