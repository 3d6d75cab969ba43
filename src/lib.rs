//! A MySQL binlog relay: it reads a server's binlog once, keeps it on disk, and gives each
//! consumer its own filtered view.

mod filter;
mod sql;
