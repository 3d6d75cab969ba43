//! The ports that subscribers connect to.

pub mod canal;
pub mod mysql;
mod password;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use jiff::tz::TimeZone;

pub use self::password::Password;
use crate::change::rules::ChangeRules;
use crate::client::url::ServerUrl;
use crate::feed::{Cursors, Start, Subscription, Window};
use crate::filter::{Matcher, TableRules};
use crate::runtime::tls::Acceptor;
use crate::schema::Schemas;
use crate::source::SourceSettings;
use crate::store::{Log, RelayIdentity};

/// What all cores serve.
pub struct Catalog {
    pub identity: RelayIdentity,
    pub tls: Acceptor,
    pub require_tls: bool,
    /// Whether the user has required TLS or given a certificate.
    pub needs_tls: bool,
    pub sources: Vec<ServedSource>,
    /// By name.
    pub subscriptions: HashMap<String, Arc<ServedSubscription>>,
}

pub struct ServedSource {
    pub name: String,
    /// Where to ask whether a position that the log lacks is still to come.
    pub settings: Option<SourceSettings>,
    pub log: Arc<Log>,
    pub schemas: Schemas,
    pub cursors: Arc<Cursors>,
}

impl ServedSource {
    /// Of the server that the log now follows.
    pub fn url(&self) -> Option<&ServerUrl> {
        Some(self.settings.as_ref()?.url_of(&self.log.server()?.1))
    }
}

pub struct ServedSubscription {
    pub name: String,
    /// Its place in the table filter.
    pub index: usize,
    /// An index into [`Catalog::sources`].
    pub source: usize,
    pub password: Option<Password>,
    pub allow_remote_without_password: bool,
    pub canal: canal::Destination,
    pub rules: TableRules,
    pub changes: Arc<ChangeRules>,
    pub time_zone: TimeZone,
    /// Where a new cursor begins.
    pub start: Start,
    pub stored: Arc<Subscription>,
    /// Then it accepts no login.
    pub has_sink: bool,
}

/// What the connections of one core share.
pub struct Core {
    pub catalog: Arc<Catalog>,
    /// One for each source.
    pub windows: Vec<Rc<Window>>,
    pub matcher: RefCell<Matcher>,
    pub send_buffers: mysql::SendBuffers,
    pub batch_budget: canal::BatchBudget,
}
