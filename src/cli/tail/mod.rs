//! `binrelay tail`: prints the change stream of binlog files or of a live server.

mod args;
mod files;
mod printer;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

pub use self::args::Args;
use self::printer::Printer;
use super::Outcome;
use crate::change::format::{Encoder, Format};

pub fn run(args: Args) -> Outcome {
    let format = args.format.unwrap_or(match io::stdout().is_terminal() {
        true => Format::Text,
        false => Format::CanalJson,
    });
    let setup = args.setup(format)?;
    let mut printer = Printer::new(Encoder::new(format, args.format_options()))?;
    let outcome = files::print(&args.inputs, setup, &mut printer);
    // What came before an error is still printed.
    let flushed = printer.flush().map_err(Into::into);
    match outcome.and(flushed) {
        Err(error) if !printer.has_lost_reader() => Err(error),
        _ => Ok(ExitCode::SUCCESS),
    }
}
