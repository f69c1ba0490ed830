//! A small HTTP/1.1 client. It uses no proxy, follows no redirect, and bounds each reply's size and time.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cairn_model::{Endpoint, text};
use cairn_os::resolver::resolve_under;
use http::header::{CONTENT_LENGTH, HOST, RETRY_AFTER, USER_AGENT};
use http::{HeaderMap, Method, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use rand_core::{OsRng, RngCore};
use rustls::{ClientConfig, RootCertStore};
use rustls_pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

/// For each address of a name, so that a dead one leaves time for the next.
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
const MAX_HEAD_BYTES: usize = 64 << 10;

#[derive(Clone, Debug)]
pub struct Client {
    /// What `etc/hosts` and `etc/resolv.conf` are under.
    pub root: PathBuf,
    /// For one try, from the name's lookup to the reply's last byte.
    pub time_limit: Duration,
    pub max_reply_bytes: usize,
}

/// It is not `Debug`, since headers hold credentials.
#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub url: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// Certificates, as DER, that are trusted beside the public roots.
    pub authorities: Vec<Vec<u8>>,
}

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

/// How often to try. The pause doubles from the first to the longest, which also bounds a server's `Retry-After`.
#[derive(Clone, Copy, Debug)]
pub struct Retry {
    pub tries: u32,
    pub first_pause: Duration,
    pub longest_pause: Duration,
}

impl Default for Client {
    fn default() -> Self {
        Self { root: "/".into(), time_limit: Duration::from_secs(30), max_reply_bytes: 1 << 20 }
    }
}

impl Default for Retry {
    fn default() -> Self {
        Self { tries: 5, first_pause: Duration::from_millis(500), longest_pause: Duration::from_secs(15) }
    }
}

impl Client {
    /// One try. Any status is a reply.
    pub async fn send(&self, request: &Request) -> Result<Reply> {
        let reply = timeout(self.time_limit, self.connect_and_send(request)).await;
        reply.unwrap_or_else(|_| Err(anyhow!("no reply came in time"))).with_context(|| format!("{request} failed"))
    }

    /// Tries again after an error, and after a reply that `again` picks, such as [`Reply::is_transient`].
    /// Returns the last outcome, whatever its status.
    pub async fn send_retrying(
        &self,
        request: &Request,
        retry: Retry,
        again: impl Fn(&Reply) -> bool,
    ) -> Result<Reply> {
        let mut pause = retry.first_pause;
        for _ in 1..retry.tries {
            let asked = match self.send(request).await {
                Ok(reply) if !again(&reply) => return Ok(reply),
                Ok(reply) => reply.retry_after(),
                Err(_) => None,
            };
            // Machines that were started together should not come back together.
            let spread = pause + pause / 512 * (OsRng.next_u32() % 256);
            sleep(spread.max(asked.unwrap_or_default()).min(retry.longest_pause)).await;
            pause = (pause * 2).min(retry.longest_pause);
        }
        self.send(request).await
    }

    async fn connect_and_send(&self, request: &Request) -> Result<Reply> {
        let url: Uri = request.url.parse().context("the URL is not valid")?;
        let (is_tls, default_port) = match url.scheme_str() {
            Some("http") => (false, 80),
            Some("https") => (true, 443),
            _ => bail!("the URL starts with neither http:// nor https://"),
        };
        let authority = url.authority().context("the URL names no host")?.as_str();
        let endpoint: Endpoint = authority.parse()?;
        let mut message = http::Request::builder()
            .method(request.method.clone())
            .uri(url.path_and_query().map_or("/", |path| path.as_str()))
            .header(HOST, authority)
            .header(USER_AGENT, "cairn");
        if request.method != Method::GET {
            message = message.header(CONTENT_LENGTH, request.body.len());
        }
        for (name, value) in &request.headers {
            message = message.header(name, value);
        }
        let message = message.body(Full::new(Bytes::from(request.body.clone()))).context("a header is not valid")?;

        let stream = connect(resolve_under(&self.root, &endpoint, default_port).await?).await?;
        if !is_tls {
            return self.exchange(stream, message).await;
        }
        let name = ServerName::try_from(endpoint.host.to_string())?;
        self.exchange(connector(&request.authorities)?.connect(name, stream).await.context("TLS failed")?, message)
            .await
    }

    async fn exchange<S>(&self, stream: S, message: http::Request<Full<Bytes>>) -> Result<Reply>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let mut builder = hyper::client::conn::http1::Builder::new();
        builder.max_buf_size(MAX_HEAD_BYTES);
        let (mut sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
        let reading = async {
            let (head, mut frames) = sender.send_request(message).await?.into_parts();
            let (mut body, limit) = (Vec::new(), self.max_reply_bytes);
            while let Some(frame) = frames.frame().await {
                let Ok(data) = frame?.into_data() else { continue };
                ensure!(body.len() + data.len() <= limit, "the reply is over the limit of {limit} bytes");
                body.extend_from_slice(&data);
            }
            Ok(Reply { status: head.status, headers: head.headers, body })
        };
        // A connection that ends tells the reader why.
        let driving = async {
            let _ = connection.await;
            std::future::pending().await
        };
        tokio::select! {
            reply = reading => reply,
            never = driving => never,
        }
    }
}

async fn connect(addresses: Vec<SocketAddr>) -> Result<TcpStream> {
    let mut first_failure = None;
    for address in addresses {
        match timeout(CONNECT_LIMIT, TcpStream::connect(address)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(stream) => return Ok(stream),
            Err(error) => first_failure = first_failure.or(Some(anyhow!("cannot connect to {address}: {error}"))),
        }
    }
    Err(first_failure.unwrap_or_else(|| anyhow!("the host has no address")))
}

#[expect(deprecated, reason = "ring is the one provider in this build")]
fn connector(authorities: &[Vec<u8>]) -> Result<TlsConnector> {
    let mut roots = RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() };
    roots.add_parsable_certificates(authorities.iter().map(|der| der.as_slice().into()));
    let config = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

impl Request {
    pub fn new(method: Method, url: impl Into<String>) -> Self {
        Self { method, url: url.into(), headers: Vec::new(), body: Vec::new(), authorities: Vec::new() }
    }

    pub fn get(url: impl Into<String>) -> Self {
        Self::new(Method::GET, url)
    }

    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.push((name.to_owned(), value.into()));
        self
    }

    pub fn body(mut self, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        self.header("content-type", content_type)
    }
}

/// Without the query, which may be long or a server's own text.
impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:.200}", self.method, text::printable(self.url.split('?').next().unwrap_or_default()))
    }
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Whether the status says that the server is busy or broken for now.
    pub fn is_transient(&self) -> bool {
        matches!(self.status.as_u16(), 408 | 429 | 500 | 502 | 503 | 504)
    }

    /// This reply if its status is 2xx, or else an error with the server's first words.
    pub fn success(self) -> Result<Self> {
        if !self.status.is_success() {
            let words = String::from_utf8_lossy(&self.body).split_whitespace().collect::<Vec<_>>().join(" ");
            bail!("the server answered {} {:.400}", self.status, text::printable(&words));
        }
        Ok(self)
    }

    pub fn retry_after(&self) -> Option<Duration> {
        let value = self.header(RETRY_AFTER.as_str())?.trim();
        let until = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
        value.parse().ok().map(Duration::from_secs).or_else(until)
    }
}
