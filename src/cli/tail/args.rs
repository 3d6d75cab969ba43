//! The options of `binrelay tail`.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::tz::TimeZone;

use crate::binlog::gtid::Uuid;
use crate::change::Setup;
use crate::change::format::debezium::DecimalMode;
use crate::change::format::{Format, FormatOptions};
use crate::change::rules::{self, ChangeRules, DdlPattern, OnUnknownTable, Skip};
use crate::filter::columns::{ColumnLists, ColumnRules};
use crate::filter::expression::Expression;
use crate::filter::{Matcher, RuleKind, TableFilter, TableRules};
use crate::schema::Schemas;

#[derive(clap::Args)]
pub struct Args {
    /// Binlog files, oldest first
    #[arg(value_name = "FILE", required = true)]
    pub(super) inputs: Vec<PathBuf>,
    /// [default: text on a terminal, otherwise canal-json]
    #[arg(long)]
    pub(super) format: Option<Format>,
    /// What to do with rows whose columns cannot be named
    #[arg(long, value_name = "ACTION", default_value = "stop")]
    on_unknown_table: OnUnknownTable,
    /// The zone of TIMESTAMP values, such as Asia/Shanghai or +08:00
    #[arg(long, value_name = "ZONE", default_value = "UTC", allow_hyphen_values = true, value_parser = rules::parse_time_zone)]
    time_zone: TimeZone,
    /// Fill the gtid fields of Canal's formats, as its GTID mode does
    #[arg(long)]
    canal_gtids: bool,
    #[command(flatten)]
    debezium: DebeziumArgs,
    #[command(flatten)]
    filters: FilterArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "debezium-json")]
struct DebeziumArgs {
    /// The topic prefix
    #[arg(long, default_value = "main")]
    name: String,
    /// Give each key and value with its Kafka Connect schema
    #[arg(long)]
    schemas: bool,
    /// The form of DECIMAL values
    #[arg(long, value_name = "MODE", default_value = "precise")]
    decimal_handling_mode: DecimalMode,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters (each but --where may be repeated)")]
struct FilterArgs {
    /// A regular expression for the whole of database.table, or several with commas between
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Like --include, for tables to leave out
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Exact names to include
    #[arg(long, value_name = "NAMES")]
    tables: Vec<String>,
    /// Print only these columns of a table: db.table:a/b
    #[arg(long, value_name = "LIST")]
    include_columns: Vec<ColumnLists>,
    /// Leave out these columns of a table: db.table:a/b
    #[arg(long, value_name = "LIST")]
    exclude_columns: Vec<ColumnLists>,
    /// One of Canal's expressions, such as "entry.header.serverId == 7"
    #[arg(long = "where", value_name = "EXPRESSION", value_parser = Expression::compile)]
    condition: Option<Expression>,
    /// Kinds of change to leave out
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    skip: Vec<Skip>,
    /// Leave out DDL that this regular expression matches as a whole
    #[arg(long, value_name = "PATTERN")]
    skip_ddl: Vec<DdlPattern>,
    /// Print only transactions whose GTIDs have these server UUIDs
    #[arg(long, value_name = "UUIDS", value_delimiter = ',', value_parser = rules::parse_source_uuid)]
    include_gtid_sources: Vec<Uuid>,
    /// Leave out transactions whose GTIDs have these server UUIDs
    #[arg(long, value_name = "UUIDS", value_delimiter = ',', value_parser = rules::parse_source_uuid)]
    exclude_gtid_sources: Vec<Uuid>,
}

impl Args {
    /// With a schema history of its own, which is empty.
    pub(super) fn setup(&self, format: Format) -> Result<Setup, Box<dyn Error>> {
        let filters = &self.filters;
        let tables = TableRules {
            include: filters.include.clone(),
            exclude: filters.exclude.clone(),
            tables: filters.tables.clone(),
        };
        let filter = Arc::new(TableFilter::compile(&[tables])?);
        for (kind, lists) in [
            (RuleKind::Include, &filters.include),
            (RuleKind::Exclude, &filters.exclude),
            (RuleKind::Tables, &filters.tables),
        ] {
            for hint in lists.iter().flat_map(|list| kind.hints(list)) {
                tracing::warn!("{hint}");
            }
        }
        let rules = ChangeRules {
            columns: ColumnRules {
                include: filters.include_columns.iter().cloned().collect(),
                exclude: filters.exclude_columns.iter().cloned().collect(),
            },
            condition: filters.condition.clone(),
            skip: filters.skip.clone(),
            skip_ddl: filters.skip_ddl.clone(),
            include_gtid_sources: filters.include_gtid_sources.clone(),
            exclude_gtid_sources: filters.exclude_gtid_sources.clone(),
            on_unknown_table: self.on_unknown_table,
        };
        Ok(Setup {
            tables: [(Matcher::new(filter), 0)].into_iter().collect(),
            rules: Arc::new(rules),
            needs: format.needs(),
            schemas: Schemas::default(),
            advances_schemas: true,
        })
    }

    pub(super) fn format_options(&self) -> FormatOptions {
        FormatOptions {
            time_zone: self.time_zone.clone(),
            canal_gtids: self.canal_gtids,
            name: self.debezium.name.clone(),
            schemas: self.debezium.schemas,
            decimals: self.debezium.decimal_handling_mode,
        }
    }
}
