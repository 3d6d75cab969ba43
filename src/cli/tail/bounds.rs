//! `--start` and `--until`.

use std::sync::Arc;
use std::time::Duration;

use binlog::position::LogOffset;
use cdc::change::StopCondition;
use cdc::change::parallel::ParallelStream;
use cdc::schema::NOW;
use jiff::Timestamp;

use crate::config;
use crate::feed::{SnapshotQueue, StartPosition, precedes};
use crate::store::{Log, LogFile};

/// How far a source's clock may differ from ours, or its events may lag.
const CLOCK_SKEW: Duration = Duration::from_secs(2);

/// A subscription's `start`, `now`, or a time such as `15m ago`.
pub(crate) fn parse(text: &str) -> Result<StartPosition, String> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("now") {
        return Ok(StartPosition::Latest);
    }
    match text.split_at_checked(text.len().saturating_sub(3)) {
        Some((span, ago)) if ago.eq_ignore_ascii_case("ago") => Ok(StartPosition::Time(
            now() - config::duration(span.trim())?.as_secs() as i64,
        )),
        _ if config::duration(text).is_ok() => Err(format!("write it as \"{text} ago\"")),
        _ => (text.parse()).map_err(|error| format!("{error}, or \"15m ago\"")),
    }
}

fn now() -> i64 {
    Timestamp::now().as_second()
}

/// Refuses a time in the future, which would print the changes before it.
pub(crate) fn check_past(start: &StartPosition) -> Result<(), String> {
    match start {
        StartPosition::Time(time) if *time > now() + CLOCK_SKEW.as_secs() as i64 => Err(format!(
            "--start {start} lies in the future; check the time and its zone"
        )),
        _ => Ok(()),
    }
}

/// Refuses a time before which the log has lost, or never had, changes.
pub(crate) fn check_held(start: &StartPosition, log: &Log, holder: &str) -> Result<(), String> {
    let (&StartPosition::Time(time), Some(first)) = (start, log.files().first().cloned()) else {
        return Ok(());
    };
    let begun = i64::from(first.format.event().timestamp());
    let has_gtids = first.format.version.is_mariadb()
        || (log.server())
            .is_some_and(|(_, it)| it.variables.get("gtid_mode").is_some_and(|it| it == "ON"));
    let is_first_ever = first.before.transactions == 0
        && (first.name.ends_with(".000001") || (has_gtids && first.before.gtids.is_empty()));
    let follows_last_removed =
        first.before.timestamp > 0 && i64::from(first.before.timestamp) < time;
    if begun <= time || is_first_ever || follows_last_removed {
        return Ok(());
    }
    Err(format!(
        "--start {start} is before the oldest file of {holder}, {}, which begins at {}, so changes \
         would be missing; start later, or at `earliest`",
        first.name,
        StartPosition::Time(begun)
    ))
}

/// Where printing ends.
pub(crate) struct End {
    /// The option that gave it.
    flag: &'static str,
    given: Option<StartPosition>,
    /// `None` while a position's file has not come.
    until: Option<StopCondition>,
    /// Where the input ends, unless it is followed.
    pub input: Option<LogOffset>,
    /// Set if printing ends with this snapshot.
    pub snapshot: Option<Arc<SnapshotQueue>>,
    /// The last file in which the position's file was looked for.
    searched: Option<u64>,
}

impl End {
    pub(crate) fn new(flag: &'static str, given: Option<StartPosition>) -> Result<Self, String> {
        let until = match &given {
            None | Some(StartPosition::Latest | StartPosition::Position { .. }) => None,
            Some(StartPosition::Time(time)) => Some(StopCondition::Time(*time)),
            Some(StartPosition::After(gtids)) => Some(StopCondition::Executed(gtids.clone())),
            Some(StartPosition::Earliest | StartPosition::AfterEvent { .. }) => {
                return Err(format!(
                    "{flag} takes a position, a GTID set, a time or `now`"
                ));
            }
        };
        Ok(Self {
            flag,
            given,
            until,
            input: None,
            snapshot: None,
            searched: None,
        })
    }

    /// Whether it is the end of the input as that is now.
    pub(crate) fn is_latest(&self) -> bool {
        self.given == Some(StartPosition::Latest)
    }

    pub(crate) fn is_given(&self) -> bool {
        self.given.is_some()
    }

    /// Up to where transactions may be encoded before [`End::is_passed`] has seen them.
    pub(crate) fn known_limit(&self) -> LogOffset {
        let input = self.input.unwrap_or(NOW);
        match (&self.given, &self.until) {
            _ if self.snapshot.is_some() => LogOffset::default(),
            (None | Some(StartPosition::Latest), _) => input,
            (_, Some(StopCondition::Offset(until))) => input.min(*until),
            _ => LogOffset::default(),
        }
    }

    pub(crate) fn has_time(&self) -> bool {
        matches!(self.until, Some(StopCondition::Time(_)))
    }

    /// Whether the clock has passed it, so that no more changes are to be awaited.
    pub(crate) fn is_overdue(&self) -> bool {
        matches!(self.until, Some(StopCondition::Time(time)) if time + (CLOCK_SKEW.as_secs() as i64) < now())
    }

    /// Finds a position among files that are numbered from zero.
    pub(crate) fn locate_among(
        &mut self,
        mut names: impl Iterator<Item = String>,
    ) -> Result<(), String> {
        if let Some(StartPosition::Position { file, offset }) = &self.given {
            let number = (names.position(|name| name == *file)).ok_or_else(|| {
                format!("{} names {file}, which is not among the files", self.flag)
            })?;
            self.until = Some(StopCondition::Offset(LogOffset {
                file: number as u64,
                offset: *offset,
            }));
        }
        Ok(())
    }

    /// Finds a position in a log, at or after the file `from`.
    #[inline]
    pub(crate) fn locate_in(&mut self, log: &Log, from: u64) -> Result<(), String> {
        let (None, Some(StartPosition::Position { file: name, offset })) =
            (&self.until, &self.given)
        else {
            return Ok(());
        };
        if self.searched.replace(from) == Some(from) {
            return Ok(());
        }
        let files = log.files();
        let is_named = |file: &&std::sync::Arc<LogFile>| file.number >= from && file.name == *name;
        match (files.iter().find(is_named), files.last()) {
            (Some(file), _) => self.until = Some(StopCondition::Offset(file.at(*offset))),
            (None, Some(last)) if !precedes(&last.name, name) => {
                return Err(format!(
                    "{} names {name}, which does not come after the start",
                    self.flag
                ));
            }
            _ => {}
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_passed(&self, stream: &ParallelStream) -> bool {
        let mut bounds = self.until.as_ref().into_iter();
        bounds.any(|until| stream.is_beyond(until))
            || (self.input).is_some_and(|end| stream.is_beyond(&StopCondition::Offset(end)))
            || (self.snapshot.as_ref()).is_some_and(|it| {
                stream.current().snapshot_plan().is_empty() && !it.is_copying(stream.token())
            })
    }

    /// Refuses an end that lies behind the default start, since nothing would be printed.
    pub(crate) fn check_ahead(&self, stream: &ParallelStream) -> Result<(), String> {
        let is_behind = match &self.until {
            Some(StopCondition::Time(time)) => *time <= now(),
            until => until.as_ref().is_some_and(|until| stream.is_beyond(until)),
        };
        match &self.given {
            Some(given) if is_behind => Err(format!(
                "--until {given} has passed, and the default start is now; add a --start, such as \
                 \"1h ago\" or earliest"
            )),
            _ => Ok(()),
        }
    }

    /// Warns if the input has ended before the position or GTID set that was asked for.
    pub(crate) fn warn_if_short(&self, stream: &ParallelStream) {
        if let Some(given @ (StartPosition::Position { .. } | StartPosition::After(_))) =
            &self.given
            && !self.until.as_ref().is_some_and(|it| stream.is_beyond(it))
        {
            tracing::warn!("the input ends before --until {given}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_time_may_be_spelled_in_several_ways() {
        for text in ["90m ago", " 90 minutes AGO ", "1h30m ago", "1.5hago"] {
            let (earliest, parsed) = (now() - 5400, parse(text));
            let expected = earliest..=now() - 5400;
            assert!(
                matches!(parsed, Ok(StartPosition::Time(it)) if expected.contains(&it)),
                "{text}"
            );
        }
        for bad in ["ago", "15 ago", "15M ago", "-5m ago", "15m", "é", "éé"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
