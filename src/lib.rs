//! A MySQL binlog relay: it reads a server's binlog once, keeps it on disk, and gives each
//! consumer its own filtered view.

mod binlog;
mod filter;
mod schema;
mod sql;
