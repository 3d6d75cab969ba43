//! What the relay needs of its own machine: the data directory, the ports and the certificate.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use cdc::diagnostic::Diagnostic;
use rustix::fs::{Access, access};

use super::counted;
use crate::relay::cluster;
use crate::relay::control::{self, Request};
use crate::relay::settings::{Settings, TlsFiles};
use crate::runtime::tls;
use crate::store::inspect;

pub(super) fn check(settings: &Settings) -> Vec<Diagnostic> {
    let mut diagnostics = vec![
        Diagnostic::ok(format!(
            "{} and {}",
            counted(settings.sources.len(), "source"),
            counted(settings.subscriptions.len(), "subscription")
        )),
        data_dir(&settings.data_dir),
    ];
    match inspect::is_in_use(&settings.data_dir) {
        true => {
            diagnostics.push(Diagnostic::ok(
                "a relay is running on that directory, so the ports are not tried",
            ));
            // Its environment need not be this shell's.
            let tried = control::command(&settings.data_dir, &Request::TryCredentials);
            let refusals = tried.into_iter().flat_map(|done| done.warnings);
            diagnostics.extend(refusals.map(Diagnostic::error));
        }
        false => diagnostics.extend(ports(settings)),
    }
    diagnostics.extend(settings.tls.as_ref().map(certificate));
    if let Some(cluster) = &settings.cluster {
        diagnostics.push(match cluster::list_relays(&cluster.zookeeper) {
            Ok(relays) => Diagnostic::ok(format!(
                "ZooKeeper answers, and lists {}",
                counted(relays.len(), "relay")
            )),
            Err(cause) => Diagnostic::error(cause),
        });
    }
    diagnostics
}

fn data_dir(path: &Path) -> Diagnostic {
    let shown = path.display();
    // The relay creates what is missing of the path.
    let existing =
        (path.ancestors().find(|directory| directory.exists())).unwrap_or(Path::new("."));
    let usable = match existing.is_dir() {
        true => access(existing, Access::WRITE_OK | Access::EXEC_OK),
        false => Err(rustix::io::Errno::NOTDIR),
    };
    match (usable, inspect::identity(path)) {
        (Err(error), _) => Diagnostic::error(format!(
            "cannot write to {}: {error}; give it to the relay's user, or set another `data_dir`",
            existing.display()
        )),
        (_, Err(error)) => Diagnostic::error(error.to_string()),
        (_, Ok(Some(_))) => Diagnostic::ok(format!("the data directory is {shown}")),
        (_, Ok(None)) => Diagnostic::ok(format!("the data directory will be {shown}")),
    }
}

fn ports(settings: &Settings) -> Vec<Diagnostic> {
    let listen = &settings.listen;
    let shared = [
        ("mysql", listen.mysql),
        ("canal", listen.canal),
        ("http", listen.http),
    ];
    let shared = shared.map(|(key, address)| (format!("listen.{key}"), address));
    let own = (settings.sources.iter())
        .filter_map(|it| Some((format!("source.{}.listen", it.name), it.listen?)));
    let (mut free, mut diagnostics) = (Vec::new(), Vec::new());
    for (key, address) in shared.into_iter().chain(own) {
        let Err(error) = TcpListener::bind(address) else {
            free.push(address.to_string());
            continue;
        };
        let text =
            format!("cannot listen on {address}: {error}; stop what uses it, or set `{key}`");
        diagnostics.push(match key == "listen.http" && !listen.needs_http {
            true => Diagnostic::warning(format!("{text}; until then there is no HTTP port")),
            false => Diagnostic::error(text),
        });
    }
    if !free.is_empty() {
        diagnostics.insert(
            0,
            Diagnostic::ok(format!("can listen on {}", free.join(", "))),
        );
    }
    diagnostics
}

fn certificate(files: &TlsFiles) -> Diagnostic {
    let read = |path: &Path| fs::read(path).map_err(|error| format!("{}: {error}", path.display()));
    let loaded = read(&files.certificate)
        .and_then(|certificate| tls::Acceptor::from_pem(&certificate, &read(&files.key)?));
    match loaded {
        Ok(_) => Diagnostic::ok("the TLS certificate and its key belong together"),
        Err(cause) => Diagnostic::error(format!(
            "cannot use the TLS certificate: {cause}; check `certificate` and `key` in [tls]"
        )),
    }
}
