//! The HTTP port: metrics, probes and the status page. It is read-only, and has its own thread, so
//! that it answers however busy the cores are.

mod access;
mod connection;
mod metrics;
mod page;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::rc::{Rc, Weak};
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::{HeaderValue, WWW_AUTHENTICATE};
use tokio::sync::oneshot;
use tokio::task::{self, LocalSet};

pub(crate) use self::access::HttpAccess;
use self::connection::{HttpConnection, Response, response, text_response};
use crate::runtime::{self, Worker};
use crate::status::{HealthCheck, StatusHandle};

const CONNECTIONS_MAX: usize = 64;

/// The thread that serves the HTTP port. Dropping it closes the port.
pub(crate) struct HttpPort {
    address: SocketAddr,
    _thread: Worker,
}

impl HttpPort {
    pub(crate) fn start(
        listener: TcpListener,
        status: StatusHandle,
        access: HttpAccess,
    ) -> io::Result<Self> {
        let address = listener.local_addr()?;
        let scheme = if access.tls.is_some() {
            "https"
        } else {
            "http"
        };
        tracing::info!("HTTP port: {scheme}://{address}/");
        let (stop, stopped) = oneshot::channel::<()>();
        let run = move || {
            let mut builder = tokio::runtime::Builder::new_current_thread();
            let tokio = builder.enable_all().thread_name("http").build()?;
            let stopped = async { stopped.await.or(Ok(())) };
            let serving = runtime::select(stopped, accept(listener, status, access));
            let outcome = LocalSet::new().block_on(&tokio, serving);
            tokio.shutdown_background();
            outcome
        };
        let _thread = Worker::spawn("http", || drop(stop), run)?;
        Ok(Self { address, _thread })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }
}

async fn accept(listener: TcpListener, status: StatusHandle, access: HttpAccess) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    // Oldest first.
    let mut connections = Vec::<Weak<HttpConnection>>::new();
    loop {
        // Otherwise a burst could evict a connection before its request has been read.
        task::yield_now().await;
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(error) => {
                tracing::error!("cannot accept an HTTP connection: {error}; see `ulimit -n`");
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        connections.retain(|it| it.strong_count() > 0);
        if connections.len() >= CONNECTIONS_MAX {
            // Idle connections must not make a probe fail.
            let evict =
                |it: &Weak<HttpConnection>| it.upgrade().is_none_or(|it| it.evict_if_idle());
            let Some(evicted) = connections.iter().position(evict) else {
                connection::refuse(&stream);
                continue;
            };
            connections.remove(evicted);
        }
        let (connection, status) = (Rc::<HttpConnection>::default(), status.clone());
        connections.push(Rc::downgrade(&connection));
        let access = access.clone();
        task::spawn_local(async move { connection.serve(stream, &status, &access).await });
    }
}

/// Blocks, since a status report may read from the log.
fn route(path: &str, status: &StatusHandle, is_allowed: bool) -> Response {
    match path {
        "/healthz" => probe(status.report().health, is_allowed),
        "/readyz" => probe(status.report().readiness, is_allowed),
        _ if !is_allowed => {
            let cause = "log in with `http_user` and `http_password`";
            let mut response = text_response(StatusCode::UNAUTHORIZED, cause);
            let challenge = HeaderValue::from_static(r#"Basic realm="binrelay", charset="UTF-8""#);
            response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
            response
        }
        "/" => page::response(),
        "/metrics" => response(metrics::CONTENT_TYPE, metrics::render(&status.report())),
        "/status.json" => {
            let json = serde_json::to_string(&status.report());
            response(
                "application/json",
                json.expect("all its map keys are strings"),
            )
        }
        _ => text_response(
            StatusCode::NOT_FOUND,
            "the paths are /, /status.json, /metrics, /healthz and /readyz",
        ),
    }
}

fn probe(mut check: HealthCheck, shows_reasons: bool) -> Response {
    if !shows_reasons {
        check.reasons = vec!["log in to see why".into()];
    }
    // Reasons quote names from databases, and are often read in a terminal.
    let line = |reason: &String| reason.replace(char::is_control, "\u{fffd}");
    let reasons: Vec<_> = check.reasons.iter().map(line).collect();
    match check.ok {
        true => text_response(StatusCode::OK, "ok"),
        false => text_response(StatusCode::SERVICE_UNAVAILABLE, &reasons.join("\n")),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use super::*;
    use crate::status::StatusReport;

    fn start() -> HttpPort {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        HttpPort::start(
            listener,
            StatusHandle::new(StatusReport::default),
            HttpAccess::default(),
        )
        .unwrap()
    }

    fn exchange(mut stream: TcpStream, request: &str) -> String {
        let mut response = String::new();
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    #[test]
    fn every_response_has_the_security_headers_and_a_refusal_says_why() {
        let port = start();
        let with_headers = |headers: String| format!("GET /metrics HTTP/1.1\r\n{headers}\r\n");
        let cookie = |len| with_headers(format!("Cookie: {}\r\n", "x".repeat(len)));
        for (request, status, body) in [
            (
                "GET /metrics?x=1 HTTP/1.0\r\n\r\n".into(),
                200,
                "build_info",
            ),
            ("GET /other HTTP/1.1\r\n\r\n".into(), 404, "/readyz"),
            ("DELETE / HTTP/1.1\r\n\r\n".into(), 405, "read-only"),
            ("hello\r\n\r\n".into(), 400, "not HTTP/1"),
            (cookie(16_000), 200, "build_info"),
            (cookie(16_500), 431, "16384 bytes"),
            (with_headers("A: b\r\n".repeat(100)), 200, "build_info"),
            (with_headers("A: b\r\n".repeat(101)), 431, "100 headers"),
        ] {
            let response = exchange(TcpStream::connect(port.address()).unwrap(), &request);
            let (head, rest) = response.split_once("\r\n\r\n").unwrap();
            assert!(head.starts_with(&format!("HTTP/1.1 {status} ")), "{head}");
            assert!(rest.contains(body), "{rest}");
            for header in [
                "content-security-policy: default-src 'none'",
                "x-content-type-options: nosniff",
                "cache-control: no-store",
                "allow: get, head",
                "connection: close",
                &format!("content-length: {}", rest.len()),
            ] {
                assert!(head.to_lowercase().lines().any(|it| it == header), "{head}");
            }
        }
    }

    #[test]
    fn the_oldest_idle_connection_makes_room_for_a_new_one() {
        let port = start();
        let connect = || TcpStream::connect(port.address()).unwrap();
        let mut idle = Vec::from_iter((0..CONNECTIONS_MAX).map(|_| connect()));
        let request = "HEAD / HTTP/1.1\r\n\r\n";
        assert!(exchange(connect(), request).starts_with("HTTP/1.1 200 "));
        assert!(exchange(idle.remove(0), "").starts_with("HTTP/1.1 503 "));
        assert!(exchange(idle.remove(0), request).starts_with("HTTP/1.1 200 "));
    }
}
