//! What the relays say about themselves, and which should lead what. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::status::{FlowStatus, SnapshotStatus};
use crate::store::state_file::StateFile;

/// The data of a relay's node.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Member {
    /// The URL of its status page.
    pub page: String,
    pub is_healthy: bool,
    pub leads: BTreeMap<String, LedSubscription>,
    /// The subscriptions whose positions its log has.
    pub can_lead: BTreeSet<String>,
}

impl StateFile for Member {
    const KIND: &str = "cluster-relay";
    const VERSION: u32 = 1;
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct LedSubscription {
    pub has_sink: bool,
    pub flow: FlowStatus,
    pub snapshots: Vec<SnapshotStatus>,
}

/// By address.
pub(super) type Members = BTreeMap<String, Member>;

/// How many subscriptions each relay leads. Sinks are spread apart from the others.
pub(super) struct Loads<'a> {
    members: &'a Members,
    counts: BTreeMap<(&'a str, bool), usize>,
}

impl<'a> Loads<'a> {
    pub(super) fn of(members: &'a Members) -> Self {
        let mut counts = BTreeMap::new();
        for (address, member) in members {
            for led in member.leads.values() {
                *counts.entry((&**address, led.has_sink)).or_default() += 1;
            }
        }
        Self { members, counts }
    }

    /// Chooses the leader of a subscription that has none. Every relay makes the same choice.
    pub(super) fn assign(&mut self, subscription: &str, has_sink: bool) -> Option<&'a str> {
        let chosen = self.least_loaded(subscription, has_sink)?;
        *self.counts.entry((chosen, has_sink)).or_default() += 1;
        Some(chosen)
    }

    /// Whether `leader` should hand the subscription over. If so, it counts as moved.
    pub(super) fn moves(&mut self, subscription: &str, has_sink: bool, leader: &'a str) -> bool {
        let Some(other) = self.least_loaded(subscription, has_sink) else {
            return false;
        };
        let can_stay =
            (self.members.get(leader)).is_some_and(|it| it.can_lead.contains(subscription));
        if can_stay && self.count(leader, has_sink) < self.count(other, has_sink) + 2 {
            return false;
        }
        (self.counts.entry((leader, has_sink))).and_modify(|it| *it = it.saturating_sub(1));
        self.assign(subscription, has_sink).is_some()
    }

    fn least_loaded(&self, subscription: &str, has_sink: bool) -> Option<&'a str> {
        let able = (self.members.iter()).filter(|(_, it)| it.can_lead.contains(subscription));
        (able.map(|(address, _)| &**address)).min_by_key(|it| self.count(it, has_sink))
    }

    fn count(&self, address: &str, has_sink: bool) -> usize {
        (self
            .counts
            .iter()
            .find(|(key, _)| **key == (address, has_sink)))
        .map_or(0, |it| *it.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leaders_spread_evenly_over_the_relays_that_can_lead_and_then_stay() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let names = Vec::from_iter((0..random.usize(1..20)).map(|it| format!("s{it}")));
            let mut members = Members::from_iter((0..random.usize(2..6)).map(|it| {
                let can_lead = names.iter().filter(|_| it > 0).cloned().collect();
                let member = Member {
                    can_lead,
                    ..Member::default()
                };
                (format!("relay{it}"), member)
            }));
            for name in &names {
                let leader = format!("relay{}", random.usize(..members.len()));
                let leads = &mut members.get_mut(&leader).unwrap().leads;
                leads.insert(name.clone(), LedSubscription::default());
            }
            let mut moves = 0;
            while let Some((from, name)) = members.iter().find_map(|(address, member)| {
                let is_moved = |it: &&String| Loads::of(&members).moves(it, false, address);
                Some((address.clone(), member.leads.keys().find(is_moved)?.clone()))
            }) {
                let led = members.get_mut(&from).unwrap().leads.remove(&name).unwrap();
                let to = Loads::of(&members).assign(&name, false).unwrap().to_owned();
                members.get_mut(&to).unwrap().leads.insert(name, led);
                moves += 1;
                assert!(moves <= 2 * names.len(), "seed {seed}");
            }
            let counts = Vec::from_iter(members.values().map(|it| it.leads.len()));
            let (least, most) = (counts[1..].iter().min(), counts[1..].iter().max());
            assert!(
                counts[0] == 0 && most.unwrap() - least.unwrap() <= 1,
                "seed {seed}"
            );
        }
    }
}
