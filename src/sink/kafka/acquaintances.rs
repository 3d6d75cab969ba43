//! The partitions that know the producer, and so check the order of its batches.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use crate::sink::queue::broker::Outbox;

/// A partition forgets an idle producer, by default after a day.
const TRUSTED_FOR: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Acquaintances {
    by_topic: HashMap<String, HashSet<u32>>,
    since: Option<Instant>,
}

impl Acquaintances {
    /// The index of the first message for each partition that is new, in rising order.
    pub fn introduce(&mut self, outbox: &Outbox) -> Vec<usize> {
        if self.since.is_none_or(|since| since.elapsed() > TRUSTED_FOR) {
            self.by_topic.clear();
            self.since = Some(Instant::now());
        }
        let mut firsts = Vec::new();
        for (index, message) in outbox.messages().enumerate() {
            let (topic, partition) = (&message.topic.name, message.partition);
            if !(self.by_topic.get(topic)).is_some_and(|known| known.contains(&partition)) {
                (self.by_topic.entry(topic.clone()).or_default()).insert(partition);
                firsts.push(index);
            }
        }
        firsts
    }
}
