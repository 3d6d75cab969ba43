//! The command line: one file for each command.

mod demo;
mod import_canal;
mod logging;
mod match_names;
mod run;
mod schema;
mod tail;

use std::error::Error;
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::Level;

type Outcome = Result<ExitCode, Box<dyn Error>>;

/// A MySQL binlog relay: one source connection, a log on disk, a filtered view for each consumer.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the relay
    Run(run::Args),
    /// Run the relay on a built-in sample source, with no database
    Demo(demo::Args),
    /// Print the changes in binlog files, or on a live server
    Tail(Box<tail::Args>),
    /// Say whether tables pass a filter, and by which pattern
    Match(match_names::Args),
    /// Print the configuration that matches a Canal server's, with its clients' positions
    ImportCanal(import_canal::Args),
    /// Show or reload the definitions of tables
    #[command(subcommand)]
    Schema(schema::Args),
}

/// Runs the command in the process's arguments. Errors exit with 2.
pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    let level = if matches!(command, Command::Run(_)) {
        Level::INFO
    } else {
        Level::WARN
    };
    logging::start(level);
    let outcome = match command {
        Command::Run(args) => run::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Tail(args) => tail::run(*args),
        Command::Match(args) => match_names::run(args),
        Command::ImportCanal(args) => import_canal::run(args),
        Command::Schema(args) => schema::run(args),
    };
    outcome.unwrap_or_else(|error| {
        let lines: Vec<_> = error.to_string().lines().map(logging::printable).collect();
        _ = writeln!(std::io::stderr(), "error: {}", lines.join("\n  "));
        ExitCode::from(2)
    })
}
