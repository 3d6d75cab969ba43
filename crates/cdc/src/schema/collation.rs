//! The names of collations, and which one a statement means when it names none.

use binlog::charset::Charset;
use binlog::session::SessionVars;

/// The collations that a row condition can compare in, by id.
#[rustfmt::skip]
const NAMES: [(u16, &str); 15] = [
    (8, "latin1_swedish_ci"), (47, "latin1_bin"), (11, "ascii_general_ci"), (65, "ascii_bin"),
    (33, "utf8mb3_general_ci"), (83, "utf8mb3_bin"), (192, "utf8mb3_unicode_ci"),
    (214, "utf8mb3_unicode_520_ci"), (45, "utf8mb4_general_ci"), (46, "utf8mb4_bin"),
    (224, "utf8mb4_unicode_ci"), (246, "utf8mb4_unicode_520_ci"), (255, "utf8mb4_0900_ai_ci"),
    (309, "utf8mb4_0900_bin"), (63, "binary"),
];

/// Any other is called by its number.
pub(crate) fn name_of(id: u16) -> String {
    let known = NAMES.iter().find(|it| it.0 == id);
    known.map_or_else(|| format!("number {id}"), |it| it.1.into())
}

pub(crate) fn is_supported(name: &str) -> bool {
    NAMES.iter().any(|it| it.1 == name)
}

/// In lower case, and with `utf8mb3` for `utf8`.
pub fn normalized(name: &str) -> String {
    let name = name.to_lowercase();
    (name.strip_prefix("utf8_")).map_or(name.clone(), |rest| format!("utf8mb3_{rest}"))
}

/// `None` for a name such as `uca1400_ai_ci`, which suits several character sets.
pub fn charset_of(name: &str) -> Option<Charset> {
    Charset::from_name(name.split('_').next()?)
}

/// What a character set without COLLATE means, if that is known.
pub(super) fn default_of(charset: Charset, session: &SessionVars) -> Option<String> {
    Some(name_of(match charset {
        // `character_set_collations` can change them.
        _ if session.mariadb && session.server_version >= 110_200 => return None,
        Charset::Utf8mb4 if session.utf8mb4_collation != 0 => session.utf8mb4_collation,
        Charset::Utf8mb4 if !session.mariadb && session.server_version >= 80_000 => 255,
        Charset::Utf8mb4 => 45,
        Charset::Utf8mb3 => 33,
        Charset::Latin1 => 8,
        Charset::Ascii => 11,
        other => return Some(format!("the default of {}", other.name())),
    }))
}
