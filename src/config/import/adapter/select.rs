//! The `sql` of an Elasticsearch mapping, if it only picks and renames the columns of one table and
//! of those that are joined to it.

use binlog::charset::Charset;
use cdc::sql::Dialect;
use cdc::sql::lexer::{Lexer, Token};

/// A column, and its field.
type Fields = Vec<(String, String)>;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Select {
    pub database: Option<String>,
    pub table: String,
    pub fields: Fields,
    pub has_star: bool,
    pub joins: Vec<LeftJoin>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct LeftJoin {
    pub database: Option<String>,
    pub table: String,
    /// A column of the main table, and the one of this table that equals it.
    pub on: Vec<(String, String)>,
    pub fields: Fields,
    /// The fields that GROUP_CONCAT makes.
    pub lists: Fields,
}

/// A joined table or subquery, as the outer SELECT sees it.
struct Joined {
    join: LeftJoin,
    alias: String,
    /// What a subquery selects: each column, its name, and whether it is concatenated.
    selected: Option<Vec<(String, String, bool)>>,
}

fn lacks(what: &str) -> String {
    format!("its `sql` has {what}, and the sink only copies columns from a row and its lookups")
}

/// Splits at the tokens that are `word` and outside parentheses.
fn split<'t, 'a>(tokens: &'t [Token<'a>], word: &str) -> Vec<&'t [Token<'a>]> {
    let mut depth = 0;
    Vec::from_iter(tokens.split(|it| {
        depth += i32::from(it.is("(")) - i32::from(it.is(")"));
        depth == 0 && it.is(word)
    }))
}

/// The selected items, and what follows FROM.
fn items_and_tables<'t, 'a>(
    tokens: &'t [Token<'a>],
) -> Result<(Vec<&'t [Token<'a>]>, &'t [Token<'a>]), String> {
    match split(tokens, "FROM")[..] {
        [[word, items @ ..], tables] if word.is("SELECT") => Ok((split(items, ","), tables)),
        _ => Err("its `sql` is not a SELECT".into()),
    }
}

impl Select {
    /// The error completes "it is left out, since ...".
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let tokens: Vec<_> = Lexer::new(text.as_bytes(), Dialect::default()).collect();
        let tokens = tokens.split(|it| it.is(";")).next().unwrap_or_default();
        if tokens
            .iter()
            .any(|it| it.is_any(&["WHERE", "HAVING", "LIMIT", "DISTINCT"]))
            || split(tokens, "GROUP").len() > 1
        {
            return Err(lacks("a condition or a grouping"));
        }
        let (items, tables) = items_and_tables(tokens)?;
        let tables = split(tables, "LEFT");
        let (database, table, alias) =
            aliased(tables[0]).ok_or_else(|| lacks("a join other than LEFT JOIN"))?;
        let main = alias.unwrap_or(table.clone());
        let mut joined: Vec<_> = tables[1..]
            .iter()
            .map(|it| Joined::parse(it, &main))
            .collect::<Result<_, _>>()?;
        let mut select = Self {
            database,
            table,
            ..Self::default()
        };
        for item in items {
            match (item, aliased(item)) {
                ([star], _) if star.is("*") && joined.is_empty() => select.has_star = true,
                ([table, _, star], _) if star.is("*") && table.is(&main) => select.has_star = true,
                (_, Some((table, column, alias))) => {
                    let field = alias.unwrap_or(column.clone());
                    if table.is_none() && !joined.is_empty() {
                        return Err(format!(
                            "its `sql` does not say which table {column:?} is from"
                        ));
                    }
                    match joined.iter_mut().find(|it| {
                        table
                            .as_ref()
                            .is_some_and(|table| table.eq_ignore_ascii_case(&it.alias))
                    }) {
                        Some(joined) => match joined.column(&column)? {
                            (column, true) => joined.join.lists.push((column, field)),
                            (column, false) => joined.join.fields.push((column, field)),
                        },
                        None => select.fields.push((column, field)),
                    }
                }
                _ => return Err(lacks("an expression")),
            }
        }
        select.joins = joined.into_iter().map(|it| it.join).collect();
        Ok(select)
    }
}

impl Joined {
    /// `tokens` follow LEFT.
    fn parse(tokens: &[Token<'_>], main: &str) -> Result<Self, String> {
        let other_join = || lacks("a join other than LEFT JOIN with ON");
        let [_, rest] = split(tokens, "JOIN")[..] else {
            return Err(other_join());
        };
        let [table, condition] = split(rest, "ON")[..] else {
            return Err(other_join());
        };
        let (mut joined, groups) = match table.iter().rposition(|it| it.is(")")) {
            Some(end) if table[0].is("(") => {
                let alias = table
                    .last()
                    .and_then(|it| aliased(std::slice::from_ref(it)))
                    .ok_or_else(other_join)?;
                Self::subquery(&table[1..end], alias.1)?
            }
            _ => {
                let (database, table, alias) = aliased(table).ok_or_else(other_join)?;
                let alias = alias.unwrap_or(table.clone());
                (
                    Self {
                        join: LeftJoin {
                            database,
                            table,
                            ..LeftJoin::default()
                        },
                        alias,
                        selected: None,
                    },
                    None,
                )
            }
        };
        for equality in split(condition, "AND") {
            let sides: Vec<_> = split(equality, "=").into_iter().map(aliased).collect();
            let side = |name: &str| {
                let found = sides.iter().flatten().find(|it| {
                    it.0.as_ref()
                        .is_some_and(|it| it.eq_ignore_ascii_case(name))
                });
                found
                    .filter(|it| sides.len() == 2 && it.2.is_none())
                    .map(|it| it.1.clone())
            };
            match (
                side(main),
                side(&joined.alias)
                    .map(|it| joined.column(&it))
                    .transpose()?,
            ) {
                (Some(own), Some((other, false))) => joined.join.on.push((own, other)),
                _ => {
                    return Err(lacks(
                        "an ON that does not equate columns of the first table and the joined one",
                    ));
                }
            }
        }
        let on = &joined.join.on;
        let is_grouped_by_key = |groups: Vec<String>| {
            groups.len() == on.len() && on.iter().all(|it| groups.contains(&it.1.to_lowercase()))
        };
        match groups.is_none_or(is_grouped_by_key) {
            true => Ok(joined),
            false => Err(lacks("a GROUP BY of other columns than its ON has")),
        }
    }

    /// Also gives its GROUP BY columns in lower case, if it aggregates.
    fn subquery(
        tokens: &[Token<'_>],
        alias: String,
    ) -> Result<(Self, Option<Vec<String>>), String> {
        let (items, rest) = items_and_tables(tokens)?;
        let parts = split(rest, "GROUP");
        let (database, table, _) =
            aliased(parts[0]).ok_or_else(|| lacks("a subquery of several tables"))?;
        let mut selected = Vec::new();
        for item in items {
            let found = match (item, item.iter().rposition(|it| it.is(")"))) {
                ([name, open, ..], Some(end)) if name.is("GROUP_CONCAT") && open.is("(") => {
                    let argument = item[2..end]
                        .split(|it| it.is_any(&["ORDER", "SEPARATOR"]))
                        .next();
                    let name = item.last().and_then(|it| aliased(std::slice::from_ref(it)));
                    argument
                        .and_then(aliased)
                        .zip(name)
                        .map(|(column, name)| (column.1, name.1, true))
                }
                _ => aliased(item)
                    .map(|(_, column, name)| (column.clone(), name.unwrap_or(column), false)),
            };
            selected.push(found.ok_or_else(|| lacks("an expression"))?);
        }
        let groups = parts.get(1).and_then(|it| it.get(1..)).map(|it| {
            Vec::from_iter(
                split(it, ",")
                    .into_iter()
                    .map(|it| aliased(it).unwrap_or_default().1.to_lowercase()),
            )
        });
        let groups = groups.or(selected.iter().any(|it| it.2).then(Vec::new));
        let join = LeftJoin {
            database,
            table,
            ..LeftJoin::default()
        };
        Ok((
            Self {
                join,
                alias,
                selected: Some(selected),
            },
            groups,
        ))
    }

    /// The table's column that the outer SELECT calls `name`, and whether it is concatenated.
    fn column(&self, name: &str) -> Result<(String, bool), String> {
        let Some(selected) = &self.selected else {
            return Ok((name.to_owned(), false));
        };
        let found = selected.iter().find(|it| it.1.eq_ignore_ascii_case(name));
        (found.map(|it| (it.0.clone(), it.2)))
            .ok_or_else(|| format!("the subquery {} selects no {name:?}", self.alias))
    }
}

/// `[qualifier.]name [[AS] alias]`.
fn aliased(tokens: &[Token<'_>]) -> Option<(Option<String>, String, Option<String>)> {
    let name = |token: &Token<'_>| {
        let is_value = token.is_any(&["NULL", "TRUE", "FALSE", "CURRENT_TIMESTAMP"]);
        let name = token
            .name(Charset::Utf8mb4)
            .filter(|_| token.can_be_name() && !is_value);
        name.map(String::from)
    };
    let (qualifier, rest) = match tokens {
        [qualifier, dot, rest @ ..] if dot.is(".") => (Some(name(qualifier)?), rest),
        _ => (None, tokens),
    };
    let (first, rest) = rest.split_first()?;
    let alias = match rest {
        [] => None,
        [alias] => Some(name(alias)?),
        [word, alias] if word.is("AS") => match alias.text {
            [b'\'' | b'"', inner @ .., _] => Some(String::from_utf8_lossy(inner).into_owned()),
            _ => Some(name(alias)?),
        },
        _ => return None,
    };
    Some((qualifier, name(first)?, alias))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_and_aliases_are_read() {
        let select =
            Select::parse("select a.id as _id, `a`.`x y` z,\n n AS 'm', o from shop.`user` a;")
                .unwrap();
        let fields = [("id", "_id"), ("x y", "z"), ("n", "m"), ("o", "o")];
        assert_eq!(
            select.fields,
            fields.map(|(a, b)| (a.to_owned(), b.to_owned()))
        );
        assert_eq!(
            (select.database.unwrap(), select.table),
            ("shop".into(), "user".into())
        );
    }

    #[test]
    fn left_joins_are_read() {
        let select = Select::parse(
            "select a.id, b.name role, c.labels from user a left join role b on b.id = a.role_id \
             left outer join (select user_id as u, group_concat(label order by id desc separator ';') as labels \
             from other.label group by user_id) c on c.u = a.id",
        );
        let pair = |a: &str, b: &str| vec![(a.to_owned(), b.to_owned())];
        let role = LeftJoin {
            table: "role".into(),
            on: pair("role_id", "id"),
            fields: pair("name", "role"),
            ..LeftJoin::default()
        };
        let labels = LeftJoin {
            database: Some("other".into()),
            table: "label".into(),
            on: pair("id", "user_id"),
            fields: Vec::new(),
            lists: pair("label", "labels"),
        };
        assert_eq!(select.unwrap().joins, [role, labels]);
    }

    #[test]
    fn whatever_computes_is_refused() {
        for text in [
            "",
            "from",
            "select a from t, u",
            "select a from t left join u on t.a = u.a",
            "select t.a from t join u on t.a = u.a",
            "select t.a from t left join u on t.a > u.a",
            "select t.a from t left join u on t.a = u.a or t.b = u.b",
            "select t.a from t left join u on t.a = u.a left join v on v.b = u.b",
            "select t.a from t left join (select a, count(b) n from u group by a) x on t.a = x.a",
            "select t.a from t left join (select a, group_concat(b) n from u group by c) x on t.a = x.a",
            "select a from t where a > 1",
            "select concat(a, b) c from t",
            "select a * b from t",
            "select 1 as one from t",
            "select 'x' kind from t",
            "select null as a from t",
            "select (select 1 from u) a from t",
        ] {
            assert!(Select::parse(text).is_err(), "{text}");
        }
    }
}
