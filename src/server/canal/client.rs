//! What all connections with one destination and client id share: a cursor and batch ids.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use cdc::change::ResumeToken;
use cdc::protocol::canal::ErrorAck;

use super::cache::EncodedCaches;
use super::entries::IdleEncoder;
use super::positions::{ConnectionPositions, RECONNECT_TIME};
use crate::feed::{BlockedTransaction, Cursor, StartPosition, canal_cursor};
use crate::server::ServedSubscription;
use crate::store::{Log, lock};

/// For each subscription.
const CLIENTS_MAX: usize = 1024;

/// A subscription's settings for the Canal port.
#[derive(Debug, Clone, Default)]
pub(crate) struct DestinationSettings {
    /// Defaults to the subscription's name.
    pub user: Option<String>,
    /// Whether entries carry GTIDs.
    pub gtids: bool,
    /// Start positions by client id, which override the subscription's `start`.
    pub starts: BTreeMap<i16, StartPosition>,
}

/// A subscription's state on the Canal port.
pub(crate) struct Destination {
    pub settings: DestinationSettings,
    clients: Arc<Mutex<BTreeMap<i16, Arc<SharedClient>>>>,
    /// Not shared with other versions of the subscription.
    pub(super) caches: EncodedCaches<IdleEncoder>,
}

impl Destination {
    pub(crate) fn new(settings: DestinationSettings) -> Self {
        Self {
            settings,
            clients: Arc::default(),
            caches: EncodedCaches::default(),
        }
    }

    /// The same clients under other settings.
    pub(crate) fn with_settings(&self, settings: DestinationSettings) -> Self {
        let clients = Arc::clone(&self.clients);
        Self {
            clients,
            ..Self::new(settings)
        }
    }

    /// Another relay has moved the cursors, so what their connections here had reached is obsolete.
    pub(crate) fn forget_clients(&self) {
        lock(&self.clients).clear();
    }

    /// Calls `remove_cursor` and forgets the client, unless it is connected.
    pub(crate) fn remove_client<T>(&self, id: i16, remove_cursor: impl FnOnce() -> T) -> Option<T> {
        let mut clients = lock(&self.clients);
        if (clients.get(&id)).is_some_and(|client| Arc::strong_count(client) > 1) {
            return None;
        }
        clients.remove(&id);
        Some(remove_cursor())
    }
}

pub(crate) fn parse_client_id(text: &str) -> Result<i16, String> {
    (text.parse())
        .map_err(|_| "a client id must be a number from -32768 to 32767, such as 1001".into())
}

/// The filter of a client that has subscribed before, here or on its former Canal server.
pub(super) fn stored_filter(subscription: &ServedSubscription, id: i16) -> Option<String> {
    match (subscription.source.cursors).existing(&subscription.name, &canal_cursor(id)) {
        Some(cursor) => cursor.filter(),
        None => (subscription.canal.settings.starts.contains_key(&id)).then(String::new),
    }
}

struct SharedClient {
    cursor: Arc<Cursor>,
    log: Arc<Log>,
    state: Mutex<ClientState>,
}

#[derive(Default)]
struct ClientState {
    last_batch: i64,
    positions: ConnectionPositions,
    /// The earliest of those positions when the cursor was last moved.
    slowest: Option<ResumeToken>,
    /// The cursor's count of seeks that `positions` reflect.
    seeks: u64,
}

impl SharedClient {
    /// Locks the state, and first applies any seek and fills in the positions that are missing.
    fn state(&self) -> MutexGuard<'_, ClientState> {
        let (mut state, seeks) = (lock(&self.state), self.cursor.seeks());
        let is_seek = std::mem::replace(&mut state.seeks, seeks) != seeks;
        state.slowest.take_if(|_| is_seek);
        state.positions.start_at(self.cursor.token(), is_seek);
        state
    }

    fn move_cursor(&self, state: &mut ClientState) {
        self.cursor.set_consumers(state.positions.count());
        let slowest = state.positions.slowest();
        let Some(token) = slowest.filter(|_| slowest != state.slowest) else {
            return;
        };
        // Going back to a file that was removed, or to a damaged end, would stop every connection.
        let is_earlier_file = |cursor: ResumeToken| token.at.file < cursor.at.file;
        if !self.cursor.token().is_some_and(is_earlier_file) || self.log.can_read_from(token.at) {
            self.cursor.move_to(token, state.seeks);
        }
        state.slowest = slowest;
    }
}

/// One connection's handle on a client id. Each connection reads all changes for itself, and the
/// cursor follows the slowest.
pub(super) struct ClientHandle {
    client: Arc<SharedClient>,
    connection: u64,
    /// The cursor's count of seeks that this connection knows of.
    seeks: u64,
}

impl ClientHandle {
    pub(super) fn open(subscription: &ServedSubscription, id: i16) -> Result<Self, ErrorAck> {
        let cursors = &subscription.source.cursors;
        let (owner, name) = (&subscription.name, canal_cursor(id));
        let mut clients = lock(&subscription.canal.clients);
        if cursors.existing(owner, &name).is_none() && cursors.count(owner) >= CLIENTS_MAX {
            return Err(ErrorAck::new(format_args!(
                "destination {owner} has reached the limit of {CLIENTS_MAX} client ids; use one \
                 of them, or another subscription"
            )));
        }
        let client = Arc::clone(clients.entry(id).or_insert_with(|| {
            let cursor = cursors.cursor(owner, &name);
            Arc::new(SharedClient {
                state: Mutex::new(ClientState {
                    positions: ConnectionPositions::restored(cursor.consumers()),
                    ..ClientState::default()
                }),
                log: Arc::clone(&subscription.source.log),
                cursor,
            })
        }));
        let connection = client.state().positions.open();
        let seeks = client.cursor.seeks();
        Ok(Self {
            client,
            connection,
            seeks,
        })
    }

    pub(super) fn cursor(&self) -> &Arc<Cursor> {
        &self.client.cursor
    }

    /// Whether an operator has moved the cursor, so that this connection's progress is obsolete.
    #[inline]
    pub(super) fn has_pending_seek(&self) -> bool {
        self.seeks != self.client.cursor.seeks()
    }

    /// Call it before reading the cursor again.
    pub(super) fn accept_seek(&mut self) {
        self.seeks = self.client.cursor.seeks();
    }

    /// Where the cursor was when this connection opened, or where a seek has put it since.
    pub(super) fn position(&self) -> Option<ResumeToken> {
        self.client.state().positions.token(self.connection)
    }

    /// Lets `binrelay step` skip the transaction, unless a slower connection has not reached it.
    pub(super) fn set_blocked_txn(
        &self,
        blocked_txn: BlockedTransaction,
        acked: Option<ResumeToken>,
    ) {
        if self.cursor().token() >= acked {
            self.cursor().set_blocked_txn(Some(blocked_txn), self.seeks);
        }
    }

    /// Returns an id above `floor`.
    pub(super) fn next_batch_id(&self, floor: i64) -> i64 {
        let mut state = lock(&self.client.state);
        state.last_batch = state.last_batch.max(floor) + 1;
        state.last_batch
    }

    /// Marks this connection as active. Returns true if that reveals a second consumer.
    pub(super) fn note_request(&self, acked: Option<ResumeToken>) -> bool {
        let mut state = self.client.state();
        let is_second_consumer = state.positions.note_request(self.connection);
        self.advance(&mut state, acked);
        is_second_consumer
    }

    /// Advances this connection past filtered-out transactions, without marking it as active.
    pub(super) fn skip_to(&self, acked: ResumeToken) {
        self.advance(&mut self.client.state(), Some(acked));
    }

    fn advance(&self, state: &mut ClientState, acked: Option<ResumeToken>) {
        if let Some(token) = acked.filter(|_| self.seeks == state.seeks) {
            state.positions.set_token(self.connection, token);
        }
        if state.positions.expire(Instant::now) > 0 {
            tracing::warn!(
                "cursor {}: one of its connections closed and has not reconnected in {} minutes, so \
                 the cursor now follows the others alone",
                self.cursor().label(),
                RECONNECT_TIME.as_secs() / 60
            );
        }
        self.client.move_cursor(state);
    }

    /// Keeps this connection's position for the next one that opens.
    pub(super) fn close(&self) {
        self.client.state().positions.close(self.connection);
    }
}

impl Drop for ClientHandle {
    fn drop(&mut self) {
        self.close();
    }
}
