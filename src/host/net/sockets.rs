//! Ends TCP connections that other processes hold, through the kernel's sock_diag (`linux/inet_diag.h`).

use std::io::{self, Read};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::libc;
use socket2::{Domain, Socket, Type};

use crate::model::Ranges;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
/// ESTABLISHED and CLOSE_WAIT. A peer that has closed its own half still receives.
const SENDING_STATES: u32 = 1 << 1 | 1 << 8;
/// `nlmsghdr`.
const HEADER_BYTES: usize = 16;
/// `nlmsghdr` and `inet_diag_req_v2`.
const REQUEST_BYTES: u32 = 72;
/// The kernel puts no more than this in one datagram of a dump.
const DATAGRAM_BYTES: usize = 32 * 1024;
/// The kernel answers at once, so this only keeps a fault from holding a thread.
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// `inet_diag_sockid`: both ports, both addresses, the link, and a cookie that no later socket shares.
type SocketId = [u8; 48];

/// Resets every TCP connection to a local port whose peer is neither loopback nor in `ranges`, and counts them.
pub async fn close_from_outside(port: u16, ranges: &Ranges) -> Result<usize> {
    let ranges = *ranges;
    let closed = tokio::task::spawn_blocking(move || close(port, &ranges)).await?;
    closed.with_context(|| format!("cannot close the connections to port {port} from outside the cluster"))
}

fn close(port: u16, ranges: &Ranges) -> Result<usize> {
    let diag = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(libc::NETLINK_SOCK_DIAG.into()))?;
    diag.set_read_timeout(Some(TIME_LIMIT))?;
    let mut closed = 0;
    for family in [libc::AF_INET, libc::AF_INET6] {
        let mut chosen = Vec::new();
        let choose = |reply: &[u8]| {
            let (id, local_port, peer) = parse_socket(family, reply)?;
            if local_port == port && is_outside(peer, ranges) {
                chosen.push(id);
            }
            Some(())
        };
        ask(&diag, &request(SOCK_DIAG_BY_FAMILY, libc::NLM_F_DUMP, family, &[0; _]), choose)
            .context("cannot list TCP sockets, which needs the kernel module tcp_diag")?;
        for id in chosen {
            match ask(&diag, &request(SOCK_DESTROY, libc::NLM_F_ACK, family, &id), |_| None) {
                Ok(()) => closed += 1,
                // It has ended since it was listed.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => {}
                Err(error) => return Err(error).context("cannot end a socket, which needs CONFIG_INET_DIAG_DESTROY"),
            }
        }
    }
    Ok(closed)
}

fn is_outside(peer: IpAddr, ranges: &Ranges) -> bool {
    match peer.to_canonical() {
        IpAddr::V4(peer) => !peer.is_loopback() && !ranges.contains(peer),
        IpAddr::V6(peer) => !peer.is_loopback(),
    }
}

fn request(kind: u16, flags: i32, family: i32, id: &SocketId) -> Vec<u8> {
    let flags = (libc::NLM_F_REQUEST | flags) as u16;
    let header = [&REQUEST_BYTES.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]].concat();
    [&header[..], &[family as u8, libc::IPPROTO_TCP as u8, 0, 0], &SENDING_STATES.to_ne_bytes(), id].concat()
}

/// Hands each reply to `take`, which returns `None` for a malformed one, until the kernel reports the outcome.
fn ask(mut diag: &Socket, request: &[u8], mut take: impl FnMut(&[u8]) -> Option<()>) -> io::Result<()> {
    let malformed = || io::Error::other("the kernel's reply is malformed");
    diag.send(request)?;
    let mut datagram = vec![0; DATAGRAM_BYTES];
    loop {
        let length = match diag.read(&mut datagram) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            length => length?,
        };
        let mut rest = datagram.get(..length).ok_or_else(malformed)?;
        while !rest.is_empty() {
            let (kind, body) = next_message(&mut rest).ok_or_else(malformed)?;
            if let libc::NLMSG_DONE | libc::NLMSG_ERROR = kind.into() {
                return match i32::from_ne_bytes(field(body, 0).ok_or_else(malformed)?) {
                    0 => Ok(()),
                    code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                };
            }
            take(body).ok_or_else(malformed)?;
        }
    }
}

fn next_message<'a>(rest: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    let length = u32::from_ne_bytes(field(rest, 0)?) as usize;
    let message = (u16::from_ne_bytes(field(rest, 4)?), rest.get(HEADER_BYTES..length)?);
    *rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some(message)
}

/// The ID, local port and peer of an `inet_diag_msg`.
fn parse_socket(family: i32, reply: &[u8]) -> Option<(SocketId, u16, IpAddr)> {
    const ID_OFFSET: usize = 4;
    const PEER_OFFSET: usize = 20;
    let id: SocketId = field(reply, ID_OFFSET)?;
    let peer = match family {
        libc::AF_INET => field::<4>(&id, PEER_OFFSET)?.into(),
        _ => field::<16>(&id, PEER_OFFSET)?.into(),
    };
    Some((id, u16::from_be_bytes(field(&id, 0)?), peer))
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
