//! Certificates that last seconds.

use std::time::Duration;

use cairn_channel::{self as channel, Credentials, Expect};
use time::OffsetDateTime;

use crate::support::cluster::{Lab, Node};
use crate::support::netns::eventually;

#[test]
fn certificates_renew_themselves_also_after_they_have_expired() {
    let lab = Lab::new();
    let mut first = lab.machine("first", lab.tpm(), "");
    first.certificate_life = Duration::from_secs(24);
    first.restart_agent();
    lab.cairn(&format!("init {}", first.address)).json();
    let mut worker = lab.machine("worker", lab.tpm(), "");
    worker.certificate_life = first.certificate_life;
    worker.restart_agent();
    lab.cairn(&format!("node add {}", worker.address)).json();

    let old = worker.credentials();
    await_expiry(&old);
    assert!(lab.run(channel::dial_member(&first.endpoint(), &old, Expect::AnyNode)).is_err());
    for node in [&first, &worker] {
        assert_certified(&lab, &first, node);
        assert!(node.calls().contains(&"restart_kubelet".into()));
    }
    assert_eq!(first.stored().len(), 2, "etcd serves under a new certificate");

    let old = [worker.credentials(), first.credentials()];
    [&worker, &first].into_iter().for_each(Node::power_off);
    old.iter().for_each(await_expiry);
    [&worker, &first].into_iter().for_each(|node| lab.power_on(node));
    lab.cairn("recover").json();
    for node in [&first, &worker] {
        node.await_console("cairn: member");
        assert_certified(&lab, &first, node);
    }
}

fn await_expiry(credentials: &Credentials) {
    let expiry = credentials.chain().expiry().unwrap() + Duration::from_secs(2);
    eventually("a certificate expires", || OffsetDateTime::now_utc() > expiry);
}

/// Over new connections, since TLS looks at dates only in the handshake.
fn assert_certified(lab: &Lab, control_plane: &Node, node: &Node) {
    lab.dial(node, &lab.owner().credentials());
    lab.dial(control_plane, &node.credentials());
    let as_kubelet = node.kubernetes().kubelet_kubeconfig();
    eventually("its kubelet is let in", || {
        lab.kubectl_on(&node.host, &as_kubelet, &format!("get node {}", node.name), "").succeeded()
    });
}
