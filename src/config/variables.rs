//! `${NAME}` in strings.

use std::env::VarError;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

pub type Lookup<'a> = &'a dyn Fn(&str) -> Result<String, VarError>;

pub fn from_environment(name: &str) -> Result<String, VarError> {
    std::env::var(name)
}

pub fn expand(text: &str, lookup: Lookup<'_>) -> Result<String, String> {
    let mut output = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        output.push_str(before);
        if before.ends_with('$') {
            output.push('{');
            rest = after;
            continue;
        }
        // The text may be a password, so only a well-formed name is ever quoted.
        let (name, after) = after.split_once('}').filter(|(name, _)| is_name(name)).ok_or(
            "`${` must be followed by an environment variable's name and `}`; write `$${` for the characters themselves",
        )?;
        output += &lookup(name).map_err(|error| match error {
            VarError::NotPresent => format!("the environment variable {name} is not set; export it, or write the value in its place"),
            VarError::NotUnicode(_) => format!("the environment variable {name} is not UTF-8; set it again in UTF-8"),
        })?;
        rest = after;
    }
    Ok(output + rest)
}

/// Like [`expand`], but escapes what lands in the password, so that it may hold any character.
pub fn expand_url(url: &str, lookup: Lookup<'_>) -> Result<String, String> {
    let login_start = url.find("://").map_or(0, |at| at + 3);
    let start = url[login_start..].find(':').map(|at| login_start + at);
    let Some((start, end)) = start.zip(url.rfind('@')).filter(|(start, end)| start < end) else {
        return expand(url, lookup);
    };
    let escaping = |name: &str| {
        lookup(name).map(|value| utf8_percent_encode(&value, NON_ALPHANUMERIC).to_string())
    };
    Ok(expand(&url[..start], lookup)?
        + &expand(&url[start..end], &escaping)?
        + &expand(&url[end..], lookup)?)
}

pub fn is_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
