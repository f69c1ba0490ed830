use std::fs;
use std::net::Ipv4Addr;

use cairn_os::resolver::resolve_under;
use tokio::net::UdpSocket;

use super::probes::{Datagrams, dnsmasq};
use crate::support::netns::{Host, Network};

fn resolve(host: &Host, hosts: &str, resolv_conf: &str, endpoint: &str) -> Result<Vec<String>, String> {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("etc")).unwrap();
    fs::write(root.path().join("etc/hosts"), hosts).unwrap();
    fs::write(root.path().join("etc/resolv.conf"), resolv_conf).unwrap();
    match host.block_on(resolve_under(root.path(), &endpoint.parse().unwrap(), 9000)) {
        Ok(addresses) => Ok(addresses.iter().map(ToString::to_string).collect()),
        Err(error) => Err(format!("{error:#}")),
    }
}

#[test]
fn addresses_and_listed_names_need_no_server() {
    let host = Host::unplugged();
    let hosts = "# 192.0.2.9 node\n2001:db8::1 node\nnonsense node\n192.0.2.1\tother NODE # hidden\n";
    assert_eq!(resolve(&host, hosts, "", "node").unwrap(), ["192.0.2.1:9000", "[2001:db8::1]:9000"]);
    assert_eq!(resolve(&host, "", "", "192.0.2.7:1").unwrap(), ["192.0.2.7:1"]);
    assert_eq!(resolve(&host, "", "", "localhost:2").unwrap(), ["127.0.0.1:2"]);
    assert!(resolve(&host, hosts, "", "hidden").unwrap_err().contains("names no server"));
}

#[test]
fn names_are_resolved_by_dns() {
    let network = Network::new();
    let (server, client) = (network.host("192.0.2.1/24"), network.host("192.0.2.2/24"));
    let mut records: Vec<_> = (1..=100).map(|n| format!("--host-record=many.test,198.51.100.{n}")).collect();
    records.extend(
        ["--local=/#/", "--host-record=node.test,192.0.2.5,2001:db8::5", "--cname=alias.test,node.test"]
            .map(Into::into),
    );
    let _dns = dnsmasq(&server, &records);
    let config = "unknown line\nnameserver 192.0.2.1\nsearch other test\n";
    for name in ["node.test", "alias.test", "node"] {
        assert_eq!(resolve(&client, "", config, name).unwrap(), ["192.0.2.5:9000", "[2001:db8::5]:9000"]);
    }
    // A datagram holds 30 of them, so these came over TCP.
    assert_eq!(resolve(&client, "", config, "many.test").unwrap().len(), 32);
    let error = resolve(&client, "", config, "absent.test").unwrap_err();
    assert!(error.contains("cannot resolve absent.test: the name server knows no address"), "{error}");

    let _silent = Datagrams::bind(&client, "127.0.0.1:53");
    assert!(resolve(&client, "", &format!("nameserver 127.0.0.1\n{config}"), "node.test").is_ok());
    let error = resolve(&client, "", "nameserver 127.0.0.1", "node.test").unwrap_err();
    assert!(error.contains("127.0.0.1 failed: it did not answer"), "{error}");
}

/// Response codes of RFC 1035, section 4.1.1.
const SERVFAIL: u8 = 2;
const NXDOMAIN: u8 = 3;
const REFUSED: u8 = 5;

/// A name server that gives each name an IPv4 address or a response code. dnsmasq cannot be told to fail.
fn name_server(host: &Host, address: &str, answer: fn(&str) -> Result<Ipv4Addr, u8>) {
    let socket = host.block_on(UdpSocket::bind((address, 53))).unwrap();
    host.spawn(async move {
        let mut query = [0; 512];
        while let Ok((_, caller)) = socket.recv_from(&mut query).await {
            let (mut labels, mut end) = (Vec::new(), 12);
            while query[end] != 0 {
                let length = usize::from(query[end]);
                labels.push(str::from_utf8(&query[end + 1..][..length]).unwrap());
                end += 1 + length;
            }
            let outcome = answer(&labels.join("."));
            let wants_ipv4 = query[end + 2] == 1;
            let found = outcome.ok().filter(|_| wants_ipv4);
            let mut reply = query[..end + 5].to_vec();
            reply[2..12].copy_from_slice(&[
                0x81,
                0x80 | outcome.err().unwrap_or(0),
                0,
                1,
                0,
                found.is_some().into(),
                0,
                0,
                0,
                0,
            ]);
            if let Some(found) = found {
                reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]);
                reply.extend(found.octets());
            }
            socket.send_to(&reply, caller).await.unwrap();
        }
    });
}

#[test]
fn the_search_goes_on_after_a_domain_that_fails() {
    let host = Host::unplugged();
    name_server(&host, "127.0.0.1", |name| match name {
        "node.good" => Ok(Ipv4Addr::new(192, 0, 2, 5)),
        _ if name.ends_with(".broken") => Err(SERVFAIL),
        _ => Err(NXDOMAIN),
    });
    let config = "nameserver 127.0.0.1\nsearch broken good\n";
    assert_eq!(resolve(&host, "", config, "node").unwrap(), ["192.0.2.5:9000"]);
    // The broken domain may have had it, so the name is not said to be unknown.
    let error = resolve(&host, "", config, "absent").unwrap_err();
    assert!(error.contains("the name server 127.0.0.1 failed"), "{error}");
}

#[test]
fn a_trailing_dot_keeps_a_name_out_of_the_search_domains() {
    let host = Host::unplugged();
    name_server(&host, "127.0.0.1", |name| match name {
        "node.example" => Ok(Ipv4Addr::new(192, 0, 2, 5)),
        _ if name.ends_with(".wildcard") => Ok(Ipv4Addr::new(192, 0, 2, 66)),
        _ => Err(NXDOMAIN),
    });
    let config = "nameserver 127.0.0.1\nsearch wildcard\noptions ndots:5\n";
    assert_eq!(resolve(&host, "", config, "node.example").unwrap(), ["192.0.2.66:9000"]);
    assert_eq!(resolve(&host, "", config, "node.example.:1").unwrap(), ["192.0.2.5:1"]);
    assert!(resolve(&host, "", config, "absent.example.").unwrap_err().contains("knows no address"));
    assert_eq!(resolve(&host, "192.0.2.9 listed", config, "listed.").unwrap(), ["192.0.2.9:9000"]);
}

#[test]
fn a_later_server_answers_where_an_earlier_one_fails() {
    let host = Host::unplugged();
    name_server(&host, "127.0.0.1", |name| Err(if name == "failing.example" { SERVFAIL } else { REFUSED }));
    name_server(&host, "127.0.0.2", |_| Ok(Ipv4Addr::new(192, 0, 2, 5)));
    for name in ["failing.example", "refused.example"] {
        let found = resolve(&host, "", "nameserver 127.0.0.1\nnameserver 127.0.0.2\n", name);
        assert_eq!(found.unwrap(), ["192.0.2.5:9000"]);
    }
}
