//! The options of `binrelay tail`.

use std::error::Error;
use std::io::{self, IsTerminal};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use binlog::gtid::Uuid;
use binlog::position::LogOffset;
use cdc::change::format::debezium::options::{
    BigintUnsignedMode, BinaryMode, Converter, DebeziumOptions, DecimalMode, TimePrecisionMode,
};
use cdc::change::format::{ChangeFormat, FormatOptions};
use cdc::change::rules::{
    self, Booleans, ChangeRules, ConsumerNeeds, DdlPattern, OnUnknownTable, Skip,
};
use cdc::filter::columns::{ColumnLists, ColumnRules};
use cdc::filter::expression::Expression;
use cdc::filter::{RuleKind, TableFilter, TableRules};
use jiff::tz::TimeZone;

use super::bounds::{self, End};
use super::printer::Printer;
use super::stored::StoredLog;
use super::summary::Summary;
use super::{Job, Selection};
use crate::cli::progress;
use crate::config::{self, SubscriptionView};
use crate::feed::StartPosition;
use crate::limits::Limits;
use crate::source::SourceSettings;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Binlog files, oldest first, or mysql://user:password@host:3306
    #[arg(value_name = "FILE_OR_URL", required_unless_present = "config")]
    inputs: Vec<PathBuf>,
    /// [default: text on a terminal, otherwise canal-json]
    #[arg(long)]
    format: Option<ChangeFormat>,
    /// Print one line for each transaction, with its tables and their numbers of rows
    #[arg(long, conflicts_with_all = ["format", "snapshot"])]
    summary: bool,
    /// Where to begin in a relay's log or on a server: latest, earliest, binlog.000042:4, a GTID
    /// set, a time, or "15m ago" [default: latest]
    #[arg(long, value_name = "WHERE", value_parser = bounds::parse)]
    start: Option<StartPosition>,
    /// Where to stop: before a position or a time, such as "5m ago", or after a GTID set
    #[arg(long, value_name = "WHERE", value_parser = bounds::parse)]
    until: Option<StartPosition>,
    /// Print the rows that the tables already have, joined to their changes
    #[arg(long, conflicts_with_all = ["start", "until"])]
    snapshot: bool,
    /// Stop where the log or the server's binlog ends now, or after the rows of --snapshot
    #[arg(long)]
    no_follow: bool,
    /// Read the relay's own log through a subscription in this file. Filter options narrow it
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The subscription, if the file has several
    #[arg(long, value_name = "NAME", requires = "config")]
    subscription: Option<String>,
    /// Print passwords and their hashes. With -c, the subscription must ask for them too
    #[arg(long)]
    include_credentials: bool,
    /// What to do with rows whose columns cannot be named [default: stop]
    #[arg(long, value_name = "ACTION")]
    on_unknown_table: Option<OnUnknownTable>,
    /// The zone of TIMESTAMP values, such as Asia/Shanghai or +08:00 [default: UTC]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true, value_parser = rules::parse_time_zone)]
    time_zone: Option<TimeZone>,
    /// Fill the gtid fields of Canal's formats, as its GTID mode does
    #[arg(long)]
    canal_gtids: bool,
    /// Show no progress on the terminal
    #[arg(long)]
    no_progress: bool,
    /// How deeply a JSON value may be nested [default: 128, or more if the file's [limits] say so]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    json_depth: Option<u16>,
    /// The largest event or value to decompress, such as "2 GiB" [default: 1 GiB, or more if the
    /// file's [limits] say so]
    #[arg(long, value_name = "SIZE", value_parser = config::size)]
    decompressed_size: Option<u64>,
    #[command(flatten)]
    debezium: DebeziumArgs,
    #[command(flatten)]
    filters: FilterArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "debezium-json")]
struct DebeziumArgs {
    /// The topic prefix [default: the source's name, or main]
    #[arg(long)]
    name: Option<String>,
    /// Give each key and value with its Kafka Connect schema
    #[arg(long)]
    schemas: bool,
    /// The form of DECIMAL values
    #[arg(long, value_name = "MODE", default_value = "precise")]
    decimal_handling_mode: DecimalMode,
    /// The form of DATE, TIME and DATETIME values
    #[arg(
        long,
        value_name = "MODE",
        default_value = "adaptive_time_microseconds"
    )]
    time_precision_mode: TimePrecisionMode,
    /// The form of binary values
    #[arg(long, value_name = "MODE", default_value = "bytes")]
    binary_handling_mode: BinaryMode,
    /// The form of BIGINT UNSIGNED values
    #[arg(long, value_name = "MODE", default_value = "long")]
    bigint_unsigned_handling_mode: BigintUnsignedMode,
    /// Which columns give true and false [default: declared for plain files, otherwise none]
    #[arg(long, value_name = "COLUMNS")]
    booleans: Option<Booleans>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters (each but --where may be repeated)")]
struct FilterArgs {
    /// A regular expression for the whole of database.table, or several with commas between
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Like --include, for tables to exclude
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Exact names to include
    #[arg(long, value_name = "NAMES")]
    tables: Vec<String>,
    /// Print only these columns of a table, or of those that a pattern matches: db.table:a/b
    #[arg(long, value_name = "LIST")]
    include_columns: Vec<ColumnLists>,
    /// Like --include-columns, for columns to exclude
    #[arg(long, value_name = "LIST")]
    exclude_columns: Vec<ColumnLists>,
    /// One of Canal's expressions, such as "entry.header.serverId == 7"
    #[arg(long = "where", value_name = "EXPRESSION", value_parser = Expression::compile)]
    condition: Option<Expression>,
    /// Kinds of change to skip
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    skip: Vec<Skip>,
    /// Skip DDL that this regular expression matches as a whole
    #[arg(long, value_name = "PATTERN")]
    skip_ddl: Vec<DdlPattern>,
    /// Print only transactions whose GTIDs have these server UUIDs
    #[arg(long, value_name = "UUIDS", value_delimiter = ',', value_parser = rules::parse_source_uuid)]
    include_gtid_sources: Vec<Uuid>,
    /// Skip transactions whose GTIDs have these server UUIDs
    #[arg(long, value_name = "UUIDS", value_delimiter = ',', value_parser = rules::parse_source_uuid)]
    exclude_gtid_sources: Vec<Uuid>,
}

pub(crate) enum Input {
    Files(Vec<PathBuf>),
    /// With the parts of it that files were named for.
    Stored(StoredLog, Option<Vec<Range<LogOffset>>>),
    Server(Box<SourceSettings>),
}

impl Args {
    /// What to read, and what to do with it. Installs the limits.
    pub(super) fn resolve(self) -> Result<(Input, Job), Box<dyn Error>> {
        let load = |path: &PathBuf| config::load_subscription(path, self.subscription.as_deref());
        let subscription = self.config.as_ref().map(load).transpose()?;
        self.limits(subscription.as_ref()).install();
        let input = self.input(subscription.as_ref())?;
        self.start.iter().try_for_each(bounds::check_past)?;

        let (own_tables, mut rules) = self.filters.into_rules();
        rules.include_credentials = self.include_credentials;
        let (mut tables, mut name, mut zone) = (vec![own_tables], None, None);
        if let Some(subscription) = subscription {
            if self.include_credentials && !subscription.changes.include_credentials {
                let cause =
                    "options only narrow a subscription; set include_credentials in the file";
                return Err(cause.into());
            }
            tables.push(subscription.tables);
            rules = subscription.changes.narrowed(rules);
            (name, zone) = (Some(subscription.source), subscription.time_zone);
        }
        rules.on_unknown_table = self.on_unknown_table.unwrap_or(rules.on_unknown_table);
        // In plain files the DDL is the only source of a schema.
        let of_files = matches!(input, Input::Files(_)).then_some(Booleans::Declared);
        rules.booleans = self.debezium.booleans.or(rules.booleans).or(of_files);

        let is_terminal = io::stdout().is_terminal();
        let format = self.format.unwrap_or(match is_terminal || self.summary {
            true => ChangeFormat::Text,
            false => ChangeFormat::CanalJson,
        });
        let converter = match self.debezium.schemas {
            true => Converter::JsonWithSchema,
            false => Converter::Json,
        };
        let options = FormatOptions {
            time_zone: self.time_zone.or(zone).unwrap_or(TimeZone::UTC),
            canal_gtids: self.canal_gtids,
            name: (self.debezium.name.or(name)).unwrap_or_else(|| "main".into()),
            debezium: DebeziumOptions {
                key_converter: converter,
                value_converter: converter,
                decimals: self.debezium.decimal_handling_mode,
                time_precision: self.debezium.time_precision_mode,
                binary: self.debezium.binary_handling_mode,
                bigint_unsigned: self.debezium.bigint_unsigned_handling_mode,
                ..DebeziumOptions::default()
            },
        };
        let compile = |rules| TableFilter::compile(&[rules]).map(Arc::new);
        let end = End::new("--until", self.until)?;
        let job = Job {
            selection: Selection {
                filters: tables.into_iter().map(compile).collect::<Result<_, _>>()?,
                rules: Arc::new(rules),
                needs: ConsumerNeeds {
                    no_markers: matches!(
                        format,
                        ChangeFormat::CanalJson | ChangeFormat::DebeziumJson
                    ),
                    markers: self.summary,
                    ..format.needs()
                },
            },
            start: self.start,
            has_default_start: false,
            has_snapshot: self.snapshot,
            follows: !self.no_follow && !end.is_latest(),
            end,
            // Where the changes themselves appear, they are the sign of progress.
            shows_progress: !self.no_progress && !is_terminal && progress::is_enabled(),
            printer: match self.summary {
                true => Box::new(Summary::new(options.time_zone)),
                false => Box::new(Printer::new(format, options)?),
            },
        };
        Ok((input, job))
    }

    fn limits(&self, subscription: Option<&SubscriptionView>) -> Limits {
        let mut limits = Limits::default();
        if let Some(SubscriptionView {
            limits: of_relay, ..
        }) = subscription
        {
            // Never lower: this is how one looks at a value that the relay has stopped at.
            limits.json_depth = limits.json_depth.max(of_relay.json_depth);
            limits.decompressed_size = limits.decompressed_size.max(of_relay.decompressed_size);
        }
        limits.json_depth = self.json_depth.map_or(limits.json_depth, usize::from);
        limits.decompressed_size =
            (self.decompressed_size).map_or(limits.decompressed_size, |size| size as usize);
        limits
    }

    fn input(&self, subscription: Option<&SubscriptionView>) -> Result<Input, Box<dyn Error>> {
        let lineages =
            |it: &SubscriptionView| StoredLog::lineages(&it.data_dir, &it.source, &it.changes);
        let is_url = |input: &&PathBuf| input.to_str().is_some_and(|text| text.contains("://"));
        if let Some(url) = self.inputs.iter().find(is_url) {
            if self.inputs.len() > 1 {
                return Err("give either one URL or files".into());
            }
            let mut settings = config::for_url(&url.to_string_lossy(), PathBuf::new(), None)?;
            let mut source = settings.sources.swap_remove(0);
            source.lineages = subscription.map(lineages).unwrap_or_default();
            return Ok(Input::Server(source.into()));
        }
        if self.snapshot {
            let view = self
                .config
                .as_ref()
                .zip(subscription)
                .filter(|_| self.inputs.is_empty());
            let (path, view) =
                view.ok_or("--snapshot reads from a server; give its URL, or only -c")?;
            let mut source = config::load_source(path, &view.source)?;
            source.lineages = lineages(view);
            return Ok(Input::Server(source.into()));
        }
        if let (
            Some(path),
            Some(SubscriptionView {
                data_dir, source, ..
            }),
        ) = (&self.config, subscription)
        {
            let stored = StoredLog::open(data_dir, source);
            if self.inputs.is_empty() {
                return Ok(match stored? {
                    Some(log) => Input::Stored(log, None),
                    None => Input::Server(config::load_source(path, source)?.into()),
                });
            }
            // Files are how one reads what is left of a data directory that does not open.
            let stored = stored
                .inspect_err(|error| tracing::warn!("the schema history is not used: {error}"));
            if let Ok(Some(log)) = stored
                && let Some(ranges) = log.ranges_of(&self.inputs)
            {
                return Ok(Input::Stored(log, Some(ranges)));
            }
        }
        match self.start {
            None => Ok(Input::Files(self.inputs.clone())),
            Some(_) => Err("--start needs a server or a relay's log; other files are read from their beginning".into()),
        }
    }
}

impl FilterArgs {
    fn into_rules(self) -> (TableRules, ChangeRules) {
        let (columns, overlap) = ColumnRules::new(
            self.include_columns.into_iter().collect(),
            self.exclude_columns.into_iter().collect(),
        );
        let lists = [
            (RuleKind::Include, &self.include),
            (RuleKind::Exclude, &self.exclude),
            (RuleKind::Tables, &self.tables),
        ];
        let hints =
            (lists.iter()).flat_map(|(kind, lists)| lists.iter().flat_map(|list| kind.hints(list)));
        for hint in hints.chain(overlap) {
            tracing::warn!("{hint}");
        }
        let tables = TableRules {
            include: self.include,
            exclude: self.exclude,
            tables: self.tables,
        };
        let changes = ChangeRules {
            columns,
            conditions: Vec::from_iter(self.condition),
            skip: self.skip,
            skip_ddl: self.skip_ddl,
            include_gtid_sources: self.include_gtid_sources,
            exclude_gtid_sources: self.exclude_gtid_sources,
            ..ChangeRules::default()
        };
        (tables, changes)
    }
}
