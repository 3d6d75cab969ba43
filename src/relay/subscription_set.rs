//! Builds the subscription set from the settings: at the start, and at each reload.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};

use cdc::filter::TableFilter;
use cdc::snapshot::SnapshotMode;
use jiff::tz::TimeZone;

use super::StartError;
use super::settings::{Settings, SubscriptionSettings};
use crate::feed::{ReplicaRules, Role, StartPosition, Subscription};
use crate::runtime::tls;
use crate::server::canal::Destination;
use crate::server::{ServedSource, ServedSubscription, SubscriptionSet};
use crate::snapshot::SnapshotConsumer;
use crate::store::{DataDir, StoreError};

/// How the keys end that may hold a secret, or differ between hosts. `sink` stands for all of its.
const PRIVATE_KEY_ENDINGS: [&str; 11] = [
    "sink",
    "url",
    "user",
    "password",
    "secret",
    "_key",
    "token",
    "properties",
    "headers",
    "registry",
    "_file",
];

/// The keys that say who may log in.
const LOGIN_KEYS: [&str; 4] = [
    "allow_remote_without_password",
    "canal_user",
    "password",
    "password_hash",
];

pub(super) struct SubscriptionRegistry {
    data_dir: Arc<DataDir>,
    /// Indexed as in the table filter. An index is free once nobody holds its subscription, so a
    /// reader can finish its transaction under a retired one with any later filter.
    by_index: Vec<Weak<ServedSubscription>>,
    /// By source and name. A state file has one owner, also while a removed subscription is still
    /// held.
    stored: HashMap<(String, String), Weak<Subscription>>,
}

/// What is being served, with the settings that it was made from.
pub(super) type Previous<'a> = (&'a SubscriptionSet, &'a Settings);

impl SubscriptionRegistry {
    pub(super) fn new(data_dir: Arc<DataDir>) -> Self {
        Self {
            data_dir,
            by_index: Vec::new(),
            stored: HashMap::new(),
        }
    }

    /// Changes nothing that is being served. A subscription whose settings are as before is the
    /// same value in both sets.
    pub(super) fn build(
        &mut self,
        settings: &Settings,
        sources: Vec<Arc<ServedSource>>,
        previous: Option<Previous<'_>>,
    ) -> Result<SubscriptionSet, StartError> {
        let tls = self.tls(settings)?;
        let held = Vec::from_iter(self.by_index.iter().map(Weak::upgrade));
        let rules_of = |it: &Option<Arc<ServedSubscription>>| Some(it.as_ref()?.rules.clone());
        let mut rules = Vec::from_iter(held.iter().map(rules_of));
        let (mut subscriptions, mut made) = (HashMap::new(), Vec::new());
        let known = previous.iter().flat_map(|(_, old)| &old.subscriptions);
        let known = HashMap::<_, _>::from_iter(known.map(|old| (&old.name, old)));
        let mut index = 0;
        for new in &settings.subscriptions {
            let served = previous
                .and_then(|(subscription_set, _)| subscription_set.subscriptions.get(&new.name));
            let served = served.filter(|it| Arc::ptr_eq(&it.source, &sources[new.source]));
            let old = served.zip(known.get(&new.name).copied());
            if let Some((served, _)) = old.filter(|(_, old)| old.digests == new.digests) {
                subscriptions.insert(new.name.clone(), Arc::clone(served));
                continue;
            }
            index += rules[index..].iter().take_while(|it| it.is_some()).count();
            rules.resize(rules.len().max(index + 1), None);
            rules[index] = Some(new.rules.clone());
            made.push((index, new, old));
        }
        let filter = match previous.filter(|_| made.is_empty()) {
            Some((subscription_set, _)) => Arc::clone(&subscription_set.filter),
            None => {
                let rules = Vec::from_iter(rules.into_iter().map(Option::unwrap_or_default));
                Arc::new(TableFilter::compile(&rules)?)
            }
        };
        self.stored.retain(|_, stored| stored.strong_count() > 0);
        for (index, new, old) in made {
            let stored = self.stored(new, &sources[new.source], settings.cluster.is_some())?;
            let served = Arc::new(served(index, new, &sources[new.source], stored, old));
            (self.by_index).resize(self.by_index.len().max(index + 1), Weak::new());
            self.by_index[index] = Arc::downgrade(&served);
            subscriptions.insert(new.name.clone(), served);
        }
        Ok(SubscriptionSet {
            sources,
            tls,
            require_tls: settings.listen.require_tls,
            needs_tls: settings.listen.require_tls || settings.tls.is_some(),
            filter,
            subscriptions,
        })
    }

    /// Forgets a removed source's subscriptions, which refer to its closed log.
    pub(super) fn forget_source(&mut self, name: &str) {
        self.stored.retain(|(source, _), _| source != name);
    }

    fn stored(
        &mut self,
        settings: &SubscriptionSettings,
        source: &ServedSource,
        is_in_cluster: bool,
    ) -> Result<Arc<Subscription>, StoreError> {
        let known = (self
            .stored
            .entry((source.name.clone(), settings.name.clone())))
        .or_default();
        if let Some(stored) = known.upgrade() {
            return Ok(stored);
        }
        let directory = (self.data_dir).subscription_directory(&source.name, &settings.name);
        let rules = ReplicaRules::new(&settings.rules, &settings.changes);
        let stored = Subscription::open(&directory, Arc::clone(&source.log), &rules)?;
        if is_in_cluster {
            stored.set_role(Role::Standby);
        }
        let stored = Arc::new(stored);
        *known = Arc::downgrade(&stored);
        Ok(stored)
    }

    fn tls(&self, settings: &Settings) -> Result<tls::Acceptor, StartError> {
        let read = |path: &Path| {
            let unreadable = |error| StartError::Tls(format!("{}: {error}", path.display()));
            std::fs::read(path).map_err(unreadable)
        };
        let (certificate, key) = match &settings.tls {
            Some(files) => (read(&files.certificate)?, read(&files.key)?),
            None => (self.data_dir).certificate(|| tls::self_signed().map_err(io::Error::other))?,
        };
        tls::Acceptor::from_pem(&certificate, &key).map_err(StartError::Tls)
    }
}

fn served(
    index: usize,
    new: &SubscriptionSettings,
    source: &Arc<ServedSource>,
    stored: Arc<Subscription>,
    old: Option<(&Arc<ServedSubscription>, &SubscriptionSettings)>,
) -> ServedSubscription {
    let admits_the_same = |old: &SubscriptionSettings| {
        let is_kept = |key: &&str| old.digests.0.get(*key) == new.digests.0.get(*key);
        LOGIN_KEYS.iter().all(is_kept) && new.sink.is_none()
    };
    ServedSubscription {
        name: new.name.clone(),
        index,
        source: Arc::clone(source),
        password: new.password.clone(),
        allow_remote_without_password: new.allow_remote_without_password,
        canal: match old {
            Some((served, _)) => served.canal.with_settings(new.canal.clone()),
            None => Destination::new(new.canal.clone()),
        },
        rules: new.rules.clone(),
        changes: Arc::clone(&new.changes),
        time_zone: new.time_zone.clone().unwrap_or(TimeZone::UTC),
        start: match new.snapshot {
            SnapshotMode::Never => new.start.clone(),
            _ => StartPosition::Latest,
        },
        snapshot: new.snapshot,
        snapshot_consumer: match &new.sink {
            None => SnapshotConsumer::Rows,
            Some(sink) if sink.is_mirror() => SnapshotConsumer::Mirror,
            Some(sink) if sink.is_postgres_mirror() => SnapshotConsumer::PostgresMirror,
            Some(_) => SnapshotConsumer::Schemas,
        },
        stored,
        has_sink: new.sink.is_some(),
        sink_kind: new.sink_kind.clone(),
        credentials_id: (old.filter(|(_, old)| admits_the_same(old)))
            .map_or_else(Arc::default, |(served, _)| {
                Arc::clone(&served.credentials_id)
            }),
        settings_digest: settings_digest(new),
        is_retired: false.into(),
    }
}

/// It leaves out the keys that may hold a password.
fn settings_digest(settings: &SubscriptionSettings) -> String {
    let mut checksum = crc32fast::Hasher::new();
    for (key, digest) in &settings.digests.0 {
        let is_private = PRIVATE_KEY_ENDINGS.iter().any(|it| key.ends_with(it));
        if !is_private && !LOGIN_KEYS.contains(&key.as_str()) {
            checksum.update(&[key.as_bytes(), digest].concat());
        }
    }
    // With another key, a takeover would change every hashed value.
    if let Some(key) = &settings.changes.columns.mask_key {
        checksum.update(key.fingerprint().as_ref());
    }
    format!("{:08x}", checksum.finalize())
}
