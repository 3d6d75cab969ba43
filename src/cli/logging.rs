//! The log on standard error. Messages quote names from databases and peers, so control characters
//! are escaped.

use std::fmt::{self, Write};
use std::sync::{Arc, Mutex};

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::{LookupSpan, Registry};
use tracing_subscriber::util::SubscriberInitExt;

use super::progress::{self, LogWriter};
use crate::store::lock;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

/// `BINRELAY_LOG` overrides `level`.
pub(super) fn start(level: Level, format: LogFormat) {
    let chosen = std::env::var("BINRELAY_LOG")
        .ok()
        .and_then(|it| it.parse().ok());
    let one_line = debug_fn(|out, _, value| out.write_str(&printable(&format!("{value:?}"))));
    let builder = tracing_subscriber::fmt()
        .with_writer(|| LogWriter)
        .log_internal_errors(false)
        .with_max_level(chosen.unwrap_or(level))
        .with_target(false)
        .fmt_fields(one_line);
    // These clients log each attempt to reconnect. Their callers report the outcome, once.
    let clients_level = chosen.map_or(LevelFilter::OFF, LevelFilter::from);
    let targets = Targets::new()
        .with_default(Level::TRACE)
        .with_targets(["lapin", "zookeeper_client"].map(|it| (it, clients_level)));
    match format {
        LogFormat::Text => builder.finish().with(targets).init(),
        LogFormat::Json => {
            progress::disable();
            std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
            builder
                .event_format(JsonLines)
                .finish()
                .with(targets)
                .init();
        }
    }
}

/// One object a line, with `time`, `level` and `message`.
struct JsonLines;

impl<S, N> FormatEvent<S, N> for JsonLines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = event.metadata().level().as_str().to_lowercase();
        let (time, message) = (
            jiff::Timestamp::now(),
            serde_json::Value::from(message(event)),
        );
        writeln!(
            out,
            r#"{{"time":"{time:.6}","level":"{level}","message":{message}}}"#
        )
    }
}

fn message(event: &Event<'_>) -> String {
    let mut text = String::new();
    event.record(&mut |_: &Field, value: &dyn fmt::Debug| _ = write!(text, "{value:?}"));
    text
}

/// Runs `work`, and gives each distinct warning that this thread would have logged meanwhile.
pub(super) fn collect_warnings<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    struct Collector(Arc<Mutex<Vec<String>>>);

    impl Layer<Registry> for Collector {
        fn on_event(&self, event: &Event<'_>, _: Context<'_, Registry>) {
            let (mut warnings, message) = (lock(&self.0), message(event));
            if *event.metadata().level() <= Level::WARN && !warnings.contains(&message) {
                warnings.push(message);
            }
        }
    }

    let warnings = Arc::default();
    let collector = Registry::default().with(Collector(Arc::clone(&warnings)));
    let outcome = tracing::subscriber::with_default(collector, work);
    (outcome, std::mem::take(&mut lock(&warnings)))
}

/// With control characters escaped, so that they neither start a line nor drive the terminal.
pub(super) fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() {
            true => escaped.extend(character.escape_default()),
            false => escaped.push(character),
        }
    }
    escaped
}
