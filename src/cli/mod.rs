//! The command line: one file for each command.

mod catch_up;
mod check;
mod completions;
mod cursor_admin;
mod demo;
mod import;
mod logging;
mod match_names;
mod progress;
mod run;
mod schema;
#[cfg(feature = "sql")]
mod seed;
mod snapshot;
mod status;
mod tail;
#[cfg(feature = "sql")]
mod undo;
mod units;
mod verify;

use std::error::Error;
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::Level;

use self::logging::LogFormat;

type Outcome = Result<ExitCode, Box<dyn Error>>;

/// A MySQL binlog relay: one source connection, a log on disk, a filtered view for each consumer.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The format of the log on standard error
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        env = "BINRELAY_LOG_FORMAT",
        display_order = 100,
        help_heading = "Logging"
    )]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Run the relay
    Run(run::Args),
    /// Check the configuration, the sources and the sinks, and say how to fix each problem
    Check(check::Args),
    /// Show the state of a running relay's sources, subscriptions and clients
    Status(status::Args),
    /// Make a running relay read its configuration file and certificates again, as SIGHUP does
    Reload(cursor_admin::RelayArgs),
    /// Copy a subscription's tables again while its changes keep flowing, or pause or cancel that
    Snapshot(snapshot::Args),
    /// Fill an empty server with what a subscription may see, so that it can follow as a replica
    #[cfg(feature = "sql")]
    Seed(seed::Args),
    /// Move the cursor of a sink or a Canal client, whether or not the relay is running
    Seek(cursor_admin::Seek),
    /// Skip the one transaction at which a subscription is stopped
    Step(cursor_admin::CursorArgs),
    /// Remove a cursor that is no longer used, so that retention can remove the files that it
    /// needed
    DropCursor(cursor_admin::CursorArgs),
    /// Clear the marks that a sink has set on tables whose copy may differ from the source
    ClearDrift(cursor_admin::ClearDrift),
    /// Run the relay on a built-in sample source, with no database
    Demo(demo::Args),
    /// Print the changes in binlog files, or on a live server
    Tail(Box<tail::Args>),
    /// Print the SQL that takes changes back, newest first
    #[cfg(feature = "sql")]
    Undo(Box<undo::Args>),
    /// Compare a SQL or Elasticsearch sink's target with the source
    Verify(verify::Args),
    /// Say whether tables pass a filter, and by which pattern
    Match(match_names::Args),
    /// Print the configuration that matches a Canal server's, with its clients' positions
    ImportCanal(import::CanalArgs),
    /// Print the configuration that matches a Debezium connector's, with its stored offset
    ImportDebezium(import::DebeziumArgs),
    /// Show or reload table schemas
    #[command(subcommand)]
    Schema(schema::Args),
    /// Print a script that completes commands and options in a shell
    Completions(completions::Args),
}

/// Runs the command in the process's arguments. Errors exit with 2.
pub fn main() -> ExitCode {
    let Cli {
        command,
        log_format,
    } = Cli::parse();
    let level = if matches!(command, Command::Run(_)) {
        Level::INFO
    } else {
        Level::WARN
    };
    logging::start(level, log_format);
    // Freeing a block this large raises glibc's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD. Otherwise it
    // returns the memory of each batch to the kernel, and the next batch pays for page faults.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(4 << 20)));
    // Libraries that use rustls's default would otherwise have two providers to choose from.
    _ = sinks::tls::provider().install_default();
    let outcome = match command {
        Command::Run(args) => run::run(args),
        Command::Check(args) => check::run(args),
        Command::Completions(args) => completions::run(args),
        Command::Status(args) => status::run(args),
        Command::Reload(relay) => cursor_admin::reload(&relay),
        Command::Snapshot(args) => snapshot::run(args),
        #[cfg(feature = "sql")]
        Command::Seed(args) => seed::run(args),
        Command::Seek(args) => cursor_admin::seek(args),
        Command::Step(args) => cursor_admin::step(args),
        Command::DropCursor(args) => cursor_admin::drop_cursor(args),
        Command::ClearDrift(args) => cursor_admin::clear_drift(args),
        Command::Demo(args) => demo::run(args),
        Command::Tail(args) => tail::run(*args),
        #[cfg(feature = "sql")]
        Command::Undo(args) => undo::run(*args),
        Command::Verify(args) => verify::run(args),
        Command::Match(args) => match_names::run(args),
        Command::ImportCanal(args) => import::canal(args),
        Command::ImportDebezium(args) => import::debezium(args),
        Command::Schema(args) => schema::run(args),
    };
    outcome.unwrap_or_else(|error| {
        match log_format {
            LogFormat::Json => tracing::error!("{error}"),
            LogFormat::Text => {
                let lines: Vec<_> = error.to_string().lines().map(logging::printable).collect();
                _ = writeln!(std::io::stderr(), "error: {}", lines.join("\n  "));
            }
        }
        ExitCode::from(2)
    })
}
