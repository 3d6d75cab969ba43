//! `binrelay import-canal` and `import-debezium`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use super::Outcome;
use crate::config;

#[derive(clap::Args)]
pub(super) struct CanalArgs {
    /// The directory that holds canal.properties, or the client adapter's application.yml. Stop
    /// Canal first, so that its cursors are final
    #[arg(value_name = "CONF_DIR")]
    directory: PathBuf,
    /// The client adapter's directory. Its sinks then resume from the cursors of CONF_DIR
    #[arg(long, value_name = "ADAPTER_CONF_DIR")]
    adapter: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(super) struct DebeziumArgs {
    /// The JSON that was posted to Kafka Connect, or that GET /connectors/NAME returns
    #[arg(value_name = "CONNECTOR_JSON")]
    connector: PathBuf,
    /// What GET /connectors/NAME/offsets returns, or the offsets topic's records as text. Stop the
    /// connector first, so that its offset is final
    #[arg(long, value_name = "FILE")]
    offsets: Option<PathBuf>,
}

pub(super) fn canal(args: CanalArgs) -> Outcome {
    print(&config::import(&args.directory, args.adapter.as_deref())?)
}

pub(super) fn debezium(args: DebeziumArgs) -> Outcome {
    print(&config::import_debezium(
        &args.connector,
        args.offsets.as_deref(),
    )?)
}

fn print(import: &config::Import) -> Outcome {
    for warning in &import.warnings {
        _ = writeln!(io::stderr(), "warning: {warning}");
    }
    match io::stdout().write_all(import.toml.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
