//! Idle and slow connections to an agent's port, which prove nothing and come back when they are dropped.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use cairn_channel::{Credentials, Via, tls};
use cairn_model::{ClusterId, SigningKey, ports};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rustls::{ClientConfig, ClientConnection};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::netns::{Host, eventually};

/// So many hold a connection.
pub const HOLDERS: usize = 1000;
/// So many more ask for mutual TLS with no certificate, and are dropped each time.
pub const REFUSED: usize = 50;
/// Between two dripped bytes, and before a new connection.
const PAUSE: Duration = Duration::from_secs(1);

/// They leave when this is dropped.
pub struct Strangers(Vec<JoinHandle<()>>);

#[derive(Clone)]
enum Manner {
    Silent,
    Drips(Vec<u8>),
    ShakesHands(Arc<ClientConfig>),
}

impl Strangers {
    /// Returns once each has connected from its `source`. Those that finish a handshake take turns with `protocols`.
    pub fn gather(host: &Host, node: Ipv4Addr, protocols: &[Via], source: impl Fn(usize) -> Ipv4Addr) -> Self {
        let key = SigningKey::random();
        let foreign = Credentials::for_owner(&key, ClusterId([7; 32]), 0).unwrap();
        let shaking = |via: Via| {
            let own = (via == Via::Join).then(|| (&key, foreign.chain()));
            Manner::ShakesHands(tls::client_config(via, own).unwrap())
        };
        let mut manners = vec![Manner::Silent, Manner::Silent];
        manners.extend([Via::Attested, Via::Mutual].map(|via| Manner::Drips(client_hello(via))));
        manners.extend(protocols.iter().copied().map(shaking));
        let refused = std::iter::repeat_n(shaking(Via::Mutual), REFUSED);

        let (target, arrived) = (SocketAddr::from((node, ports::AGENT)), Arc::new(AtomicUsize::new(0)));
        let all = manners.into_iter().cycle().take(HOLDERS).chain(refused).enumerate();
        let strangers = Self(all.map(|(n, it)| host.spawn(it.linger(source(n), target, arrived.clone()))).collect());
        eventually("every stranger has connected", || arrived.load(Ordering::Relaxed) == HOLDERS + REFUSED);
        strangers
    }
}

impl Drop for Strangers {
    fn drop(&mut self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}

impl Manner {
    async fn linger(self, source: Ipv4Addr, target: SocketAddr, arrived: Arc<AtomicUsize>) {
        let mut arrival = Some(arrived);
        loop {
            self.visit(source, target, &mut arrival).await.ok();
            sleep(PAUSE).await;
        }
    }

    /// Returns when the node has closed the connection.
    async fn visit(&self, from: Ipv4Addr, to: SocketAddr, arrival: &mut Option<Arc<AtomicUsize>>) -> io::Result<()> {
        let mut arrive = || arrival.take().map(|arrived| arrived.fetch_add(1, Ordering::Relaxed));
        let socket = TcpSocket::new_v4()?;
        socket.bind((from, 0).into())?;
        let (mut tcp, mut heard) = (socket.connect(to).await?, Vec::new());
        match self {
            Self::Silent => {
                arrive();
                tcp.read_to_end(&mut heard).await.map(drop)
            }
            Self::Drips(hello) => {
                arrive();
                for byte in &hello[..hello.len() / 2] {
                    tcp.write_u8(*byte).await?;
                    if let Ok(ended) = timeout(PAUSE, tcp.read_to_end(&mut heard)).await {
                        return ended.map(drop);
                    }
                }
                tcp.read_to_end(&mut heard).await.map(drop)
            }
            Self::ShakesHands(config) => {
                let stream = TlsConnector::from(config.clone()).connect(to.ip().into(), tcp).await;
                arrive();
                stream?.read_to_end(&mut heard).await.map(drop)
            }
        }
    }
}

/// The bytes with which a client opens a handshake.
pub fn client_hello(via: Via) -> Vec<u8> {
    let (config, mut hello) = (tls::client_config(via, None).unwrap(), Vec::new());
    ClientConnection::new(config, "node".try_into().unwrap()).unwrap().write_tls(&mut hello).unwrap();
    hello
}

/// For this process, and the agents that it starts from here on. On a node, PID 1 or systemd does this.
pub fn allow_many_descriptors() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    assert!(most >= 12_000, "the tests need 12,000 open files, and `ulimit -Hn` allows {most}");
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
}
