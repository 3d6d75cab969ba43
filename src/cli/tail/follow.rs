//! Prints a change reader's changes, for a relay's log and for the temporary log of a live server.

use std::error::Error;

use cdc::change::ResumeToken;

use super::bounds::End;
use super::output::ChangeOutput;
use crate::feed::{ChangeReader, ChangeStep};
use crate::runtime;
use crate::store::Log;

#[derive(PartialEq, Eq)]
pub(super) enum PrintOutcome {
    /// The end has been reached.
    End,
    /// The reader has nothing more for now.
    Idle,
}

/// Calls `reach` with each position that it passes.
pub(super) async fn print(
    changes: &mut ChangeReader,
    log: &Log,
    end: &mut End,
    mut reach: impl FnMut(ResumeToken) -> Result<(), Box<dyn Error>>,
    printer: &mut dyn ChangeOutput,
) -> Result<PrintOutcome, Box<dyn Error>> {
    loop {
        let advance = changes.advance().await;
        let token = changes.token();
        for end in printer.bounds().iter_mut().chain([&mut *end]) {
            end.locate_in(log, token.at.file)?;
        }
        // What stops the stream beyond the end does not matter to this run.
        if end.is_passed(changes.stream()) {
            return Ok(PrintOutcome::End);
        }
        match advance? {
            ChangeStep::Change => printer.print(changes.stream())?,
            ChangeStep::Encoded => printer.print_encoded(changes.stream_mut())?,
            ChangeStep::Pause => runtime::yield_now().await,
            ChangeStep::Idle => {
                printer.flush()?;
                reach(token)?;
                return Ok(PrintOutcome::Idle);
            }
        }
        reach(token)?;
    }
}
