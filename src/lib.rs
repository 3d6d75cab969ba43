//! A MySQL binlog relay: it reads a server's binlog once, keeps it on disk, and gives each
//! consumer its own filtered view.
//!
//! The product is the `binrelay` command; the library's interface is [`main`].

mod binlog;
mod change;
mod cli;
mod client;
mod config;
mod feed;
mod filter;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod limits;
#[doc(hidden)]
pub mod measured;
mod protocol;
mod relay;
mod runtime;
mod schema;
mod serve;
mod sink;
mod source;
mod sql;
mod store;

pub use cli::main;
