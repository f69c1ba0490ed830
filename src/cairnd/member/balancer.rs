//! Spreads a loopback port over the API servers, so that a cluster needs no load balancer.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::Duration;

use cairn_model::{Record, Secret, ports};
use cairn_os::race::first_success;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch::Receiver;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

/// How long one server has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(500);
/// Leaves time for a WireGuard handshake that has to be repeated.
const CONNECT_LIMIT: Duration = Duration::from_secs(15);
/// After a failed accept, such as for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// The kubelet, kube-proxy and each pod on the host's network need a few.
const MAX_CONNECTIONS: usize = 4096;

pub async fn serve(listener: TcpListener, control_planes: Receiver<Vec<Record>>) -> Infallible {
    let connections = TaskTracker::new();
    loop {
        match listener.accept().await {
            Ok(_) if connections.len() >= MAX_CONNECTIONS => {}
            Ok((client, _)) => drop(connections.spawn(forward(client, control_planes.clone()))),
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn forward(mut client: TcpStream, mut control_planes: Receiver<Vec<Record>>) -> Option<()> {
    let mut addresses = backends(&control_planes.borrow());
    let first = usize::from(Secret::random().expose()[0]).checked_rem(addresses.len())?;
    addresses.rotate_left(first);
    let attempts = addresses.into_iter().map(|address| async move {
        TcpStream::connect((address, ports::KUBERNETES_API)).await.map(|stream| (address, stream))
    });
    let connecting = first_success(attempts.collect(), HEAD_START);
    let (address, mut server) = timeout(CONNECT_LIMIT, connecting).await.ok()?.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    // A server without power closes nothing, and its clients would wait on it for minutes.
    tokio::select! {
        _ = copy_bidirectional(&mut client, &mut server) => {}
        _ = control_planes.wait_for(|records| !backends(records).contains(&address)) => {}
    }
    Some(())
}

/// The healthy API servers or, where none is known to be, all of them.
fn backends(control_planes: &[Record]) -> Vec<Ipv4Addr> {
    let ready = |record: &Record| record.healthy && record.status().is_some_and(|status| status.api_ready);
    let live = control_planes.iter().filter(|record| record.is_live());
    let any_ready = live.clone().any(ready);
    live.filter(|record| !any_ready || ready(record)).map(|record| record.addresses.mesh).collect()
}
