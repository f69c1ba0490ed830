//! Leads a port on the host's loopback to guests on the private network.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_os::namespace::HostNetwork;
use cairn_os::race::first_success;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

/// The head start of each target over the next, and so all that a dead one costs.
const HEAD_START: Duration = Duration::from_millis(200);
const CONNECT_TIME: Duration = Duration::from_secs(10);
/// For one port. Each takes two descriptors, of a default limit of 1,024.
const MAX_CONNECTIONS: usize = 256;
/// Accepting fails when descriptors run out, and retrying at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Forward(watch::Sender<Vec<SocketAddr>>);

impl Forward {
    pub fn listen(host: &HostNetwork, port: u16) -> Result<Self> {
        let listener = host.run(move || std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)))?.with_context(|| {
            format!("cannot listen on 127.0.0.1:{port}; free that port, or make the cluster anew after `cairn local down`")
        })?;
        listener.set_nonblocking(true)?;
        Ok(Self::on(TcpListener::from_std(listener)?))
    }

    fn on(listener: TcpListener) -> Self {
        let (sender, targets) = watch::channel(Vec::new());
        tokio::spawn(accept(listener, targets));
        Self(sender)
    }

    /// Sets the targets, the preferred one first.
    pub fn lead_to(&self, targets: impl IntoIterator<Item = SocketAddr>) {
        self.0.send_replace(targets.into_iter().collect());
    }
}

async fn accept(listener: TcpListener, targets: watch::Receiver<Vec<SocketAddr>>) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((client, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let targets = targets.clone();
        tokio::spawn(async move {
            relay(client, targets).await;
            drop(slot);
        });
    }
}

async fn relay(mut client: TcpStream, mut targets: watch::Receiver<Vec<SocketAddr>>) -> Option<()> {
    let attempts = targets.borrow().iter().copied().map(TcpStream::connect).collect();
    let mut guest = timeout(CONNECT_TIME, first_success(attempts, HEAD_START)).await.ok()?.ok()?;
    let chosen = guest.peer_addr().ok()?;
    client.set_nodelay(true).and(guest.set_nodelay(true)).ok()?;
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut client, &mut guest) => {}
        // A guest that loses power closes nothing.
        _ = targets.wait_for(|targets| !targets.contains(&chosen)) => {}
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpSocket;

    use super::*;

    #[tokio::test]
    async fn a_dead_target_is_passed_over_and_a_removed_one_is_hung_up_on() {
        let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let dead = TcpSocket::new_v4().unwrap();
        dead.bind(any_port).unwrap();
        let (live, front) = (TcpListener::bind(any_port).await.unwrap(), TcpListener::bind(any_port).await.unwrap());
        let address = front.local_addr().unwrap();
        let forward = Forward::on(front);
        forward.lead_to([dead.local_addr().unwrap(), live.local_addr().unwrap()]);

        let exchange = async {
            let mut client = TcpStream::connect(address).await.unwrap();
            let (mut guest, _) = live.accept().await.unwrap();
            guest.write_u8(7).await.unwrap();
            assert_eq!(client.read_u8().await.unwrap(), 7);
            forward.lead_to([]);
            assert!(client.read_u8().await.is_err());
        };
        timeout(Duration::from_secs(30), exchange).await.unwrap();
    }
}
