use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use cairn::host::net::sockets::close_from_outside;
use cairn::model::Ranges;

use super::cluster::Cluster;
use crate::support::netns::{Host, Network, PATIENCE, eventually};

struct Connection {
    client: TcpStream,
    server: TcpStream,
}

impl Connection {
    fn open(from: &Host, address: &str, listener: &TcpListener) -> Self {
        let client = from.enter(|| TcpStream::connect((address, listener.local_addr().unwrap().port())).unwrap());
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { client, server: listener.accept().unwrap().0 }
    }

    #[track_caller]
    fn assert_alive(&mut self) {
        self.server.write_all(b"x").unwrap();
        self.client.read_exact(&mut [0]).unwrap();
    }

    #[track_caller]
    fn assert_reset(&mut self) {
        assert!(self.server.write_all(b"x").is_err());
        assert_eq!(self.client.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}

fn listen(host: &Host, address: &str, port: u16) -> TcpListener {
    host.enter(|| TcpListener::bind((address, port)).unwrap())
}

fn close(host: &Host, port: u16) -> usize {
    host.block_on(close_from_outside(port, &Ranges::default())).unwrap()
}

#[test]
fn only_connections_from_outside_to_that_port_are_closed() {
    let Cluster { a, b, outside, .. } = &Cluster::new();
    a.host.run("nft insert rule inet cairn input tcp dport 6443-6444 accept");
    let other_port = listen(&a.host, "::", 9000);
    for (any, port) in [("0.0.0.0", 6443), ("::", 6444)] {
        let (listener, remote) = (listen(&a.host, any, port), listen(outside, any, port));
        let mut kept = [
            Connection::open(&a.host, "127.0.0.1", &listener),
            Connection::open(&a.pod, "10.64.0.1", &listener),
            Connection::open(&b.host, "10.64.0.1", &listener),
            Connection::open(outside, "192.0.2.10", &other_port),
            Connection::open(&a.host, "192.0.2.1", &remote),
        ];
        let mut ended = [outside, &b.host].map(|from| Connection::open(from, "192.0.2.10", &listener));
        ended[1].client.shutdown(Shutdown::Write).unwrap();
        eventually("one is half closed", || a.host.run("ss -Htn").contains("CLOSE-WAIT"));

        assert_eq!(close(&a.host, port), 2);
        ended.iter_mut().for_each(Connection::assert_reset);
        kept.iter_mut().for_each(Connection::assert_alive);
        assert_eq!(close(&a.host, port), 0);
        Connection::open(outside, "192.0.2.10", &listener).assert_alive();
    }
}

#[test]
fn ipv6_peers_are_closed_even_when_their_list_takes_several_datagrams() {
    let network = Network::new();
    let (outside, node) = (network.host("192.0.2.1/24"), network.host("192.0.2.10/24"));
    outside.run("ip address add 2001:db8::1/64 dev eth0 nodad");
    node.run("ip address add 2001:db8::10/64 dev eth0 nodad");
    let listener = listen(&node, "::", 6443);
    let mut local = Connection::open(&node, "::1", &listener);
    let mut ended: Vec<_> = (0..300).map(|_| Connection::open(&outside, "2001:db8::10", &listener)).collect();
    assert_eq!(close(&node, 6443), 300);
    ended.iter_mut().for_each(Connection::assert_reset);
    local.assert_alive();
}
