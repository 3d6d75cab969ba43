//! A digest of each value in a section, so that a reload can tell what has changed.

use ring::digest::{Context, SHA256};

use super::document::Entry;
use super::{ConfigError, variables};
use crate::relay::settings::ConfigDigests;

pub(super) fn of(section: &Entry<'_>) -> Result<ConfigDigests, ConfigError> {
    let digest = |entry: &Entry<'_>| {
        let mut context = Context::new(&SHA256);
        add(entry, &mut context);
        (entry.key.to_owned(), context.finish().as_ref().to_vec())
    };
    let own = section.children()?;
    let of_sink = section.get("sink").and_then(|it| it.children().ok());
    let of_sink = of_sink.iter().flatten().map(digest);
    let of_sink = of_sink.map(|(key, it)| (format!("sink.{key}"), it));
    Ok(ConfigDigests(
        own.iter().map(digest).chain(of_sink).collect(),
    ))
}

/// The environment cannot change while the relay runs, so variables stay as they are written,
/// unless there is a file among them.
fn add(entry: &Entry<'_>, context: &mut Context) {
    for item in entry.items() {
        if let Ok(mut children) = item.children() {
            children.sort_by_key(|child| child.key);
            for child in children {
                context.update(format!("{:?}=[", child.key).as_bytes());
                add(&child, context);
                context.update(b"]");
            }
        } else {
            let text = item
                .template()
                .map(|text| match variables::names_file(text) {
                    true => format!("{text}{}", item.text().unwrap_or_default()),
                    false => text.to_owned(),
                });
            match text.or_else(|_| item.parse(|text| Ok(text.to_owned()))) {
                Ok(text) => context.update(format!("{text:?}").as_bytes()),
                // A list within a list.
                Err(_) => add(&item, context),
            }
        }
        context.update(b",");
    }
}
