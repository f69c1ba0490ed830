use std::fs;

use cairn_os::resolver::resolve_under;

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
