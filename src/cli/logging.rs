//! What goes to standard error. Messages quote names from databases and peers, which stay text.

use tracing::Level;
use tracing_subscriber::fmt::format::debug_fn;

/// `BINRELAY_LOG` overrides `level`.
pub fn start(level: Level) {
    let chosen = std::env::var("BINRELAY_LOG")
        .ok()
        .and_then(|it| it.parse().ok());
    let one_line = debug_fn(|out, _, value| out.write_str(&printable(&format!("{value:?}"))));
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .with_max_level(chosen.unwrap_or(level))
        .with_target(false)
        .fmt_fields(one_line)
        .init();
}

/// With control characters escaped, so that they neither start a line nor drive the terminal.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() {
            true => escaped.extend(character.escape_default()),
            false => escaped.push(character),
        }
    }
    escaped
}
