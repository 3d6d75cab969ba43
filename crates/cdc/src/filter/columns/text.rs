//! The rules as text, so that a relay can finish a transaction under those that began it.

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
        self.rules.iter().map(text).collect()
    }

    /// Other rules, with the key and the time zone of these.
    pub fn with_texts(&self, texts: &[RuleText]) -> Result<Self, String> {
        let mut all = Self {
            rules: Vec::new(),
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
            }
        }
        Ok(all)
    }
}
