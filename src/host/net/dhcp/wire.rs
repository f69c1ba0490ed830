//! DHCP below the IP stack. Without an address the kernel would drop a unicast reply, and would send a
//! broadcast from the address of some other link, such as the mesh.

use std::io::{self, Read};
use std::net::{Ipv4Addr, SocketAddrV4};

use nix::libc;
use socket2::{Domain, SockAddr, SockAddrStorage, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, timeout_at};

use crate::net::netlink::Link;

const SERVER_PORT: u16 = 67;
const CLIENT_PORT: u16 = 68;
const UDP: u8 = 17;
const IP_HEADER_BYTES: u16 = 20;
const UDP_HEADER_BYTES: u16 = 8;
/// Well above the reply size that the client announces.
const MAX_PACKET_BYTES: usize = 4096;

/// Classic BPF that passes unfragmented UDP for the client's port, so that other traffic cannot fill the socket.
const FILTER: [SockFilter; 9] = [
    SockFilter::new(0x30, 0, 0, 9),                  // load the protocol
    SockFilter::new(0x15, 0, 6, UDP as u32),         // drop unless it is UDP
    SockFilter::new(0x28, 0, 0, 6),                  // load the fragment field
    SockFilter::new(0x45, 4, 0, 0x3fff),             // drop a fragment
    SockFilter::new(0xb1, 0, 0, 0),                  // find the end of the IP header
    SockFilter::new(0x48, 0, 0, 2),                  // load the destination port
    SockFilter::new(0x15, 0, 1, CLIENT_PORT as u32), // drop unless it is ours
    SockFilter::new(0x06, 0, 0, u32::MAX),           // pass
    SockFilter::new(0x06, 0, 0, 0),                  // drop
];

pub struct Wire<'a> {
    link: &'a Link,
    packets: AsyncFd<Socket>,
    everyone: SockAddr,
}

impl<'a> Wire<'a> {
    pub fn open(link: &'a Link) -> io::Result<Self> {
        // With no protocol, the socket receives nothing until it is bound.
        let socket = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?;
        socket.attach_filter(&FILTER)?;
        let everyone = broadcast_address(link.index);
        socket.bind(&everyone)?;
        #[allow(unsafe_code)]
        // SAFETY: a `Socket` owns one open descriptor for life, and this one is never replaced.
        let packets = unsafe { AsyncFd::register(socket) }?;
        Ok(Self { link, packets, everyone })
    }

    /// Sends to one server, by the routing table, or else to the whole link.
    pub fn send(&self, message: &[u8], from: Ipv4Addr, server: Option<Ipv4Addr>) -> io::Result<usize> {
        let Some(server) = server else {
            return self.packets.get_ref().send_to(&broadcast_packet(message, from)?, &self.everyone);
        };
        let socket = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None)?;
        socket.bind_device(Some(self.link.name.as_bytes()))?;
        socket.bind(&SocketAddrV4::new(from, CLIENT_PORT).into())?;
        socket.send_to(message, &SocketAddrV4::new(server, SERVER_PORT).into())
    }

    /// The next message for a DHCP client, or `None` at the deadline.
    pub async fn receive(&self, deadline: Instant) -> Option<Vec<u8>> {
        let mut packet = [0; MAX_PACKET_BYTES];
        while Instant::now() < deadline {
            // A flood must not starve other tasks.
            tokio::task::yield_now().await;
            let read = self.packets.async_io(Interest::READABLE, |mut socket| socket.read(&mut packet));
            // The socket reports once that its link went down, and works again when the link is back.
            let length = timeout_at(deadline, read).await.ok()?.unwrap_or(0);
            if let Some(message) = packet.get(..length).and_then(udp_payload) {
                return Some(message.to_vec());
            }
        }
        None
    }
}

#[allow(unsafe_code)]
fn broadcast_address(link: u32) -> SockAddr {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_IP as u16).to_be(),
        sll_ifindex: link.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 6,
        sll_addr: [0xff; 8],
    };
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is one of the platform's address types, which the storage is sized and aligned for.
    // It is written whole, and the family and length given are its own.
    unsafe {
        *storage.view_as() = address;
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as libc::socklen_t)
    }
}

fn broadcast_packet(message: &[u8], from: Ipv4Addr) -> io::Result<Vec<u8>> {
    let total =
        u16::try_from(message.len() + usize::from(IP_HEADER_BYTES + UDP_HEADER_BYTES)).map_err(io::Error::other)?;
    let addresses = [from.octets(), Ipv4Addr::BROADCAST.octets()].concat();
    let ip = |checksum: [u8; 2]| {
        let (version_and_length, time_to_live) = (0x45, 64);
        [&[version_and_length, 0][..], &total.to_be_bytes(), &[0; 4], &[time_to_live, UDP], &checksum, &addresses]
            .concat()
    };
    // UDP over IPv4 may leave its checksum zero.
    let udp = [CLIENT_PORT, SERVER_PORT, total - IP_HEADER_BYTES, 0].map(u16::to_be_bytes).concat();
    Ok([&ip(checksum(&ip([0; 2]))), &udp, message].concat())
}

fn checksum(header: &[u8]) -> [u8; 2] {
    let sum = header.as_chunks().0.iter().fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(*word));
        sum + u16::from(carry)
    });
    (!sum).to_be_bytes()
}

/// The checksum is not checked: virtual network cards leave it unfinished.
pub fn udp_payload(packet: &[u8]) -> Option<&[u8]> {
    let udp = packet.get(usize::from(packet.first()? & 0x0f) * 4..)?;
    let length = u16::from_be_bytes(*udp.get(4..)?.first_chunk()?);
    udp.get(UDP_HEADER_BYTES.into()..length.into())
}
