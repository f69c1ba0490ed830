//! A small HTTP/1.1 client. It uses no proxy, follows no redirect, and bounds each reply's size and time.

use std::convert::Infallible;
use std::fmt;
use std::future::ready;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use cairn_model::text;
use cairn_os::backoff::Backoff;
use cairn_os::resolver::resolve_under;
use http::header::{CONTENT_LENGTH, HOST, RETRY_AFTER, USER_AGENT};
use http::{HeaderMap, Method, StatusCode, Uri};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Bytes;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::rt::TokioExecutor;
use rustls::{ClientConfig, RootCertStore};
use tokio::time::{sleep, timeout};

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

/// How often to try. The pauses are a [`Backoff`], and the longest also bounds a server's `Retry-After`.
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
        let mut backoff = Backoff::new(retry.first_pause, retry.longest_pause);
        for _ in 1..retry.tries {
            let asked = match self.send(request).await {
                Ok(reply) if !again(&reply) => return Ok(reply),
                Ok(reply) => reply.retry_after(),
                Err(_) => None,
            };
            sleep(backoff.next_pause().max(asked.unwrap_or_default()).min(retry.longest_pause)).await;
        }
        self.send(request).await
    }

    async fn connect_and_send(&self, request: &Request) -> Result<Reply> {
        let url: Uri = request.url.parse().context("the URL is not valid")?;
        let default_port = match url.scheme_str() {
            Some("http") => 80,
            Some("https") => 443,
            _ => bail!("the URL starts with neither http:// nor https://"),
        };
        let authority = url.authority().context("the URL names no host")?.as_str();
        let mut message = http::Request::builder().method(&request.method).uri(&url);
        message = message.header(HOST, authority).header(USER_AGENT, "cairn");
        if request.method != Method::GET {
            message = message.header(CONTENT_LENGTH, request.body.len());
        }
        for (name, value) in &request.headers {
            message = message.header(name, value);
        }
        let message = message.body(Full::new(Bytes::from(request.body.clone()))).context("a header is not valid")?;

        let addresses = resolve_under(&self.root, &authority.parse()?, default_port).await?;
        let client = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .pool_max_idle_per_host(0)
            .http1_max_buf_size(MAX_HEAD_BYTES)
            .build(connector(addresses, &request.authorities)?);
        let (head, body) = client.request(message).await?.into_parts();
        let limit = self.max_reply_bytes;
        match Limited::new(body, limit).collect().await {
            Ok(body) => Ok(Reply { status: head.status, headers: head.headers, body: body.to_bytes().into() }),
            Err(error) if error.is::<LengthLimitError>() => bail!("the reply is over the limit of {limit} bytes"),
            Err(error) => Err(anyhow!(error)),
        }
    }
}

#[expect(deprecated, reason = "ring is the one provider in this build")]
fn connector(addresses: Vec<SocketAddr>, authorities: &[Vec<u8>]) -> Result<impl Connect + Clone + use<>> {
    // hyper shares it out among the addresses.
    let time_limit = CONNECT_LIMIT * u32::try_from(addresses.len())?;
    let resolver = tower::service_fn(move |_| ready(Ok::<_, Infallible>(addresses.clone().into_iter())));
    let mut tcp = HttpConnector::new_with_resolver(resolver);
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(time_limit));

    let mut roots = RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() };
    roots.add_parsable_certificates(authorities.iter().map(|der| der.as_slice().into()));
    let tls = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(HttpsConnector::from((tcp, tls)))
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
