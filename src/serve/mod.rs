//! The ports that subscribers connect to.

pub mod mysql;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use crate::change::rules::ChangeRules;
use crate::client::url::{Secret, ServerUrl};
use crate::feed::{Subscription, Window};
use crate::filter::Matcher;
use crate::runtime::tls::Acceptor;
use crate::store::{Log, RelayIdentity};

/// What all cores serve.
pub struct Catalog {
    pub identity: RelayIdentity,
    pub tls: Acceptor,
    pub sources: Vec<ServedSource>,
    /// By name.
    pub subscriptions: HashMap<String, Arc<ServedSubscription>>,
}

pub struct ServedSource {
    pub name: String,
    /// Where to ask whether a position that the log lacks is still to come.
    pub url: Option<ServerUrl>,
    pub log: Arc<Log>,
}

pub struct ServedSubscription {
    pub name: String,
    /// Its place in the table filter.
    pub index: usize,
    /// An index into [`Catalog::sources`].
    pub source: usize,
    pub password: Option<Secret>,
    pub changes: Arc<ChangeRules>,
    pub stored: Arc<Subscription>,
}

/// What the connections of one core share.
pub struct Core {
    pub catalog: Arc<Catalog>,
    /// One for each source.
    pub windows: Vec<Rc<Window>>,
    pub matcher: RefCell<Matcher>,
    pub send_buffers: mysql::SendBuffers,
}
