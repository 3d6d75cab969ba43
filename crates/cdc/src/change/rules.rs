//! What a subscription omits from its changes, besides whole tables.

use std::str::FromStr;

use binlog::gtid::{Gtid, Uuid};
use binlog::table::TableName;
use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_syntax::hir::{Hir, Look};

use crate::filter::columns::ColumnRules;
use crate::filter::expression::Expression;
use crate::schema::table::{DataType, TableSchema, TypeKind};
use crate::sql::credentials;

/// A subscription's rules for its change stream, other than the table filter.
#[derive(Debug, Clone, Default)]
pub struct ChangeRules {
    pub columns: ColumnRules,
    /// The `where` expressions. An entry must pass all of them.
    pub conditions: Vec<Expression>,
    pub skip: Vec<Skip>,
    pub skip_ddl: Vec<DdlPattern>,
    pub include_gtid_sources: Vec<Uuid>,
    pub exclude_gtid_sources: Vec<Uuid>,
    /// Whether passwords and their hashes are delivered.
    pub include_credentials: bool,
    /// `None` is [`Booleans::None`], unless the input has another default.
    pub booleans: Option<Booleans>,
    pub on_unknown_table: OnUnknownTable,
}

/// Which integer columns are written as booleans, in formats that have them. A server describes a
/// BOOLEAN as TINYINT(1), so only the table's DDL distinguishes the two.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Booleans {
    /// Numbers throughout
    #[default]
    None,
    /// BOOLEAN and TINYINT(1)
    Tinyint1,
    /// Those that DDL in the log declares as BOOLEAN
    Declared,
}

impl Booleans {
    pub fn covers(self, ty: &DataType) -> bool {
        let is_like_boolean = ty.kind == TypeKind::TinyInt && ty.length == Some(1) && !ty.unsigned;
        match self {
            Self::None => false,
            Self::Tinyint1 => ty.is_spelled_boolean() || is_like_boolean,
            Self::Declared => ty.is_spelled_boolean(),
        }
    }
}

/// A kind of change that a subscription can omit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Skip {
    Insert,
    Update,
    Delete,
    Ddl,
    /// BEGIN, END and XA COMMIT
    Transaction,
    /// The SQL that a server logs beside rows
    StatementText,
}

/// What to do with rows whose columns cannot be named.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum OnUnknownTable {
    /// End with an error
    #[default]
    Stop,
    /// Skip the rows, with a warning
    Skip,
    /// Call the columns @1, @2 and so on
    Number,
}

/// What a stream's consumer requires and supports.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ConsumerNeeds {
    /// Statement-format DML stops the stream, and the SQL beside rows is omitted.
    pub rows_only: bool,
    /// A JSON value that cannot be rebuilt stops the stream, instead of being omitted.
    pub whole_values: bool,
    /// BEGIN and COMMIT are delivered whatever the rules say.
    pub markers: bool,
    /// The same, for a consumer whose batches may end between the two.
    pub counts_transactions: bool,
    /// The consumer has no use for BEGIN and COMMIT.
    pub no_markers: bool,
    /// The consumer applies JSON edits itself, so it does not need the rebuilt document.
    pub json_edits: bool,
    /// Tables and statements are filtered as for a replica, and DDL comes with its session.
    pub is_mirror: bool,
    /// The shadow tables of an online schema change pass with their base table, as for a mirror.
    pub shadow_tables: bool,
    /// The consumer gets a snapshot's definitions, and the beginning and end of each table.
    pub snapshot_events: bool,
    /// The consumer may enforce foreign keys, so a snapshot must give it parents before children.
    pub parents_first: bool,
    /// The consumer gets the changes of a table without a key before its copy too.
    pub keyless_changes: bool,
}

impl ChangeRules {
    /// The first configuration key in use that the MySQL port cannot apply.
    pub fn first_stream_filter(&self) -> Option<&'static str> {
        let keys = [
            ("where", self.conditions.is_empty()),
            ("skip", self.skip.is_empty()),
            ("skip_ddl", self.skip_ddl.is_empty()),
            ("include_gtid_sources", self.include_gtid_sources.is_empty()),
            ("exclude_gtid_sources", self.exclude_gtid_sources.is_empty()),
        ];
        let used = keys.into_iter().find(|(_, unused)| !unused);
        used.map(|(key, _)| key)
    }

    /// These rules, also omitting whatever `other` omits.
    pub fn narrowed(mut self, other: Self) -> Self {
        self.columns.narrow(other.columns);
        self.conditions.extend(other.conditions);
        self.skip.extend(other.skip);
        self.skip_ddl.extend(other.skip_ddl);
        self.exclude_gtid_sources.extend(other.exclude_gtid_sources);
        if self.include_gtid_sources.is_empty() {
            self.include_gtid_sources = other.include_gtid_sources;
        } else if !other.include_gtid_sources.is_empty() {
            // An empty list would include everything.
            let unwanted = self.include_gtid_sources.iter();
            let unwanted = unwanted.filter(|it| !other.include_gtid_sources.contains(it));
            self.exclude_gtid_sources.extend(unwanted);
        }
        self
    }

    /// Whether the column holds passwords or hashes that are not to be delivered.
    pub fn hides_secret(&self, table: &TableSchema, index: usize) -> bool {
        let (secrets, name) = (self.secrets_of(&table.name), &table.columns[index].name);
        // Where the names are not known, only an account's host and user are known to be safe.
        secrets
            .iter()
            .any(|it| name.eq_ignore_ascii_case(it) || (name.starts_with('@') && index >= 2))
    }

    pub(super) fn secrets_of(&self, name: &TableName) -> &'static [&'static str] {
        match self.include_credentials {
            true => &[],
            false => credentials::secret_columns(&name.database, &name.table),
        }
    }

    #[inline]
    pub(super) fn skips(&self, what: Skip) -> bool {
        self.skip.contains(&what)
    }

    /// A transaction without a MySQL GTID has no source, so no list holds it.
    pub(super) fn takes_source(&self, gtid: Option<&Gtid>) -> bool {
        let lists = |sources: &[Uuid]| matches!(gtid, Some(Gtid::MySql(origin, _)) if sources.contains(&origin.uuid));
        (self.include_gtid_sources.is_empty() || lists(&self.include_gtid_sources))
            && !lists(&self.exclude_gtid_sources)
    }
}

/// Matches the whole of a statement, ignoring case. A dot matches a line break too.
#[derive(Debug, Clone)]
pub struct DdlPattern(Regex);

impl DdlPattern {
    pub(super) fn matches(&self, statement: &str) -> bool {
        self.0.is_match(statement)
    }
}

impl FromStr for DdlPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let config = syntax::Config::new()
            .case_insensitive(true)
            .dot_matches_new_line(true);
        let tree = syntax::parse_with(text, &config).map_err(|error| error.to_string())?;
        let whole = Hir::concat(vec![Hir::look(Look::Start), tree, Hir::look(Look::End)]);
        let regex = Regex::builder().build_from_hir(&whole);
        regex
            .map(Self)
            .map_err(|error| format!("{error}; simplify the pattern"))
    }
}

pub fn parse_source_uuid(text: &str) -> Result<Uuid, String> {
    Uuid::parse(text.trim())
        .ok_or_else(|| format!("{text:?} is not a UUID; write the server's @@server_uuid"))
}

/// A name such as `Asia/Shanghai`, or an offset such as `+08:00`.
pub fn parse_time_zone(text: &str) -> Result<jiff::tz::TimeZone, String> {
    let zone = jiff::fmt::temporal::DateTimeParser::new().parse_time_zone(text);
    zone.map_err(|_| format!("{text:?} is not a time zone; write it as Asia/Shanghai or +08:00"))
}
