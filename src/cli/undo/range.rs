//! Which transactions are taken back.

use std::str::FromStr;

use binlog::gtid::{Gtid, GtidSet};
use cdc::change::parallel::ParallelStream;

use crate::cli::tail::End;

/// A `--gtid` list. MariaDB's GTIDs mean single transactions here, and not all up to them.
#[derive(Debug, Clone, Default)]
pub(super) struct GtidList {
    mysql: GtidSet,
    mariadb: Vec<Gtid>,
}

impl FromStr for GtidList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut list = Self::default();
        for item in text.split(',') {
            let set: GtidSet = item.parse().map_err(|error| format!("{error}"))?;
            match set.domains().next() {
                Some(gtid) => list.mariadb.push(Gtid::Maria(gtid)),
                None => list.mysql.add_all(&set),
            }
        }
        Ok(list)
    }
}

impl GtidList {
    pub(super) fn overlaps(&self, executed: &GtidSet) -> bool {
        self.mysql.overlaps(executed) || self.mariadb.iter().any(|it| executed.contains(it))
    }

    /// Returns whether it had `gtid`.
    fn remove(&mut self, gtid: &Gtid) -> bool {
        let (len, is_listed) = (self.mariadb.len(), self.mysql.contains(gtid));
        self.mariadb.retain(|it| it != gtid);
        if is_listed {
            let mut one = GtidSet::default();
            one.add(gtid);
            self.mysql = std::mem::take(&mut self.mysql).subtract(&one);
        }
        is_listed || self.mariadb.len() < len
    }
}

/// Where a transaction stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Before,
    Inside,
    /// After one that is inside.
    Later,
}

pub(super) struct UndoRange {
    /// `--from` and `--until`.
    pub bounds: [End; 2],
    /// The transactions that have not come yet.
    gtids: Option<GtidList>,
    has_begun: bool,
    has_ended: bool,
    pub place: Place,
}

impl UndoRange {
    pub(super) fn new(bounds: [End; 2], gtids: Option<GtidList>) -> Self {
        Self {
            has_begun: !bounds[0].is_given(),
            has_ended: false,
            bounds,
            gtids,
            place: Place::Before,
        }
    }

    /// Call it at the first change of each transaction.
    pub(super) fn enter(&mut self, stream: &ParallelStream) {
        self.has_begun |= self.bounds[0].is_passed(stream);
        self.has_ended |= self.bounds[1].is_passed(stream);
        let gtid = stream.change().transaction.gtid;
        let is_listed = |list: &mut GtidList| gtid.is_some_and(|it| list.remove(&it));
        self.place = match self.place {
            _ if self.has_begun && !self.has_ended && self.gtids.as_mut().is_none_or(is_listed) => {
                Place::Inside
            }
            Place::Before => Place::Before,
            Place::Inside | Place::Later => Place::Later,
        };
    }

    /// Whether no further transaction can be inside.
    pub(super) fn has_ended(&self) -> bool {
        self.place == Place::Later
            && (self.has_ended || (self.gtids.is_some() && self.missing_gtids().is_none()))
    }

    pub(super) fn missing_gtids(&self) -> Option<String> {
        let GtidList { mysql, mariadb } = self.gtids.as_ref()?;
        let mysql = (!mysql.is_empty()).then(|| mysql.to_string());
        let all = Vec::from_iter(mysql.into_iter().chain(mariadb.iter().map(Gtid::to_string)));
        (!all.is_empty()).then(|| all.join(","))
    }
}
