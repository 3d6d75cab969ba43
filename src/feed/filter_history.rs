//! Which version of a subscription's filter each replica was served, and from where.
//!
//! An edited filter applies to everything sent afterwards, with two exceptions. A replica cut off
//! inside a transaction resumes by counting what it received, so that transaction is finished under
//! the filter that began it. And an XA COMMIT must be treated as its prepare was.

use std::collections::BTreeMap;

use binlog::position::LogOffset;
use cdc::change::rules::ChangeRules;
use cdc::filter::TableRules;
use cdc::filter::columns::RuleText;
use serde::{Deserialize, Serialize};

/// Beyond these, the oldest are forgotten.
const REPLICAS_MAX: usize = 4096;
const SPANS_MAX: usize = 16;

/// What a replica's request shows of the first transaction that it asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ResumePoint {
    /// It has none of it, or discards what it has.
    AtStart,
    Inside,
    /// MariaDB by GTID asks for all of it, and then skips as many events as it has.
    Unknown,
}

/// All that decides which events a replica is sent.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplicaRules {
    #[serde(flatten)]
    pub tables: TableRules,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<RuleText>,
}

impl ReplicaRules {
    pub(crate) fn new(tables: &TableRules, changes: &ChangeRules) -> Self {
        Self {
            tables: tables.clone(),
            columns: changes.columns.texts(),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct FilterHistory {
    /// The last is the current one. Earlier ones stay while a replica's spans name them.
    versions: Vec<FilterVersion>,
    /// By server id.
    replicas: BTreeMap<u32, ReplicaRecord>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct FilterVersion {
    number: u64,
    rules: ReplicaRules,
    /// The log's end when the next version replaced it.
    until: Option<LogOffset>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct ReplicaRecord {
    /// From each offset on, that version; ascending.
    spans: Vec<(LogOffset, u64)>,
    /// Nothing at or beyond this was sent. Unknown while connected, and so after a crash.
    sent_until: Option<LogOffset>,
    /// Where its last connection began.
    #[serde(default)]
    last_start: LogOffset,
    /// Orders the replicas by their last connection.
    visit: u64,
}

impl FilterHistory {
    /// Makes `rules` the current version. False if they are already.
    pub(super) fn set_rules(&mut self, rules: &ReplicaRules, log_end: LogOffset) -> bool {
        let number = match self.versions.last_mut() {
            Some(current) if current.rules == *rules => return false,
            Some(current) => {
                current.until = Some(log_end);
                current.number + 1
            }
            None => 1,
        };
        let spans = || self.replicas.values().flat_map(|served| &served.spans);
        self.versions
            .retain(|version| spans().any(|(_, number)| *number == version.number));
        self.versions.push(FilterVersion {
            number,
            rules: rules.clone(),
            until: None,
        });
        true
    }

    /// Records that `replica` resumes at the transaction at `first`. Returns the session's number.
    pub(super) fn begin_session(
        &mut self,
        replica: u32,
        first: LogOffset,
        resume: ResumePoint,
    ) -> u64 {
        let current = self.versions.last().map_or(0, |version| version.number);
        let earlier = self
            .version_at(replica, first)
            .map(|it| (it.number, it.until));
        let visit = self
            .replicas
            .values()
            .map(|served| served.visit)
            .max()
            .unwrap_or(0)
            + 1;
        let served = self.replicas.entry(replica).or_default();
        let may_have_begun = |until: Option<LogOffset>| match resume {
            ResumePoint::AtStart => false,
            ResumePoint::Inside => true,
            ResumePoint::Unknown => served.sent_until.or(until).is_some_and(|end| first < end),
        };
        let spans = match earlier {
            Some((number, until)) if may_have_begun(until) => {
                vec![(first, number), (first.just_after(), current)]
            }
            _ => vec![(first, current)],
        };
        served.spans.retain(|(from, _)| *from < first);
        served.spans.extend(spans);
        served.spans.dedup_by_key(|(_, number)| *number);
        served
            .spans
            .drain(..served.spans.len().saturating_sub(SPANS_MAX));
        (served.sent_until, served.last_start, served.visit) = (None, first, visit);
        if self.replicas.len() > REPLICAS_MAX {
            let oldest = self.replicas.values().map(|served| served.visit).min();
            self.replicas
                .retain(|_, served| Some(served.visit) != oldest);
        }
        visit
    }

    pub(super) fn last_start(&self, replica: u32) -> Option<LogOffset> {
        self.replicas.get(&replica).map(|served| served.last_start)
    }

    /// Ignored if the replica has connected again since.
    pub(super) fn end_session(&mut self, replica: u32, visit: u64, sent_until: LogOffset) {
        if let Some(served) = self
            .replicas
            .get_mut(&replica)
            .filter(|it| it.visit == visit)
        {
            served.sent_until = Some(sent_until);
        }
    }

    /// The rules under which `replica` gets the transaction at `at`, unless they are current.
    pub(super) fn earlier_rules(&self, replica: u32, at: LogOffset) -> Option<&ReplicaRules> {
        self.version_at(replica, at)
            .filter(|it| it.until.is_some())
            .map(|it| &it.rules)
    }

    fn version_at(&self, replica: u32, at: LogOffset) -> Option<&FilterVersion> {
        let spans = &self.replicas.get(&replica)?.spans;
        let (_, number) = spans.iter().rfind(|(from, _)| *from <= at)?;
        self.versions
            .iter()
            .find(|version| version.number == *number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: u64) -> LogOffset {
        LogOffset { file: 1, offset }
    }

    fn rules(table: &str) -> ReplicaRules {
        let mut rules = ReplicaRules::default();
        rules.tables.tables.push(table.into());
        rules
    }

    /// Replica 7 started at 100 under `a.old`, and `a.new` took over when the log ended at 900.
    fn edited(sent_until: Option<u64>) -> FilterHistory {
        let mut history = FilterHistory::default();
        history.set_rules(&rules("a.old"), at(0));
        let visit = history.begin_session(7, at(100), ResumePoint::AtStart);
        if let Some(end) = sent_until {
            history.end_session(7, visit, at(end));
        }
        history.set_rules(&rules("a.new"), at(900));
        history
    }

    #[test]
    fn only_a_transaction_that_may_have_begun_keeps_the_old_filter() {
        for (resume, sent_until, first, keeps_old) in [
            (ResumePoint::AtStart, None, 500, false),
            (ResumePoint::Inside, None, 500, true),
            (ResumePoint::Unknown, None, 500, true),
            (ResumePoint::Unknown, None, 900, false),
            (ResumePoint::Unknown, Some(500), 500, false),
            (ResumePoint::Unknown, Some(600), 500, true),
        ] {
            let mut history = edited(sent_until);
            history.begin_session(7, at(first), resume);
            assert_eq!(
                history.earlier_rules(7, at(first)).is_some(),
                keeps_old,
                "{resume:?}"
            );
            assert_eq!(history.earlier_rules(7, at(first + 50)), None);
            assert_eq!(history.earlier_rules(7, at(200)), Some(&rules("a.old")));
            assert_eq!(history.earlier_rules(8, at(first)), None);
        }
    }

    #[test]
    fn a_later_cut_resumes_under_the_filter_that_served_it() {
        let mut history = edited(None);
        history.begin_session(7, at(500), ResumePoint::Inside);
        history.begin_session(7, at(500), ResumePoint::Inside);
        assert_eq!(history.earlier_rules(7, at(500)), Some(&rules("a.old")));
        history.begin_session(7, at(700), ResumePoint::Inside);
        assert_eq!(history.earlier_rules(7, at(700)), None);
        history.set_rules(&rules("a.newest"), at(900));
        history.begin_session(7, at(800), ResumePoint::Inside);
        assert_eq!(history.earlier_rules(7, at(800)), Some(&rules("a.new")));
    }
}
