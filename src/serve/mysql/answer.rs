//! Answers the statements that clients send before a dump. None reaches the source.

use std::collections::BTreeMap;

use super::Session;
use super::login::served_version;
use super::select::{string_value, variable_name};
use crate::binlog::format::ServerVersion;
use crate::protocol::mysql::reply::{Column, ResultSet, Row, ServerError};
use crate::sql::Dialect;
use crate::sql::lexer::{Lexer, Token, TokenKind};

const TOKENS_MAX: usize = 1024;
const USER_VARIABLES_MAX: usize = 64;
const USER_VARIABLE_LEN_MAX: usize = 64 << 10;

/// A session's user variables, by lower-case name.
#[derive(Default)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// A setting that newer clients spell `@source_...` and older ones `@master_...`.
    pub fn of_source(&self, name: &str) -> Option<&str> {
        self.get(&format!("source_{name}"))
            .or_else(|| self.get(&format!("master_{name}")))
    }
}

pub fn not_supported() -> ServerError {
    let message = "binrelay answers only the statements that set up replication; send this one \
                   to the source";
    ServerError::new(ServerError::NOT_SUPPORTED, message)
}

impl Session {
    /// `None` stands for OK.
    pub(super) fn answer(&mut self, text: &[u8]) -> Result<Option<ResultSet>, ServerError> {
        let tokens: Vec<_> = Lexer::new(text, Dialect::default())
            .take(TOKENS_MAX)
            .collect();
        let tokens = match &tokens[..] {
            all if all.len() == TOKENS_MAX => return Err(not_supported()),
            [statement @ .., last] if last.is(";") => statement,
            all => all,
        };
        match tokens {
            [verb, rest @ ..] if verb.is("SELECT") => self.select(text, rest).map(Some),
            [verb, rest @ ..] if verb.is("SHOW") => self.show(rest).map(Some),
            [verb, rest @ ..] if verb.is("SET") => self.set(rest).map(|()| None),
            [verb, ..] if verb.is_any(&["BEGIN", "COMMIT", "ROLLBACK", "USE"]) => Ok(None),
            _ => Err(not_supported()),
        }
    }

    /// Keeps user variables. Session settings have nothing to act on here.
    fn set(&mut self, tokens: &[Token<'_>]) -> Result<(), ServerError> {
        for assignment in super::select::split_list(tokens) {
            let Some((target, rest)) = assignment.split_first() else {
                continue;
            };
            let is_global = target.text.to_ascii_lowercase().starts_with(b"@@global.");
            if is_global || target.is_any(&["GLOBAL", "PERSIST", "PERSIST_ONLY", "PASSWORD"]) {
                return Err(not_supported());
            }
            let Some((name, false)) = variable_name(target) else {
                continue;
            };
            let skipped = rest
                .iter()
                .take_while(|token| token.is_any(&[":", "="]))
                .count();
            let value = self.evaluate(&rest[skipped..])?;
            let variables = &mut self.variables.0;
            variables.remove(&name);
            if let Some(value) = value {
                if variables.len() == USER_VARIABLES_MAX
                    || name.len() + value.len() > USER_VARIABLE_LEN_MAX
                {
                    let message = "binrelay keeps 64 user variables of 64 KiB at most";
                    return Err(ServerError::new(ServerError::NOT_SUPPORTED, message));
                }
                variables.insert(name, value);
            }
        }
        Ok(())
    }

    fn show(&self, tokens: &[Token<'_>]) -> Result<ResultSet, ServerError> {
        let is = |words: &str| {
            tokens.len() == words.split(' ').count()
                && tokens
                    .iter()
                    .zip(words.split(' '))
                    .all(|(token, word)| token.is(word))
        };
        let log = &self.source().log;
        if is("MASTER STATUS") || is("BINARY LOG STATUS") || is("BINLOG STATUS") {
            let mut columns = vec!["File", "#Position", "Binlog_Do_DB", "Binlog_Ignore_DB"];
            let end = log.end().ok_or_else(not_supported)?;
            let mut row = vec![
                end.file.name.clone(),
                end.offset.to_string(),
                "".into(),
                "".into(),
            ];
            if !end.file.format.version.is_mariadb() {
                columns.push("Executed_Gtid_Set");
                row.push(end.progress.gtids.to_string());
            }
            return Ok(table(&columns, [row]));
        }
        if is("BINARY LOGS") || is("MASTER LOGS") {
            let rows = (log.files().into_iter())
                .map(|file| vec![file.name.clone(), log.readable_len(&file).to_string()]);
            return Ok(table(&["Log_name", "#File_size"], rows));
        }
        if is("WARNINGS") {
            return Ok(table(&["Level", "#Code", "Message"], []));
        }
        let scope_len = tokens
            .iter()
            .take_while(|it| it.is_any(&["GLOBAL", "SESSION"]))
            .count();
        match &tokens[scope_len..] {
            [word, condition @ ..] if word.is("VARIABLES") => self.show_variables(condition),
            _ => Err(not_supported()),
        }
    }

    /// Takes `LIKE 'x'`, and a WHERE that compares `Variable_name` with strings.
    fn show_variables(&self, condition: &[Token<'_>]) -> Result<ResultSet, ServerError> {
        let allowed = [
            "LIKE",
            "WHERE",
            "Variable_name",
            "IN",
            "OR",
            "=",
            "(",
            ",",
            ")",
        ];
        if !condition
            .iter()
            .all(|it| it.kind == TokenKind::String || it.is_any(&allowed))
        {
            return Err(not_supported());
        }
        let patterns: Vec<_> = condition.iter().filter_map(string_value).collect();
        let rows = (self.system_variables().into_iter())
            .filter(|(name, _)| patterns.is_empty() || patterns.iter().any(|it| is_like(name, it)))
            .map(|(name, value)| vec![name, value]);
        Ok(table(&["Variable_name", "Value"], rows))
    }

    /// The source's settings, and the relay's own identity and log.
    pub(super) fn system_variables(&self) -> BTreeMap<String, String> {
        let (source, identity) = (self.source(), &self.core.catalog.identity);
        let (Some((_, server)), Some(end)) = (source.log.server(), source.log.end()) else {
            return BTreeMap::new();
        };
        let version = served_version(source).unwrap_or_default();
        let executed = end.progress.gtids.to_string();
        let mut all = server.variables;
        let mut add = |name: &str, value: &str| all.insert(name.into(), value.into());
        if ServerVersion::parse(&version).is_mariadb() {
            add("gtid_binlog_pos", &executed);
            add("gtid_current_pos", &executed);
        } else {
            let purged = source
                .log
                .files()
                .first()
                .map(|file| file.before.gtids.to_string());
            add("gtid_executed", &executed);
            add("gtid_purged", &purged.unwrap_or_default());
            add("server_uuid", &identity.uuid);
        }
        add(
            "binlog_checksum",
            if end.file.format.has_checksums {
                "CRC32"
            } else {
                "NONE"
            },
        );
        add("log_bin", "ON");
        add("max_allowed_packet", "1073741824");
        add("server_id", &identity.server_id.to_string());
        add(
            "version",
            version.strip_prefix("5.5.5-").unwrap_or(&version),
        );
        all
    }
}

/// A name that starts with `#` is that of an integer column.
fn table(columns: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> ResultSet {
    let column = |name: &&str| Column {
        name: name.trim_start_matches('#').into(),
        is_integer: name.starts_with('#'),
    };
    ResultSet {
        columns: columns.iter().map(column).collect(),
        rows: rows
            .into_iter()
            .map(|row| row.into_iter().map(Some).collect::<Row>())
            .collect(),
    }
}

/// SQL's LIKE for variable names, in which `_` is only ever meant as itself.
fn is_like(name: &str, pattern: &str) -> bool {
    let pattern = pattern.to_ascii_lowercase();
    let Some((first, others)) = pattern.split_once('%') else {
        return name == pattern;
    };
    let (middle, last) = others.rsplit_once('%').unwrap_or(("", others));
    let inner = name
        .strip_prefix(first)
        .and_then(|rest| rest.strip_suffix(last));
    let find_part = |rest: Option<_>, part| Some(str::split_once(rest?, part)?.1);
    middle.split('%').fold(inner, find_part).is_some()
}

#[cfg(test)]
mod tests {
    #[test]
    fn like_takes_percent_signs_anywhere() {
        for (pattern, matches) in [
            ("SERVER_ID", true),
            ("%", true),
            ("s%r%_id", true),
            ("server", false),
            ("%x%", false),
        ] {
            assert_eq!(super::is_like("server_id", pattern), matches, "{pattern}");
        }
    }
}
