//! The tables that a stream delivers.

use std::sync::Arc;

use crate::filter::statement::NameFilter;
use crate::filter::{ConsumerKind, MatchError, Matcher};

/// A table must pass every filter here, so one more filter can only narrow a subscription.
#[derive(Debug)]
pub struct TableSelection {
    filters: Vec<(Matcher, usize)>,
    /// Whether the last of `filters` is that of [`TableSelection::set_snapshot_filter`].
    has_snapshot_filter: bool,
    pub(super) consumer_kind: ConsumerKind,
}

impl FromIterator<(Matcher, usize)> for TableSelection {
    /// Each matcher comes with the index of the subscription to ask it about.
    fn from_iter<T: IntoIterator<Item = (Matcher, usize)>>(filters: T) -> Self {
        let narrows = |(matcher, index): &(Matcher, usize)| !matcher.filter().is_unfiltered(*index);
        Self {
            filters: filters.into_iter().filter(narrows).collect(),
            has_snapshot_filter: false,
            consumer_kind: ConsumerKind::Changes,
        }
    }
}

impl TableSelection {
    pub(super) fn takes_all(&self) -> bool {
        self.filters.is_empty()
    }

    /// The same filters with empty caches.
    pub(super) fn fork(&self) -> Self {
        let own = &self.filters[..self.filters.len() - usize::from(self.has_snapshot_filter)];
        let fork = |(matcher, index): &(Matcher, usize)| {
            (Matcher::new(Arc::clone(matcher.filter())), *index)
        };
        Self {
            consumer_kind: self.consumer_kind,
            ..own.iter().map(fork).collect()
        }
    }

    #[inline]
    pub(super) fn has_snapshot_filter(&self) -> bool {
        self.has_snapshot_filter
    }

    /// Replaces the filter that omits the tables which no snapshot covers yet.
    pub(super) fn set_snapshot_filter(&mut self, filter: Option<Matcher>) {
        if std::mem::replace(&mut self.has_snapshot_filter, filter.is_some()) {
            self.filters.pop();
        }
        self.filters.extend(filter.map(|it| (it, 0)));
    }

    pub(super) fn filters(&mut self) -> &mut [(Matcher, usize)] {
        &mut self.filters
    }

    fn all(
        &mut self,
        mut test: impl FnMut(&mut Matcher, usize) -> Result<bool, MatchError>,
    ) -> Result<bool, MatchError> {
        for (matcher, index) in &mut self.filters {
            if !test(matcher, *index)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl NameFilter for TableSelection {
    fn passes(&mut self, database: &str, table: &str) -> Result<bool, MatchError> {
        let consumer_kind = self.consumer_kind;
        self.all(|matcher, index| matcher.passes(index, consumer_kind, database, table))
    }

    fn database_may_pass(&mut self, database: &str) -> Result<bool, MatchError> {
        self.all(|matcher, index| matcher.database_may_pass(index, database))
    }
}
