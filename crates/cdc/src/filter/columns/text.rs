//! The rules as text, so that a relay can finish a transaction under those that began it.

use jiff::fmt::temporal::{DateTimeParser, DateTimePrinter};
use serde::{Deserialize, Serialize};

use super::{ColumnList, ColumnRule, ColumnRules, RuleAction};

/// One rule, without the key of its hashes. This is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleText {
    IncludeColumns(String, Vec<String>),
    ExcludeColumns(String, Vec<String>),
    Masks(String, Vec<(String, String)>),
    Rows(String, String),
    /// That of the conditions, if it is set.
    TimeZone(String),
}

impl ColumnRules {
    pub fn texts(&self) -> Vec<RuleText> {
        let text = |rule: &ColumnRule| {
            let (tables, columns) = (rule.list.tables.clone(), rule.list.columns.clone());
            match &rule.action {
                RuleAction::Include => RuleText::IncludeColumns(tables, columns),
                RuleAction::Exclude => RuleText::ExcludeColumns(tables, columns),
                RuleAction::Mask(masks) => RuleText::Masks(
                    tables,
                    columns
                        .into_iter()
                        .zip(masks.iter().map(|it| it.to_string()))
                        .collect(),
                ),
                RuleAction::Rows(_, text) => RuleText::Rows(tables, text.clone()),
            }
        };
        let zone = self.time_zone.as_ref().filter(|_| self.has_conditions());
        let zone = zone.and_then(|it| DateTimePrinter::new().time_zone_to_string(it).ok());
        Vec::from_iter(
            self.rules
                .iter()
                .map(text)
                .chain(zone.map(RuleText::TimeZone)),
        )
    }

    /// Other rules, with the key of these.
    pub fn with_texts(&self, texts: &[RuleText]) -> Result<Self, String> {
        let mut all = Self {
            rules: Vec::new(),
            time_zone: None,
            ..self.clone()
        };
        for text in texts {
            let list = |action, tables, columns: &[String]| {
                ColumnList::new(tables, columns.iter().map(String::as_str))
                    .map(|list| ColumnRule { action, list })
            };
            match text {
                RuleText::IncludeColumns(tables, columns) => {
                    all.rules.push(list(RuleAction::Include, tables, columns)?)
                }
                RuleText::ExcludeColumns(tables, columns) => {
                    all.rules.push(list(RuleAction::Exclude, tables, columns)?)
                }
                RuleText::Masks(tables, masks) => {
                    let parsed = masks
                        .iter()
                        .map(|(column, mask)| Ok((&**column, mask.parse()?)));
                    all.add_masks(tables, parsed.collect::<Result<_, String>>()?)?;
                }
                RuleText::Rows(tables, text) => all.add_condition(tables, text)?,
                RuleText::TimeZone(name) => {
                    let zone = DateTimeParser::new().parse_time_zone(name);
                    all.time_zone = Some(zone.map_err(|it| it.to_string())?);
                }
            }
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::{Offset, TimeZone};

    use super::*;

    #[test]
    fn earlier_conditions_keep_their_time_zone() {
        let zones = [
            None,
            Some(TimeZone::fixed(Offset::constant(-3))),
            TimeZone::get("Asia/Tokyo").ok(),
        ];
        for time_zone in zones {
            let mut earlier = ColumnRules {
                time_zone,
                ..ColumnRules::default()
            };
            earlier
                .add_condition("shop.t", "at > '2026-01-01'")
                .unwrap();
            let current = ColumnRules {
                time_zone: TimeZone::get("Europe/Oslo").ok(),
                ..ColumnRules::default()
            };
            let restored = current.with_texts(&earlier.texts()).unwrap();
            assert_eq!(restored.time_zone, earlier.time_zone);
        }
    }
}
