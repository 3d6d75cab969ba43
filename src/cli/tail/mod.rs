//! `binrelay tail`: prints the change stream of binlog files or of a live server.

mod args;
mod files;
mod live;
mod printer;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::Arc;

pub use self::args::Args;
use self::args::Input;
use self::printer::Printer;
use super::Outcome;
use crate::change::Setup;
use crate::change::format::{Encoder, Format};
use crate::filter::{Matcher, TableFilter};
use crate::schema::Schemas;

pub fn run(args: Args) -> Outcome {
    let format = args.format.unwrap_or(match io::stdout().is_terminal() {
        true => Format::Text,
        false => Format::CanalJson,
    });
    let (input, subscription, options) = args.resolve()?;
    let filter = Arc::new(TableFilter::compile(&[subscription.rules])?);
    let setup = Setup {
        tables: [(Matcher::new(filter), 0)].into_iter().collect(),
        rules: subscription.changes,
        needs: format.needs(),
        schemas: Schemas::default(),
        advances_schemas: true,
    };
    let mut printer = Printer::new(Encoder::new(format, options))?;
    let outcome = match input {
        Input::Files(paths) => files::print(&paths, setup, &mut printer),
        Input::Server { source, follows } => live::print(*source, follows, setup, &mut printer),
    };
    // What came before an error is still printed.
    let flushed = printer.flush().map_err(Into::into);
    match outcome.and(flushed) {
        Err(error) if !printer.has_lost_reader() => Err(error),
        _ => Ok(ExitCode::SUCCESS),
    }
}
