//! Data keys.

use cairn_api as api;
use cairn_api::keys_client::KeysClient;
use cairn_model::KeyScope;
use serde_json::json;
use tonic::Code;

use super::{CLUSTERS, Cluster};
use crate::support::cluster::{Node, assert_code};

#[test]
fn each_caller_gets_its_own_data_keys() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let derived = |scope, length: u32| {
        hex::encode(
            lab.owner().secrets.data_key(scope, &"volume".parse().unwrap(), length.try_into().unwrap()).unwrap(),
        )
    };
    let get = |server: &Node, caller: &Node, id: &str, length| {
        let mut client = KeysClient::new(lab.dial(server, &caller.credentials()));
        lab.run(client.get_data_key(api::GetDataKeyRequest { id: id.into(), length }))
    };
    for node in [first, worker] {
        let reply = get(first, node, "volume", 48).unwrap().into_inner();
        assert_eq!(hex::encode(&reply.key), derived(KeyScope::Node(node.id()), 48));
        assert_eq!(format!("{reply:?}"), "GetDataKeyResponse");
    }
    let expected = json!({ "id": "volume", "length": 32, "key": derived(KeyScope::Owner, 32) });
    assert_eq!(lab.cairn("key get volume").json(), expected);
    assert_eq!(lab.start_plain("key get volume --length 64").finish().text().trim(), derived(KeyScope::Owner, 64));

    assert_code(get(first, worker, "volume", u32::MAX), Code::InvalidArgument, "16 to 1024 bytes");
    assert_code(get(first, worker, &"a".repeat(257), 32), Code::InvalidArgument, "1 to 256 bytes");
    assert_code(get(worker, first, "volume", 32), Code::FailedPrecondition, "not a control plane");
    lab.cairn("key get volume --length 8").assert_failed(2, "16 to 1024 bytes");
}

#[test]
fn only_the_api_server_mounts_the_kms_socket() {
    let Cluster { first, .. } = &*CLUSTERS.shared();
    let paths = first.kubernetes();
    let documents = std::fs::read_to_string(paths.kubeadm_config()).unwrap();
    let cluster: serde_json::Value = serde_json::from_str(documents.split("---\n").nth(1).unwrap()).unwrap();
    let has_socket =
        |volume: &serde_json::Value| cairn_kube::kms::socket(&paths).starts_with(volume["hostPath"].as_str().unwrap());
    let mounts_it = |program| cluster[program]["extraVolumes"].as_array().unwrap().iter().any(has_socket);
    assert_eq!(["apiServer", "controllerManager", "scheduler"].map(mounts_it), [true, false, false]);
}
