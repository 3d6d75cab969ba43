//! One binlog dump, from the request to the end of the connection.

mod direct;
mod gtid_skip;
mod locate;
mod passthrough;
mod repack;
mod sender;
mod session;
mod stream;
mod subscription;
mod xa;

use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use binlog::FIRST_EVENT;
use binlog::gtid::GtidSet;
use cdc::protocol::mysql::ProtocolError;
use cdc::protocol::mysql::dump::DumpRequest;
use cdc::protocol::mysql::reply::{self, ServerError};
use gtid_skip::GtidSkipper;
use sender::BinlogSender;
use session::{DumpClient, DumpSession, DumpStart};
use stream::{EventStream, FileInfo};
use subscription::ActiveSubscription;

use super::MySqlConnection;
use super::packets::{PacketBuffer, PacketWriter};
use crate::client::wire::PacketStream;
use crate::feed::LogReader;
use crate::runtime;
use crate::status::{ClientInfo, ClientKind, Meter, State};
use crate::store::{LogFile, StoreError};

const HEARTBEAT_PERIOD_MIN: Duration = Duration::from_millis(1);
/// MySQL's client library truncates longer error messages.
const MESSAGE_LEN_MAX: usize = 511;

/// Why a position does not carry over from one timeline to the next, and the remedy.
const FAILED_OVER: &str = "the source has failed over to a server with other files and offsets; \
                           replicate by GTID, or start from SHOW BINARY LOG STATUS as a new client";

/// Why a dump ends, which decides what the client is told.
#[derive(Debug, thiserror::Error)]
pub(super) enum DumpError {
    /// Sent as error 1236, which stops a replica.
    #[error("{0}")]
    Fatal(String),
    /// The connection is closed without an error packet, so that the client reconnects.
    #[error("{0}")]
    Temporary(StoreError),
    /// As `Temporary`, but nothing has failed.
    #[error("the relay is stopping, or a reload has revoked the client's access")]
    Disconnect,
    #[error(transparent)]
    Socket(#[from] io::Error),
}

impl From<StoreError> for DumpError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Io { .. } => Self::Temporary(error),
            StoreError::Removed(_) => Self::Fatal(format!(
                "{error} before it was sent; reseed the client, and raise `retain_size` or \
                 `retain_age`"
            )),
            _ => Self::Fatal(error.to_string()),
        }
    }
}

pub(super) async fn serve(
    connection: &MySqlConnection,
    wire: PacketStream,
    request: Result<DumpRequest, ProtocolError>,
) -> io::Result<()> {
    let (core, mut socket) = (&connection.core, wire.socket);
    let mut closed = pin!(socket.closed());
    let checksum = connection.variables.source_setting("binlog_checksum");
    let mut stream = EventStream::new(
        PacketBuffer::new(&core.send_buffers, wire.sequence, socket.is_encrypted()),
        core.relay_state.identity.server_id,
        checksum.is_some_and(|name| name.eq_ignore_ascii_case("CRC32")),
    );
    let mut writer = PacketWriter {
        socket,
        batch_cache: &connection.batch_cache,
        file: None,
    };
    let metrics = connection.subscription.stored.metrics();
    let meter = Arc::new(metrics.open_meter(Some(client_info(connection, request.as_ref().ok()))));
    let mut _stop_delay = None;
    let dump = async {
        let request = request.map_err(|error| DumpError::Fatal(error.to_string()))?;
        let starting = start(connection, &meter, &request, &mut stream, &mut writer);
        let mut sender = unless_closed(Box::pin(starting), &mut closed).await?;
        _stop_delay = Some(core.delay_stop());
        let outcome = unless_closed(pin!(sender.run()), &mut closed).await;
        sender.take_back_from_ingest();
        (sender
            .subscription
            .close(connection, sender.session.sent_until()))
        .await;
        outcome
    };
    match dump.await {
        Ok(()) => stream.packets.push_payload(&reply::EOF),
        Err(DumpError::Socket(error)) => return Err(error),
        Err(DumpError::Disconnect) => {}
        Err(DumpError::Temporary(error)) => {
            meter.fail(State::Retrying, &error.to_string());
            tracing::error!("{connection}: {error}");
        }
        Err(DumpError::Fatal(message)) => {
            meter.fail(State::Stopped, &message);
            tracing::error!("{connection}: {message}");
            let message = &message[..message.floor_char_boundary(MESSAGE_LEN_MAX)];
            let error = ServerError::new(ServerError::CANNOT_READ_BINLOG, message);
            stream.packets.push_payload(&error.encode());
        }
    }
    (writer.flush(&mut stream.packets).await).map_err(io::Error::other)
}

async fn unless_closed<T>(
    work: impl Future<Output = Result<T, DumpError>>,
    closed: impl Future<Output = ()>,
) -> Result<T, DumpError> {
    let aborted = async {
        closed.await;
        Err(io::Error::from(io::ErrorKind::ConnectionAborted).into())
    };
    runtime::select(work, aborted).await
}

/// Finds and checks the start position, and adds the opening events to `stream`.
async fn start<'a, 'c>(
    connection: &'c MySqlConnection,
    meter: &'a Arc<Meter>,
    request: &DumpRequest,
    stream: &'a mut EventStream<'c>,
    writer: &'a mut PacketWriter<'c>,
) -> Result<BinlogSender<'a, 'c>, DumpError> {
    let (source, served) = (connection.source(), Arc::clone(&connection.subscription));
    subscription::check_chained_relay(connection, &served)?;
    let gtids = client_gtids(connection, request)?;
    // If a request by GTID names a file, MySQL starts in that file. MariaDB ignores the name.
    let searched = (gtids.as_ref()).filter(|_| request.gtids.is_none() || request.file.is_empty());
    let (position, is_at_event) = match searched {
        Some(gtids) => (locate::by_gtids(source, gtids).await?, true),
        None => locate::by_offset(source, &request.file, request.offset).await?,
    };
    let file = &position.file;
    let client = dump_client(connection, request, file, gtids.is_some());
    subscription::check_resumable(&served, client, false)?;
    let checksum = connection.variables.source_setting("binlog_checksum");
    if file.format.has_checksums && checksum.is_none() {
        return Err(DumpError::Fatal(
            "the log has checksums, and the client has not said that it can read them; send \
             SET @master_binlog_checksum = @@global.binlog_checksum first"
                .into(),
        ));
    }
    if let Some(server_id) = client.replica_id.filter(|_| !client.by_gtid) {
        let stored = Arc::clone(&served.stored);
        let last_start = runtime::spawn_blocking(move || stored.last_start(server_id)).await;
        if last_start.is_some_and(|at| source.log.timeline_of(at.file) < file.timeline) {
            return Err(DumpError::Fatal(FAILED_OVER.into()));
        }
    }
    // A MySQL replica's count of bytes in a filtered transaction need not be an event boundary.
    let may_start_there = is_at_event || (client.counts_bytes && request.offset > position.offset);
    if !may_start_there {
        return Err(DumpError::Fatal(format!(
            "no event starts at {}:{}; the last transaction before it starts at {position}",
            file.name, request.offset
        )));
    }

    let (start, read_from) = match searched {
        Some(gtids) => {
            let has_part_of_file = position.executed.transactions > file.before.transactions
                || (client.is_mariadb && !gtids.is_empty());
            (DumpStart::Gtids { has_part_of_file }, FIRST_EVENT)
        }
        None => (DumpStart::Offset(request.offset), position.offset),
    };
    let skipper = gtids.map(|gtids| GtidSkipper::new(gtids, &position.executed.gtids));
    let first = (file_info(file), position.offset);
    let mut session = DumpSession::start(client, first, start, skipper, stream, Instant::now());
    let (at, resume) = session.filter_start(position.log_offset());
    let (subscription, filter) =
        ActiveSubscription::open(connection, served, client, &position, resume).await?;
    session.set_filter(filter, at, &position.executed.prepared);
    if let Some(server_id) = client.replica_id {
        tracing::info!("{connection}: replica {server_id} starts at {position}");
    }
    meter.update(|it| (it.state, it.position) = (State::Streaming, Some(at)));
    writer.file = Some(Arc::clone(file));
    let batch_cache = Rc::clone(&connection.batch_cache);
    Ok(BinlogSender {
        connection,
        subscription,
        reader: LogReader::new(batch_cache, position.file, read_from),
        session,
        stream,
        writer,
        meter,
        metered: (at, 0),
        transactions: 0,
        passthrough: Default::default(),
    })
}

fn file_info(file: &LogFile) -> FileInfo {
    FileInfo {
        number: file.number,
        timeline: file.timeline,
        name: file.name.clone(),
        format: Arc::clone(&file.format),
    }
}

fn client_info(connection: &MySqlConnection, request: Option<&DumpRequest>) -> ClientInfo {
    let (kind, name) = match request.filter(|_| connection.is_replica()) {
        Some(request) => (ClientKind::Replica, request.server_id.to_string()),
        None => (ClientKind::Binlog, format!("{:.64}", connection.program)),
    };
    ClientInfo {
        kind,
        name,
        address: connection.peer.to_string(),
    }
}

/// The GTIDs that the client has, if it asks by GTID. MariaDB sends them in a variable.
fn client_gtids(
    connection: &MySqlConnection,
    request: &DumpRequest,
) -> Result<Option<GtidSet>, DumpError> {
    let end = connection.source().log.end();
    let is_mariadb = end.is_some_and(|end| end.file.format.version.is_mariadb());
    let connect_state = connection.variables.get("slave_connect_state");
    match (connect_state, &request.gtids) {
        (Some(state), None) if is_mariadb => {
            (state.parse().map(Some)).map_err(|error| DumpError::Fatal(format!("{error}")))
        }
        (None, Some(gtids)) if !is_mariadb => Ok(Some(gtids.clone())),
        (None, None) => Ok(None),
        _ => Err(DumpError::Fatal(
            "MySQL and MariaDB do not share GTIDs, and the source is of the other kind; replicate \
             by file and position"
                .into(),
        )),
    }
}

fn dump_client(
    connection: &MySqlConnection,
    request: &DumpRequest,
    file: &LogFile,
    by_gtid: bool,
) -> DumpClient {
    let is_mariadb = file.format.version.is_mariadb();
    let period = connection.variables.source_setting("heartbeat_period");
    let nanoseconds = period.and_then(|it| it.parse::<f64>().ok()).unwrap_or(0.0) as u64;
    DumpClient {
        replica_id: connection.is_replica().then_some(request.server_id),
        is_mariadb,
        counts_bytes: connection.is_replica() && !is_mariadb,
        by_gtid,
        stops_at_end: request.stops_at_end(),
        wants_extras: request.flags & DumpRequest::ANNOTATE_OR_HEARTBEAT_V2 != 0,
        heartbeat_period: (nanoseconds > 0).then(|| {
            Duration::from_nanos(nanoseconds).clamp(HEARTBEAT_PERIOD_MIN, super::IDLE_TIME_MAX)
        }),
    }
}
