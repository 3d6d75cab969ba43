//! `binrelay demo`: the sample source through the log, the filter and the MySQL port.

mod snapshot;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use binlog::format::FormatDescription;
use binlog::scan::EventScanner;
use binlog::table::{TableName, full_name};
use cdc::filter::TableRules;
use cdc::protocol::mysql::dump::DumpItem;
use cdc::sample::SampleSource;
use cdc::url::ServerUrl;

use super::Outcome;
use crate::client::{BinlogStatus, Connection};
use crate::relay::settings::{Listen, Settings, SourceSettings, SubscriptionSettings};
use crate::relay::{Relay, StartError};
use crate::runtime;
use crate::source::Ingest;

const TRANSACTION_INTERVAL: Duration = Duration::from_millis(50);
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

/// Each subscription's name, include and exclude.
const SUBSCRIPTIONS: [(&str, &str, &str); 4] = [
    ("everything", "", ""),
    ("shop", r"shop\..*", r"shop\.audit"),
    ("crm", r"crm\..*", ""),
    (WITH_SNAPSHOT, r"shop\..*", r"shop\.audit"),
];
/// The subscription that also receives the existing rows.
const WITH_SNAPSHOT: &str = "copy";
/// Slow enough to watch.
const SNAPSHOT_ROWS_PER_SECOND: u32 = 8000;

#[derive(clap::Args)]
pub(super) struct Args {
    /// How long to run; 0 runs until Ctrl-C
    #[arg(long, value_name = "N", default_value_t = 6)]
    seconds: u32,
    /// The MySQL port [default: 127.0.0.1:3307, or a free port if that is taken]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// The HTTP port [default: 127.0.0.1:11112, or a free port if that is taken]
    #[arg(long, value_name = "ADDRESS")]
    listen_http: Option<SocketAddr>,
}

/// What one subscriber has received.
#[derive(Default)]
struct Received {
    transactions: u64,
    existing_rows: usize,
    inserts: BTreeMap<String, usize>,
    failure: Option<String>,
}

impl Received {
    fn count(&mut self, table: &TableName, inserts: usize) {
        *self.inserts.entry(full_name(table)).or_default() += inserts;
    }
}

pub(super) fn run(args: Args) -> Outcome {
    let stop = super::run::stop_requests()?;
    let data_dir = tempfile::Builder::new()
        .prefix("binrelay-demo-")
        .tempdir()?;
    let mut settings = settings(data_dir.path(), args.listen)?;
    settings.listen.http = args.listen_http.unwrap_or(settings.listen.http);
    let relay = loop {
        let error = match Relay::start_with(&settings, false, play) {
            Ok(relay) => break relay,
            Err(error) => error,
        };
        let listen = &mut settings.listen;
        let defaults = [
            Some(&mut listen.canal),
            args.listen.is_none().then_some(&mut listen.mysql),
            args.listen_http.is_none().then_some(&mut listen.http),
        ];
        let is_taken = |it: &&mut SocketAddr| matches!(error, StartError::Listen(taken, _) if taken == **it && taken.port() != 0);
        let taken = defaults.into_iter().flatten().find(is_taken);
        taken.ok_or(error)?.set_port(0);
    };
    let address = relay.mysql_address();
    let outcome = runtime::block_on(async {
        while relay.relay_state().subscription_set().sources[0]
            .log
            .end()
            .is_none()
        {
            if relay.has_failed() {
                return Err(io::Error::other("the sample source did not start"));
            }
            runtime::sleep(TRANSACTION_INTERVAL).await;
        }
        introduce(address, relay.http_address())?;
        let tallies = SUBSCRIPTIONS.map(|(name, ..)| subscribe(name, &relay));
        let (started, mut reported) = (Instant::now(), Instant::now());
        let length = Duration::from_secs(args.seconds.into());
        loop {
            runtime::sleep(TRANSACTION_INTERVAL).await;
            let ends =
                stop.load(Ordering::Relaxed) || (args.seconds > 0 && started.elapsed() >= length);
            if ends || reported.elapsed() >= REPORT_INTERVAL {
                report(started.elapsed(), &tallies)?;
                reported = Instant::now();
            }
            if ends {
                return Ok(());
            }
        }
    });
    match outcome.flatten() {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn settings(data_dir: &std::path::Path, listen: Option<SocketAddr>) -> Result<Settings, String> {
    let patterns = |text: &str| text.split_terminator(',').map(str::to_owned).collect();
    let subscription = |(name, include, exclude): (&str, &str, &str)| SubscriptionSettings {
        name: name.into(),
        rules: TableRules {
            include: patterns(include),
            exclude: patterns(exclude),
            tables: vec![],
        },
        ..SubscriptionSettings::default()
    };
    let defaults = Listen::default();
    Ok(Settings {
        cluster: None,
        data_dir: data_dir.to_owned(),
        threads: None,
        listen: Listen {
            mysql: listen.unwrap_or(defaults.mysql),
            needs_http: true,
            ..defaults
        },
        tls: None,
        limits: Default::default(),
        sources: vec![SourceSettings {
            snapshot_rate: Some(SNAPSHOT_ROWS_PER_SECOND),
            ..SourceSettings::new("sample", "mysql://unused@localhost".parse()?)
        }],
        subscriptions: SUBSCRIPTIONS.map(subscription).into(),
    })
}

/// Stands in for a source's connection.
async fn play(
    Ingest {
        mut appender,
        pending_latest,
        ..
    }: Ingest,
) {
    let now = || jiff::Timestamp::now().as_second() as u32;
    let playing = async {
        let mut sample = SampleSource::new(now())?;
        crate::source::sample::begin_log(&sample, &mut appender)?;
        if let Some(end) = appender.writer().log().end() {
            let latest = BinlogStatus {
                file: end.file.name.clone(),
                offset: end.offset,
                gtids: end.executed.gtids,
            };
            pending_latest.resolve(end.file.timeline, &latest)?;
        }
        loop {
            appender.append(sample.take())?;
            runtime::sleep(TRANSACTION_INTERVAL).await;
            sample.timestamp = now();
            sample.add_transaction();
        }
    };
    let Err::<std::convert::Infallible, Box<dyn Error>>(error) = playing.await;
    tracing::error!("the sample source has stopped: {error}");
}

fn introduce(address: SocketAddr, http: Option<SocketAddr>) -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(
        out,
        "A sample source inserts into shop.orders, shop.products, shop.audit and crm.people."
    )?;
    writeln!(
        out,
        "The relay stores its binlog once, and serves four subscriptions on {address}:\n"
    )?;
    for (name, include, exclude) in SUBSCRIPTIONS {
        match (include, exclude) {
            ("", _) => writeln!(out, "  {name:<11} no filter")?,
            (_, "") => writeln!(out, "  {name:<11} include {include}")?,
            _ => writeln!(out, "  {name:<11} include {include}, exclude {exclude}")?,
        }
    }
    writeln!(
        out,
        "\n`{WITH_SNAPSHOT}` starts with a snapshot of the rows that the tables already have."
    )?;
    if let Some(http) = http {
        writeln!(out, "\nWatch it in a browser at http://{http}/")?;
    }
    writeln!(
        out,
        "\nTo attach your own client, run the demo with `--seconds 0`, and beside it:\n"
    )?;
    let (host, port) = (address.ip(), address.port());
    writeln!(
        out,
        "  mysqlbinlog --read-from-remote-server --host={host} --port={port} --user=shop \
         --stop-never -v sample.000001"
    )
}

fn subscribe(name: &'static str, relay: &Relay) -> Rc<RefCell<Received>> {
    let subscription = Arc::clone(&relay.relay_state().subscription_set().subscriptions[name]);
    let address = relay.mysql_address();
    let tally = Rc::new(RefCell::new(Received::default()));
    let counted = Rc::clone(&tally);
    runtime::spawn(async move {
        let outcome = match name {
            WITH_SNAPSHOT => snapshot::follow(&subscription, &counted).await,
            _ => follow(name, address, &counted).await,
        };
        if let Err(error) = outcome {
            counted.borrow_mut().failure = Some(error.to_string());
        }
    });
    tally
}

async fn follow(
    name: &str,
    address: SocketAddr,
    tally: &RefCell<Received>,
) -> Result<(), Box<dyn Error>> {
    let url: ServerUrl = format!("mysql://{name}@{address}").parse()?;
    let connection = Connection::open_as(&url, "binrelay-demo").await?;
    let mut stream = connection.dump(1, ("", 4), Duration::from_secs(5)).await?;
    let mut scanner = None;
    loop {
        match (stream.next().await?, &mut scanner) {
            (DumpItem::Format(event), _) => {
                scanner = Some(
                    EventScanner::new(Arc::new(FormatDescription::parse(&event)?), 0)
                        .ignoring_log_pos(),
                );
            }
            (DumpItem::Events(events), Some(scanner)) => {
                let (batch, mut tally) = (scanner.scan(&events)?, tally.borrow_mut());
                for entry in batch.entries() {
                    tally.transactions += u64::from(entry.txn_flags.ends_transaction());
                    if let Some(table) = entry.table().filter(|_| entry.kind.is_rows()) {
                        tally.count(&batch.tables()[table], 1);
                    }
                }
            }
            _ => {}
        }
    }
}

fn report(elapsed: Duration, tallies: &[Rc<RefCell<Received>>]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "\nAfter {} s:", elapsed.as_secs())?;
    for ((name, ..), tally) in SUBSCRIPTIONS.iter().zip(tallies) {
        let Received {
            transactions,
            existing_rows,
            inserts,
            failure,
        } = &*tally.borrow();
        if let Some(failure) = failure {
            return Err(io::Error::other(format!(
                "the client of `{name}` failed: {failure}"
            )));
        }
        let inserts: Vec<_> = inserts
            .iter()
            .map(|(table, count)| format!("{table} {count}"))
            .collect();
        let start = match *name {
            WITH_SNAPSHOT => format!("{existing_rows:>5} existing rows"),
            _ => format!("{transactions:>5} GTIDs"),
        };
        writeln!(out, "  {name:<11} {start}; inserts: {}", inserts.join(", "))?;
    }
    Ok(())
}
