//! Secrets in etcd, under the KMS provider of two control planes.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_api::keys_client::KeysClient;
use cairn_api::{ProbeKmsKeyRequest, RotateKmsKeyRequest};
use cairn_kube::kms::api::key_management_service_client::KeyManagementServiceClient;
use cairn_kube::kms::{self, api};
use nix::sys::signal::Signal;
use prost::Message;
use serde_json::json;
use tonic::Code;
use tonic::transport::Endpoint;

use crate::support::cluster::{Lab, Node, Ran, assert_code};
use crate::support::netns::{PATIENCE, eventually, within};

const MARKER: &str = "a-word-that-etcd-must-never-see";
/// More than one page.
const SECRETS: usize = 55;

#[test]
fn secrets_are_encrypted_in_etcd_and_outlive_a_rotation() {
    let lab = Lab::new();
    let (one, two) = (lab.founder("one"), lab.pristine("two"));
    lab.cairn(&format!("node add {} --role control-plane", two.address)).json();
    let socket = kms::socket(&one.kubernetes());
    let modes =
        [socket.parent().unwrap(), &socket].map(|path| fs::metadata(path).unwrap().permissions().mode() & 0o777);
    assert_eq!(modes, [0o700, 0o600]);

    let secret = |index| {
        let metadata = json!({ "name": format!("s{index}") });
        json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": index == 0, "stringData": { "word": MARKER } })
    };
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": (0..SECRETS).map(secret).collect::<Vec<_>>() });
    lab.kubectl("create --validate=false --filename=-", &list.to_string()).text();
    let before = assert_stored_under(&one, "epoch-0");
    assert_eq!(lab.cairn("key status").json(), json!({ "epoch": 0, "rotating": false }));

    // One API server has to find the socket of a new agent. The other hears nothing of the new key.
    one.restart_agent();
    eventually("the agent is back", || one.log("agent").matches("reporting to the registry").count() >= 2);
    two.signal(Some("kube-apiserver"), Signal::SIGSTOP);
    let mut keys = KeysClient::new(lab.dial(&one, &lab.owner().credentials()));
    let mut step = |epoch| lab.run(keys.rotate_kms_key(RotateKmsKeyRequest { epoch })).map(|reply| reply.into_inner());
    assert_code(step(2), Code::FailedPrecondition, "cannot be the next");
    assert!(!step(1).unwrap().finished);
    lab.cairn("key rotate --wait 0").assert_failed(1, "two (its API server cannot write a Secret");
    assert_eq!(lab.cairn("key status").json(), json!({ "epoch": 1, "rotating": true }));

    // Started anew under epoch 1, it knows no seed of epoch 0.
    two.signal(Some("kube-apiserver"), Signal::SIGKILL);
    within(PATIENCE * 4, "the API server is back", || read(&lab, &two).succeeded());
    assert_reads(&lab, &two);
    assert_eq!(assert_stored_under(&one, "epoch-0"), before);

    assert_eq!(lab.cairn("key rotate").json(), json!({ "epoch": 1, "rewritten": SECRETS }));
    assert_stored_under(&one, "epoch-1");
    assert!(one.etcdctl("get --prefix /registry/secrets/kube-system/")["kvs"].is_null(), "a probe is left");
    assert_reads(&lab, &one);
    assert_reads(&lab, &two);
    // As after a lost reply.
    assert!(step(1).unwrap().finished);
    assert_eq!(lab.cairn("key status").json(), json!({ "epoch": 1, "rotating": false }));

    // A healthy API server that has not asked yet is waited for too, and not only once.
    step(2).unwrap();
    step(2).unwrap();
    let waiting_for = step(2).unwrap().waiting_for;
    for node in [&one, &two] {
        let probe = lab.run(KeysClient::new(lab.dial(node, &one.credentials())).probe_kms_key(ProbeKmsKeyRequest {}));
        assert!(probe.unwrap().get_ref().epoch == 2 || waiting_for.contains_key(&node.name), "{waiting_for:?}");
    }

    without_quorum_a_new_agent_decrypts_and_names_no_key(&lab, &one, &two, &before["/registry/secrets/default/s0"]);
}

fn without_quorum_a_new_agent_decrypts_and_names_no_key(lab: &Lab, one: &Node, two: &Node, old: &api::StoredObject) {
    two.power_off();
    one.restart_agent();
    let endpoint = Endpoint::from_shared(format!("unix://{}", kms::socket(&one.kubernetes()).display())).unwrap();
    eventually("the provider listens", || lab.run(endpoint.connect()).is_ok());
    let mut provider = KeyManagementServiceClient::new(lab.run(endpoint.connect()).unwrap());
    let mut decrypt = |key_id: &str| {
        lab.run(provider.decrypt(api::DecryptRequest { ciphertext: old.wrapped_seed.clone(), key_id: key_id.into() }))
    };
    assert_eq!(decrypt("epoch-0").unwrap().into_inner().plaintext.len(), 32);
    assert_code(decrypt("epoch-1"), Code::InvalidArgument, "damaged");
    assert_code(decrypt("epoch-00"), Code::InvalidArgument, "knows no key");
    // A guess could take the API server back to epoch 0.
    assert_code(lab.run(provider.status(api::StatusRequest {})), Code::Unavailable, "epoch");
}

/// Checks the Secrets as etcd has them.
#[track_caller]
fn assert_stored_under(node: &Node, key_id: &str) -> BTreeMap<String, api::StoredObject> {
    let mut objects = BTreeMap::new();
    for pair in node.etcdctl("get --prefix /registry/secrets/default/")["kvs"].as_array().unwrap() {
        let [key, value] = ["key", "value"].map(|field| BASE64_STANDARD.decode(pair[field].as_str().unwrap()).unwrap());
        let text = String::from_utf8_lossy(&value);
        assert!(!text.contains(MARKER) && !text.contains(&BASE64_STANDARD.encode(MARKER)), "{text}");
        let object = api::StoredObject::decode(value.strip_prefix(b"k8s:enc:kms:v2:cairn:").unwrap()).unwrap();
        assert_eq!(object.key_id, key_id);
        objects.insert(String::from_utf8(key).unwrap(), object);
    }
    assert_eq!(objects.len(), SECRETS);
    objects
}

fn read(lab: &Lab, node: &Node) -> Ran {
    let server = format!("--server=https://{}:6443 --tls-server-name=127.0.0.1", node.address);
    lab.kubectl(&format!("{server} get --raw=/api/v1/secrets"), "")
}

#[track_caller]
fn assert_reads(lab: &Lab, node: &Node) {
    let list = read(lab, node).json();
    let secrets =
        list["items"].as_array().unwrap().iter().filter(|secret| secret["metadata"]["namespace"] == "default");
    let words: Vec<_> = secrets.map(|secret| secret["data"]["word"].as_str().unwrap()).collect();
    assert_eq!(words, vec![BASE64_STANDARD.encode(MARKER); SECRETS]);
}
