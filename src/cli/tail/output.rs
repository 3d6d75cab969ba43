//! What becomes of the changes that a job reads.

use std::error::Error;

use cdc::change::parallel::{EncoderFactory, ParallelStream};

use super::bounds::End;

pub(crate) type Fallible<T = ()> = Result<T, Box<dyn Error>>;

pub(crate) trait ChangeOutput {
    /// Takes the stream's current change.
    fn print(&mut self, stream: &ParallelStream) -> Fallible;

    /// Lets other threads encode a backlog for [`ChangeOutput::print_encoded`].
    fn encoder_factory(&self) -> Option<EncoderFactory> {
        None
    }

    fn print_encoded(&mut self, _: &mut ParallelStream) -> Fallible {
        unreachable!("it has no encoders")
    }

    /// Positions of its own, which the job locates among the files.
    fn bounds(&mut self) -> &mut [End] {
        &mut []
    }

    /// There are no more changes for now.
    fn flush(&mut self) -> Fallible {
        Ok(())
    }

    /// Called last, with the outcome of reading.
    fn finish(&mut self, read: Fallible) -> Fallible;
}

/// An output that was closed, as by `head`, is no failure.
pub(crate) fn ignore_lost_reader(outcome: Fallible) -> Fallible {
    let is_lost = |it: &WriteError| it.0.kind() == std::io::ErrorKind::BrokenPipe;
    outcome.or_else(|error| match error.downcast_ref().is_some_and(is_lost) {
        true => Ok(()),
        false => Err(error),
    })
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write the output: {0}")]
pub(crate) struct WriteError(pub std::io::Error);
