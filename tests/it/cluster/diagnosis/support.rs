//! `cairn support`.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_model::text::printable;
use cairn_model::{Digest, SigningKey};
use flate2::read::GzDecoder;
use serde_json::json;

use super::{CLUSTERS, Cluster};
use crate::support::netns::eventually;

const USER: &str = "the-user-of-a-registry";
const PASSWORD: &str = "the-password-of-a-registry";

#[test]
fn the_archive_names_who_is_missing_and_holds_no_secret() {
    let cluster @ Cluster { lab, worker, .. } = &*CLUSTERS.own();
    // So that one node has the logs of an earlier boot.
    cluster.await_saved("agent.log", "running kubeadm join");
    lab.power_cycle(worker);
    worker.await_console("cairn: member");
    let gone = lab.worker("gone");
    gone.power_off();
    let add = |name: &str, text: &str| {
        OpenOptions::new().append(true).open(lab.path(name)).unwrap().write_all(text.as_bytes()).unwrap();
    };
    for name in ["cluster.toml", "policy.toml", "nodes.toml"] {
        add(name, &format!("\n# {PASSWORD}\n"));
    }
    fs::write(lab.path("secrets/registry.password"), PASSWORD).unwrap();
    let login = format!("username = '{USER}'\npassword_file = 'secrets/registry.password'");
    add("cluster.toml", &format!("[settings.registries.'registry.example.org']\n{login}\n"));
    lab.kubectl(&format!("get --raw=/api/v1/namespaces/default/configmaps?word={PASSWORD}"), "").text();
    eventually("the audit log holds it", || cluster.log("first", "kube-audit", "").contains(PASSWORD));
    // One that somebody else has removed is not missing.
    let id = "0".repeat(32);
    add(
        "nodes.toml",
        &format!("[[nodes]]\nname = 'removed'\nid = '{id}'\nrole = 'worker'\nendpoint = '192.0.2.250'\n"),
    );
    let [raw, as_hex, as_base64] = ["raw", "hex", "base64"].map(|name| Digest::of(name).0);
    let inside = BASE64_STANDARD.encode([b"x".as_slice(), as_base64.as_slice(), b"y".as_slice()].concat());
    cluster.say([raw.as_slice(), format!(" {} {inside}\nplanted", hex::encode(as_hex)).as_bytes()].concat());

    let file = lab.path("support.tar.gz");
    assert_eq!(lab.cairn(&format!("support worker --output {}", file.display())).json()["nodes"], json!(["worker"]));
    let ran = lab.cairn(&format!("support --output {}", file.display()));
    ran.assert_failed(4, "the archive lacks 1 of 3 nodes");
    let result: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(result["nodes"], json!(["first", "worker"]), "{result:#}");
    assert!(result["unreachable"]["gone"].is_string(), "{result:#}");
    lab.cairn("node remove gone --skip-drain").json();
    assert!(result["missing"]["nodes/first/previous-logs.txt"].is_string(), "{result:#}");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    lab.cairn(&format!("support nobody --output {}", file.display())).assert_failed(2, "no node nobody");

    let (mut archive, mut entries) = (tar::Archive::new(GzDecoder::new(File::open(&file).unwrap())), BTreeMap::new());
    for entry in archive.entries().unwrap() {
        let (mut entry, mut text) = (entry.unwrap(), String::new());
        entry.read_to_string(&mut text).unwrap();
        entries.insert(entry.path().unwrap().display().to_string(), text);
    }
    for (name, text) in [
        ("summary.json", "gone"),
        ("cluster.json", "\"quorum\": true"),
        ("workspace.json", "\"lab\""),
        ("policy.toml", "v1"),
        ("nodes/first/status.json", "pki/etcd/ca.crt"),
        ("nodes/first/logs.txt", "==> kube-apiserver <=="),
        ("nodes/worker/status.txt", "kubelet"),
        ("nodes/worker/previous-logs.txt", "running kubeadm join"),
    ] {
        let entry = entries.get(&format!("cairn-support/{name}"));
        assert!(entry.is_some_and(|entry| entry.contains(text)), "no {text:?} in {name} of {:#?}", entries.keys());
    }

    let printed = ["logs first", "logs worker", "logs worker --previous"].map(|line| lab.start_plain(line).finish());
    let printed: String = printed.iter().map(|ran| ran.text()).collect();
    let archived: String = entries.into_values().collect();
    let secrets = secrets(cluster);
    for (place, text) in [("the archive", archived), ("the logs", printed)] {
        let text = text.replace('\n', "");
        for planted in [raw, as_hex, as_base64] {
            assert!(holds(&text, &planted), "the search misses a secret that is in {place}");
        }
        for (name, secret) in &secrets {
            assert!(!holds(&text, secret), "{name} is in {place}");
        }
    }
}

fn secrets(Cluster { lab, first, worker }: &Cluster) -> Vec<(String, Vec<u8>)> {
    let owner = lab.owner();
    let seed = |key: &SigningKey| key.to_pkcs8().last_chunk::<32>().unwrap().to_vec();
    // Where PKCS #8 has the private part of a P-256 key.
    let scalar = |text: &str| pem::parse(text).unwrap().contents()[36..68].to_vec();
    let salt = hex::decode(fs::read_to_string(lab.path("secrets/measurement.salt")).unwrap().trim()).unwrap();
    let mut secrets: Vec<(String, Vec<u8>)> = vec![
        ("the master secret".into(), owner.secrets.master.expose().to_vec()),
        ("the salt".into(), salt),
        ("the owner key".into(), seed(&owner.key)),
        ("the CA's key".into(), seed(&owner.secrets.ca_key_of(0))),
        ("the KMS key".into(), owner.secrets.kms_key(0).expose().to_vec()),
        ("the user".into(), USER.into()),
        ("the password".into(), PASSWORD.into()),
        ("a key in PEM".into(), "PRIVATE KEY-----".into()),
    ];
    for name in ["ca.key", "etcd/ca.key", "front-proxy-ca.key", "sa.key"] {
        secrets.push((name.into(), scalar(&fs::read_to_string(first.kubernetes().pki(name)).unwrap())));
    }
    for node in [first, worker] {
        let keys = node.keys();
        for name in ["identity", "wireguard", "volume"] {
            secrets.push((format!("the {name} key of {}", node.name), hex::decode(&keys[name]).unwrap()));
        }
        secrets.push((format!("the kubelet's key of {}", node.name), scalar(&keys["kubelet"])));
        secrets.push((format!("the disk key of {}", node.name), node.ticket().disk_key.unwrap().secret));
    }
    secrets
}

/// Raw as a log would show it, in hex, as a list, or anywhere within base64. `text` must have no line ends.
fn holds(text: &str, secret: &[u8]) -> bool {
    let raw = printable(&String::from_utf8_lossy(secret)).replace('\n', "");
    let base64 = [0, 1, 2].map(|skip| BASE64_STANDARD.encode(&secret[skip..][..(secret.len() - skip) / 3 * 3]));
    let others = [raw, hex::encode(secret), hex::encode_upper(secret), format!("{secret:?}")];
    others.iter().chain(&base64).any(|spelling| text.contains(spelling.as_str()))
}
