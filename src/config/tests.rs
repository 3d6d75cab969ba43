use std::env::VarError;
use std::time::Duration;

use super::*;
use crate::feed::StartPosition;
use crate::server::Password;

const EXAMPLE: &str = include_str!("../../conf/binrelay.toml");
const SOURCE: &str = "[source.main]\nurl = 'mysql://u:hunter2@db'\n";
const AWKWARD_PASSWORD: &str = "p@:/?#%41 ${X}\"é";

fn variable(name: &str) -> Result<String, VarError> {
    match name {
        "EMPTY" => Ok(String::new()),
        "URL" => Ok("mysql://u:p%41@db:1".to_owned()),
        _ if name.ends_with("_PASSWORD") => Ok(AWKWARD_PASSWORD.to_owned()),
        _ => Err(VarError::NotPresent),
    }
}

fn document(bytes: &[u8]) -> Result<Document<'static>, ConfigError> {
    Document::new(Path::new("etc/relay.toml"), bytes, &variable)
}

fn parse(bytes: impl AsRef<[u8]>) -> Result<Settings, ConfigError> {
    sections::settings(&document(bytes.as_ref())?)
}

#[test]
fn the_example_loads_without_warnings() {
    let document = document(EXAMPLE.as_bytes()).unwrap();
    let settings = sections::settings(&document).unwrap();
    assert_eq!(settings.data_dir, Path::new("etc/data"));
    assert_eq!(settings.sources[0].url.password.expose(), AWKWARD_PASSWORD);
    assert_eq!(settings.sources[0].retain_size, 100 << 30);
    let [everything, orders] = &settings.subscriptions[..] else {
        panic!("{settings:?}")
    };
    assert!(everything.rules.is_unfiltered() && everything.password.is_none());
    assert_eq!(orders.password, Some(Password::from_text(AWKWARD_PASSWORD)));
    assert_eq!(orders.rules.include, [r"shop\..*"]);
    assert!(document.into_warnings().is_empty());
}

#[test]
fn the_settings_that_the_example_comments_out_load_too() {
    let settings = parse(EXAMPLE.replace("\n#", "\n").replace("\n ", "\n# ")).unwrap();
    assert_eq!(settings.threads, Some(4));
    assert_eq!(settings.tls.unwrap().key, Path::new("etc/relay.key"));
    assert_eq!(settings.sources[0].listen.unwrap().port(), 3308);
}

#[test]
fn files_saved_on_windows_load_alike() {
    let expected = format!("{:?}", parse(EXAMPLE).unwrap());
    let text = format!("\u{FEFF}{}", EXAMPLE.replace('\n', "\r\n"));
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(format!("{:?}", parse(text).unwrap()), expected);
    assert_eq!(format!("{:?}", parse(utf16).unwrap()), expected);
}

#[test]
fn sections_keep_their_order_and_values_take_their_natural_forms() {
    let settings = parse(
        "data_dir = '/var/x'\n[listen]\nmysql = 'localhost:0'\nhttp = '127.0.0.1:0'\n\
         [source.z]\nurl = '${URL}'\nstart = 1970-01-01T00:01:00Z\n\
         [source.a]\nurl = 'mysql://u@db'\n\
         [subscription.s]\nsource = 'a'\npassword = 'a$${b}$'\ninclude = 'a\\.b, c\\.d'\nstart = 'earliest'",
    )
    .unwrap();
    assert_eq!(settings.data_dir, Path::new("/var/x"));
    assert_eq!(settings.sources[0].url.password.expose(), "pA");
    assert_eq!(settings.sources[0].start, StartPosition::Time(60));
    let subscription = &settings.subscriptions[0];
    assert_eq!(
        (subscription.source, &subscription.start),
        (1, &StartPosition::Earliest)
    );
    assert_eq!(subscription.password, Some(Password::from_text("a${b}$")));
    assert_eq!(subscription.rules.include, [r"a\.b, c\.d"]);
}

#[test]
fn errors_give_the_line_and_the_remedy_but_no_password() {
    for (added, line, expected) in [
        ("retain_sise = '1 GiB'", 3, "did you mean `retain_size`?"),
        ("# a\r# b", 3, "LF or CRLF"),
        ("zzz = 1", 3, "use one of: url, standby"),
        ("data_dir = 'x'", 3, "belongs above the first section"),
        (
            "url = 'mysql://u:hunter2@db'",
            3,
            "each key and section once",
        ),
        ("retain_size = 100", 3, "a number and a unit"),
        ("retain_age = '3 moons'", 3, "not a duration"),
        ("heartbeat = '2 h'", 3, "at most"),
        ("start = 'soon'", 3, "not a start"),
        (
            "standby = ['mysql://u:hunter2@db2:x']",
            3,
            "port is not a number",
        ),
        (
            "listen = '0.0.0.0:3307'",
            3,
            "listen.mysql, by default, already listens",
        ),
        ("[listen]\nmysql = 3307", 4, "not an IP address and port"),
        ("[listen]\nmysql = '127.0.0.1:11111'", 4, "its own port"),
        ("[tls]\nkey = 'k'", 3, "`certificate` is missing"),
        ("[source.b]", 3, "`url` is missing"),
        ("[source.b]\nurl = 'http://u:hunter2@db'", 4, "mysql://"),
        (
            "[source.b]\nurl = \"mysql://u:hunter2@db",
            4,
            "not valid TOML",
        ),
        (
            "[source.b]\nurl = 'mysql://u:${NOPE}@db'",
            4,
            "NOPE is not set",
        ),
        ("[source.Main]", 3, "only by case"),
        (
            "[source.b]\nurl = 'mysql://u:${file:/no/such}@db'",
            4,
            "cannot read /no/such",
        ),
        ("[subscriptions.s]", 3, "did you mean `subscription`?"),
        ("[subscription]\ninclude = 'a.b'", 4, "needs a name"),
        ("[[subscription]]", 3, "needs a name"),
        ("[subscription.'../s']", 3, "not safe as a directory name"),
        (
            "[subscription.s]\nsource = 'mian'",
            4,
            "did you mean `main`?",
        ),
        (
            "[subscription.s]\npassword = hunter2",
            4,
            "quotes around text",
        ),
        (
            "[subscription.s]\npassword = “hunter2”",
            4,
            "typographic quotes",
        ),
        (
            "[subscription.s]\npassword = ['hunter2']",
            4,
            "text in quotes",
        ),
        ("[subscription.s]\npassword = '${hunter2'", 4, "`$${`"),
        ("[subscription.s]\npassword = '${EMPTY}'", 4, "it is empty"),
        (
            "[subscription.s]\ninclude = '${EMPTY}'",
            4,
            "variable is empty",
        ),
        (
            "[subscription.s]\ninclude = \"shop\\..*\"",
            4,
            "single quotes",
        ),
        (
            "[subscription.s]\nexclude = [\n'a.b',\n'*.*',\n]",
            6,
            r"'.*\..*'",
        ),
        ("[subscription.s]\ntables = [1]", 4, "text in quotes"),
        (
            "[subscription.s]\nwhere = 'x'",
            4,
            "at character 1 of the expression",
        ),
        (
            "[subscription.s]\nexclude_columns = { shop.users = ['ssn'] }",
            4,
            "name in quotes",
        ),
        (
            "[subscription.s]\ninclude_columns = 'shop.users'",
            4,
            "db.table:a/b",
        ),
        (
            "[subscription.s]\nskip = ['deletes']",
            4,
            "did you mean `delete`",
        ),
        ("[subscription.s]\nskip_ddl = '('", 4, "unclosed group"),
        (
            "[subscription.s]\ninclude_gtid_sources = ['7']",
            4,
            "@@server_uuid",
        ),
        ("[subscription.s]\ntime_zone = 'Mars'", 4, "Asia/Shanghai"),
        (
            "[subscription.s.sink]\ntype = 'kafak'",
            4,
            "did you mean `kafka`",
        ),
    ] {
        let message = parse(format!("{SOURCE}{added}\n")).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("etc/relay.toml, line {line}: "))
                && message.contains(expected)
                && !message.contains("hunter2"),
            "{added}: {message}"
        );
    }
    assert!(parse("").unwrap_err().to_string().contains("no source"));
    assert!(
        parse(b"\n# caf\xE9")
            .unwrap_err()
            .to_string()
            .contains("line 2: the text is not UTF-8")
    );
    assert!(
        load(Path::new("no/such.toml"))
            .unwrap_err()
            .to_string()
            .starts_with("no/such.toml: cannot read")
    );
}

#[test]
fn a_doubtful_pattern_gets_a_warning_on_its_line() {
    let document =
        document(format!("{SOURCE}[subscription.s]\ninclude = 'shop.*'").as_bytes()).unwrap();
    sections::settings(&document).unwrap();
    let warnings = document.into_warnings();
    assert!(
        matches!(&warnings[..], [only] if only.line == Some(4) && only.message.contains(r"shop\..*")),
        "{warnings:?}"
    );
}

#[test]
fn rules_are_read_without_the_passwords() {
    let text =
        "[source.a]\nurl = '${NOPE}'\n[subscription.s]\npassword = '${NOPE}'\ntables = 'a.b'";
    let document = document(text.as_bytes()).unwrap();
    assert_eq!(sections::rules_of(&document, None).unwrap().tables, ["a.b"]);
    assert!(
        sections::rules_of(&document, Some("t"))
            .unwrap_err()
            .message
            .contains("no subscription `t`")
    );
}

#[test]
fn sizes_and_durations_need_a_clear_unit() {
    for (text, bytes) in [
        ("1.5 KiB", 1536),
        ("2g", 2 << 30),
        ("3 MB", 3_000_000),
        ("7 bytes", 7),
    ] {
        assert_eq!(values::size(text), Ok(bytes));
    }
    for (text, millis) in [
        ("7 days", 604_800_000),
        ("1h 30m", 5_400_000),
        ("0.25 S", 250),
    ] {
        assert_eq!(values::duration(text), Ok(Duration::from_millis(millis)));
    }
    for text in [
        "",
        "5",
        "-1 s",
        "0 B",
        "0 s",
        "1,5 GiB",
        "1 GiB 2",
        "1 é",
        "1e9 s",
        "999 years",
    ] {
        assert!(
            values::size(text).is_err() && values::duration(text).is_err(),
            "{text}"
        );
    }
    assert!(values::duration("1M").is_err());
}

#[test]
fn a_url_alone_gives_one_open_subscription_on_loopback() {
    let settings = for_url("mysql://u:p@db", "data".into(), None).unwrap();
    assert_eq!(
        (
            settings.sources[0].name.as_str(),
            settings.subscriptions[0].name.as_str()
        ),
        ("main", "default")
    );
    assert!(
        settings.listen.mysql.ip().is_loopback() && settings.subscriptions[0].rules.is_unfiltered()
    );
    assert!(
        for_url("db:3306", "data".into(), None)
            .unwrap_err()
            .to_string()
            .contains("mysql://")
    );
}

#[test]
fn a_damaged_file_loads_or_is_refused_by_name() {
    let mut random = fastrand::Rng::with_seed(11);
    let settings: Vec<_> = EXAMPLE
        .lines()
        .filter(|line| !line.starts_with('#'))
        .collect();
    for _ in 0..3_000 {
        let mut text: Vec<char> = settings.join("\n").chars().collect();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..text.len());
            text[at] = random
                .choice("'\"\\[]{}$=.,:@#\n\r09é订".chars().collect::<Vec<_>>())
                .unwrap();
        }
        if let Err(error) = parse(String::from_iter(text)) {
            assert!(error.to_string().starts_with("etc/relay.toml"), "{error}");
        }
    }
}

#[cfg(feature = "kafka")]
#[test]
fn the_example_of_sinks_loads_without_warnings() {
    let document = document(include_bytes!("../../conf/sinks.toml")).unwrap();
    let settings = sections::settings(&document).unwrap();
    let sinks = settings.subscriptions.iter().flat_map(|it| &it.sink);
    assert_eq!(sinks.count(), 3);
    assert!(document.into_warnings().is_empty());
}

#[cfg(feature = "sql")]
#[test]
fn the_example_of_sql_sinks_loads_without_warnings() {
    let document = document(include_bytes!("../../conf/sql.toml")).unwrap();
    let settings = sections::settings(&document).unwrap();
    let sinks = settings.subscriptions.iter().flat_map(|it| &it.sink);
    assert_eq!(sinks.count(), 2);
    assert!(document.into_warnings().is_empty());
}

#[test]
fn mistakes_in_a_sink_are_explained_without_its_passwords() {
    let rocket = |added: &str| format!("type = 'rocketmq'\nname_servers = 'a:1;b:2'\n{added}");
    let kafka = |added: &str| format!("type = 'kafka'\nbrokers = 'a:1'\ntopic = 't'\n{added}");
    let mut cases = vec![
        (rocket(""), "`topic` is missing"),
        (rocket("topic = 'a.b'"), "does not allow the name"),
        (rocket("topic = 't'\npartitions = 0"), "a number from 1"),
        (
            rocket("topic = 't'\ndynamic_topic = 't:('"),
            "lacks its `)`",
        ),
        (rocket("secret_key = 'hunter2'"), "give both"),
        (
            rocket("topic = 't'\n[subscription.s]\npassword = 'hunter2'"),
            "accepts no login",
        ),
        (
            "type = 'rocketmq'\nname_servers = 'u:hunter2@a:1'".into(),
            "hosts with ports",
        ),
    ];
    if cfg!(feature = "kafka") {
        cases.extend([
            (kafka("properties.acks = 1"), "all replicas"),
            (kafka("properties.sasl.pasword = 'hunter2'"), "No such"),
            (
                kafka("properties.compression.type = 'hunter2'"),
                "Invalid value",
            ),
        ]);
    } else {
        cases.push((kafka(""), "--features kafka`"));
    }
    if cfg!(all(feature = "kafka", not(feature = "kafka-tls"))) {
        let wanted = [
            "security.protocol = 'SASL_SSL'",
            "sasl.mechanism = 'SCRAM-SHA-256'",
            "ssl.key.password = 'hunter2'",
        ];
        cases.extend(wanted.map(|it| (kafka(&format!("properties.{it}")), "--features kafka-tls")));
    }
    let sql = |url: &str, added: &str| format!("type = 'sql'\nurl = '{url}'\n{added}");
    if cfg!(feature = "sql") {
        cases.extend([
            (
                sql("oracle://u:hunter2@h", ""),
                "not for MySQL or PostgreSQL",
            ),
            (
                sql(
                    "postgres://u:hunter2@h",
                    "mirror = true\ntypes = { int = 'int; DROP' }",
                ),
                "not a PostgreSQL type",
            ),
            (
                sql("mysql://u@h", "mirror = true\non_delete = 'mark'"),
                "exactly the source's columns",
            ),
            (
                sql("mysql://u:hunter2@h/d", "mirror = true"),
                "remove the database",
            ),
            (
                sql("mysql://u@h", "mirror = true\ntarget = 't'"),
                "keeps the source's",
            ),
            (
                sql("mysql://u@h", "position_table = 'd.'"),
                "not a table's name",
            ),
        ]);
    } else {
        cases.push((sql("mysql://u@h", ""), "--features sql`"));
    }
    for (sink, expected) in cases {
        let error = parse(format!("{SOURCE}[subscription.s.sink]\n{sink}\n")).unwrap_err();
        let message = error.to_string();
        assert!(
            message.contains(expected) && !message.contains("hunter2"),
            "{sink}: {message}"
        );
    }
}
