//! A DHCP client (RFC 2131) that expects the server to lie. Its link must be an Ethernet card.

mod reply;
mod wire;

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use dhcproto::Encodable;
use dhcproto::v4::{DhcpOption, Message, MessageType};
use rand_core::{OsRng, RngCore};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::{debug, info, warn};

pub use self::reply::{Lease, Reply};
use self::wire::Wire;
pub use self::wire::udp_payload;
use super::netlink::Link;

/// Sooner than RFC 2131's four seconds, since boot waits for it.
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// A node without an address should find a returning server soon.
const MAX_RETRY_UNBOUND: Duration = Duration::from_secs(8);
const MAX_RETRY_BOUND: Duration = Duration::from_secs(64);
/// After this, an offer is taken to be void.
const REQUEST_TIME_LIMIT: Duration = Duration::from_secs(10);
/// Keeps a server that refuses its own offers from spinning the client.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(2);
/// Relays may drop anything shorter than a BOOTP message.
const MIN_MESSAGE_BYTES: usize = 300;
/// Long route lists do not fit the default of 576.
const MAX_REPLY_BYTES: u16 = 1400;

/// Asks until a server grants a lease.
pub async fn acquire(link: &Link, preferred: Option<Ipv4Addr>) -> Result<Lease> {
    info!("asking for an address by DHCP on {}", link.name);
    loop {
        let mut discover = new_message(link, MessageType::Discover, Ipv4Addr::UNSPECIFIED);
        if let Some(address) = preferred {
            discover.opts_mut().insert(DhcpOption::RequestedIpAddress(address));
        }
        if let Some(offer) = exchange(link, &discover, None, MessageType::Offer).await? {
            let mut request = new_message(link, MessageType::Request, Ipv4Addr::UNSPECIFIED);
            request.set_xid(discover.xid());
            request.opts_mut().insert(DhcpOption::RequestedIpAddress(offer.settings.address.addr()));
            request.opts_mut().insert(DhcpOption::ServerIdentifier(offer.server));
            let answer = timeout(REQUEST_TIME_LIMIT, exchange(link, &request, None, MessageType::Ack)).await;
            if let Some(lease) = answer.unwrap_or(Ok(None))? {
                return Ok(lease);
            }
        }
        sleep(PAUSE_AFTER_REFUSAL).await;
    }
}

/// Waits until the lease is due, then asks its server, then any server. `None` if it was refused or ran out.
pub async fn extend(link: &Link, lease: &Lease) -> Result<Option<Lease>> {
    sleep_until(lease.renew).await;
    for (server, deadline) in [(Some(lease.server), lease.rebind), (None, lease.expiry)] {
        let request = new_message(link, MessageType::Request, lease.settings.address.addr());
        if let Ok(answer) = timeout_at(deadline, exchange(link, &request, server, MessageType::Ack)).await {
            return answer;
        }
    }
    Ok(None)
}

/// Sends to one server or to all, until a usable lease of the `expected` kind or a refusal (`None`) comes back.
async fn exchange(
    link: &Link,
    message: &Message,
    to: Option<Ipv4Addr>,
    expected: MessageType,
) -> Result<Option<Lease>> {
    let wire = Wire::open(link).with_context(|| format!("cannot open a DHCP socket on {}", link.name))?;
    let mut bytes = message.to_vec().context("cannot encode a DHCP message")?;
    bytes.resize(bytes.len().max(MIN_MESSAGE_BYTES), 0);
    let max_retry = if message.ciaddr().is_unspecified() { MAX_RETRY_UNBOUND } else { MAX_RETRY_BOUND };
    let (mut retry, mut has_complained) = (FIRST_RETRY, false);
    loop {
        // A link that is down or has no route may recover, so this is no worse than a lost packet.
        if let Err(error) = wire.send(&bytes, message.ciaddr(), to) {
            debug!("cannot send a DHCP message: {error}");
        }
        let deadline = Instant::now() + jittered(retry);
        while let Some(packet) = wire.receive(deadline).await {
            let Some(reply) = Reply::parse(&packet).filter(|reply| reply.answers(message)) else { continue };
            match reply.kind() {
                Some(MessageType::Nak) if expected == MessageType::Ack => return Ok(None),
                Some(kind) if kind == expected => match reply.lease(Instant::now()) {
                    Ok(lease) => return Ok(Some(lease)),
                    Err(cause) if !has_complained => {
                        warn!("ignoring a DHCP lease: {cause}");
                        has_complained = true;
                    }
                    Err(_) => {}
                },
                _ => {}
            }
        }
        retry = max_retry.min(retry * 2);
    }
}

fn new_message(link: &Link, kind: MessageType, own: Ipv4Addr) -> Message {
    let (none, mac) = (Ipv4Addr::UNSPECIFIED, link.ethernet.unwrap_or_default());
    let mut message = Message::new_with_id(OsRng.next_u32(), own, none, none, none, &mac);
    let options = message.opts_mut();
    options.insert(DhcpOption::MessageType(kind));
    options.insert(DhcpOption::MaxMessageSize(MAX_REPLY_BYTES));
    options.insert(DhcpOption::ParameterRequestList(reply::REQUESTED.to_vec()));
    message
}

/// Keeps nodes that lost power together from asking in step.
fn jittered(wait: Duration) -> Duration {
    wait + wait * (OsRng.next_u32() % 256) / 1024
}
