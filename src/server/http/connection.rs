//! One HTTP connection: one request and its response, each bounded in size or time.

use std::cell::Cell;
use std::time::{Duration, Instant};

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::SockRef;
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::{JoinError, spawn_blocking};
use tokio::time::timeout;

use super::HttpAccess;
use crate::runtime;
use crate::status::StatusHandle;

/// Browsers send the cookies of every other service on the host.
const HEAD_LEN_MAX: usize = 16 << 10;
const HEADERS_MAX: usize = 100;
/// For the whole request, however slowly it trickles in.
const REQUEST_TIME_MAX: Duration = Duration::from_secs(5);
const RESPONSE_TIME_MAX: Duration = Duration::from_secs(10);
/// How long a client has to read its response before it can be evicted.
const RESPONSE_TIME_MIN: Duration = Duration::from_millis(100);
const LINGER_TIME_MAX: Duration = Duration::from_secs(1);

pub(super) type Response = hyper::Response<String>;

/// A 200 response with the headers that all responses have.
pub(super) fn response(content_type: &'static str, body: String) -> Response {
    let builder = hyper::Response::builder()
        .header(header::CONTENT_TYPE, content_type)
        .header(header::CONTENT_LENGTH, body.len())
        .header(header::CONTENT_SECURITY_POLICY, "default-src 'none'")
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::ALLOW, "GET, HEAD")
        .header(header::CONNECTION, "close");
    builder.body(body).expect("the headers are valid")
}

pub(super) fn text_response(status: StatusCode, line: &str) -> Response {
    let mut response = response("text/plain; charset=utf-8", format!("{line}\n"));
    *response.status_mut() = status;
    response
}

/// Encodes an error for a client that has sent no valid request, which hyper cannot do.
fn encode_error(status: StatusCode, cause: &str) -> Vec<u8> {
    let (head, body) = text_response(status, cause).into_parts();
    let mut text = format!("HTTP/1.1 {status}\r\n");
    for (name, value) in &head.headers {
        text += &format!("{name}: {}\r\n", value.to_str().unwrap_or_default());
    }
    format!("{text}\r\n{body}").into()
}

/// Never waits, since the socket's empty buffer takes the response.
pub(super) fn refuse(stream: &TcpStream) {
    let response = encode_error(StatusCode::SERVICE_UNAVAILABLE, "too many HTTP connections");
    _ = SockRef::from(stream).send(&response);
}

/// The state that a connection's task shares with the accept loop.
#[derive(Default)]
pub(super) struct HttpConnection {
    phase: Cell<Phase>,
    evicted: Notify,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Phase {
    #[default]
    Reading,
    Handling,
    Writing(Instant),
}

impl HttpConnection {
    /// Closes the connection if it is waiting for its client, and returns whether it was.
    pub(super) fn evict_if_idle(&self) -> bool {
        match self.phase.get() {
            Phase::Reading => {}
            Phase::Writing(since) if since.elapsed() >= RESPONSE_TIME_MIN => {}
            _ => return false,
        }
        self.evicted.notify_one();
        true
    }

    pub(super) async fn serve(
        &self,
        mut stream: TcpStream,
        status: &StatusHandle,
        access: &HttpAccess,
    ) {
        let mut is_evicted = false;
        let evicted = async {
            self.evicted.notified().await;
            is_evicted = true;
            Ok(())
        };
        let serving = async {
            let Some(acceptor) = &access.tls else {
                return self.exchange(&mut stream, status, access).await;
            };
            let accepting = acceptor().for_tokio().accept(&mut stream);
            let mut stream = timeout(REQUEST_TIME_MAX, accepting).await??;
            self.exchange(&mut stream, status, access).await
        };
        _ = runtime::select(evicted, serving).await;
        if is_evicted && access.tls.is_none() && self.phase.get() == Phase::Reading {
            refuse(&stream);
        }
    }

    async fn exchange(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        status: &StatusHandle,
        access: &HttpAccess,
    ) -> io::Result<()> {
        // hyper writes to memory, so that its bare error responses can be replaced.
        let mut output = Vec::new();
        let served = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIME_MAX)
            .max_header_size(HEAD_LEN_MAX)
            .max_headers(HEADERS_MAX)
            .keep_alive(false)
            .half_close(true)
            .title_case_headers(true)
            .auto_date_header(false)
            .serve_connection(
                TokioIo::new(io::join(&mut *stream, &mut output)),
                service_fn(|request| self.handle(request, status.clone(), access)),
            );
        match served.await {
            Ok(()) if output.is_empty() => return Ok(()),
            // hyper answers HTTP/1.0 in kind, but a server should state its own version.
            Ok(()) => output[..8].copy_from_slice(b"HTTP/1.1"),
            Err(error) if error.is_timeout() => {
                let cause = format!("the request took more than {REQUEST_TIME_MAX:?}");
                output = encode_error(StatusCode::REQUEST_TIMEOUT, &cause);
            }
            Err(error) if error.is_parse_too_large() => {
                let cause =
                    format!("a request may have {HEAD_LEN_MAX} bytes and {HEADERS_MAX} headers");
                output = encode_error(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, &cause);
            }
            Err(error) if error.is_parse() => {
                let cause = format!("this is not HTTP/1: {error}");
                output = encode_error(StatusCode::BAD_REQUEST, &cause);
            }
            Err(error) => return Err(io::Error::other(error)),
        }
        self.phase.set(Phase::Writing(Instant::now()));
        timeout(RESPONSE_TIME_MAX, stream.write_all(&output)).await??;
        // Closing with unread input would reset the connection, and could lose the response.
        stream.shutdown().await?;
        (timeout(LINGER_TIME_MAX, io::copy(stream, &mut io::sink())).await?).map(drop)
    }

    async fn handle(
        &self,
        request: Request<Incoming>,
        status: StatusHandle,
        access: &HttpAccess,
    ) -> Result<Response, JoinError> {
        self.phase.set(Phase::Handling);
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return Ok(text_response(
                StatusCode::METHOD_NOT_ALLOWED,
                "this port is read-only",
            ));
        }
        let is_allowed = access.allows(request.headers().get(header::AUTHORIZATION));
        spawn_blocking(move || super::route(request.uri().path(), &status, is_allowed)).await
    }
}
