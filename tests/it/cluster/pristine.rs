//! All that a node refuses before it has an identity. None of it may leave a trace.

use std::fs;

use cairn_api as api;
use cairn_api::diagnosis_client::DiagnosisClient;
use cairn_api::node_client::NodeClient;
use cairn_api::registry_client::RegistryClient;
use cairn_model::{Approval, ClusterSecrets, Digest, NodeId, Role};
use tonic::Code;

use crate::support::cluster::{Lab, Node, Owner, assert_code};
use crate::support::tpm::{EkCa, Swtpm};

#[test]
fn init_names_what_is_wrong_with_the_node() {
    let lab = Lab::new();
    lab.cairn("init 192.0.2.99 --wait 1").assert_failed(4, "was not ready in 1 seconds");

    let foreign = lab.machine("foreign", Swtpm::booted(&EkCa::new(), &lab.image), "").started();
    foreign.await_console("pristine");
    let refused = lab.cairn(&format!("init {} --wait 3600", foreign.address));
    refused.assert_failed(3, "endorsement");
    assert!(!refused.stderr.contains("Waiting"), "{refused:#?}");
    assert_eq!(foreign.calls(), [""; 0]);

    let used = lab.machine("used", lab.tpm(), "");
    let foreign_data = b"somebody's data ".repeat(1 << 17);
    fs::write(used.disk(), &foreign_data).unwrap();
    used.restart_agent();
    used.await_console("locked");
    lab.cairn(&format!("init {}", used.address)).assert_failed(1, "the state disk is not blank");
    let channel = lab.attest(&used, Some(&lab.owner().credentials())).0;
    let activated = lab.run(NodeClient::new(channel).activate(activation(&lab.owner(), used.id())));
    assert_code(activated, Code::FailedPrecondition, "not blank");
    lab.assert_untouched(&used);
    assert!(fs::read(used.disk()).unwrap() == foreign_data);
    assert!(!lab.path("kubeconfig").exists());
    let contacts = fs::read_to_string(lab.path("nodes.toml")).unwrap_or_default();
    assert!(!contacts.contains("192.0.2."), "a refused Init must leave the workspace free: {contacts}");
}

#[test]
fn a_bad_request_changes_nothing() {
    let lab = Lab::new();
    let (owner, node) = (lab.owner(), lab.pristine("first"));
    let channel = lab.attest(&node, Some(&owner.credentials())).0;
    let good = lab.init_request(&owner, &node);
    let refused = |cause: &str, spoil: &dyn Fn(&mut api::ClusterSpec, &mut api::ClusterSecrets)| {
        let mut request = good.clone();
        spoil(request.spec.as_mut().unwrap(), request.secrets.as_mut().unwrap());
        assert_code(lab.init(&channel, request), Code::InvalidArgument, cause);
    };
    refused("but the image has v1.37", &|spec, _| spec.kubernetes_version = "v1.33.0".into());
    let digest = Digest::of("another").to_string();
    refused("component \"kubelet\"", &|spec, _| spec.components = [("kubelet".into(), digest.clone())].into());
    refused("overlaps", &|spec, _| spec.service_range.clone_from(&spec.mesh_range));
    refused("192.0.2.", &|spec, _| spec.mesh_range = "192.0.0.0/16".into());
    refused("name is missing", &|spec, _| spec.name.clear());
    refused("endpoint is missing", &|spec, _| spec.endpoint.clear());
    refused("master_secret", &|_, secrets| secrets.master_secret.clear());
    refused("measurement_salt", &|_, secrets| secrets.measurement_salt.clear());
    refused("ca_certificate", &|_, secrets| secrets.master_secret[0] ^= 1);
    refused("policy", &|_, secrets| secrets.policy.clear());
    let other_machines = EkCa::new().policy(&[&lab.image]).to_toml();
    refused("refuses this very node", &|_, secrets| secrets.policy.clone_from(&other_machines));
    let other_cluster = cairn_attest::Policy { cluster_id: Some(Owner::random().cluster()), ..lab.policy() };
    refused("another cluster", &|_, secrets| secrets.policy = other_cluster.to_toml());
    let mut workers_only = lab.policy();
    workers_only.images[0].control_plane = false;
    refused("be a control plane", &|_, secrets| secrets.policy = workers_only.to_toml());
    assert_code(lab.init(&channel, api::InitRequest { spec: None, ..good.clone() }), Code::InvalidArgument, "spec");
    assert_code(lab.init(&channel, api::InitRequest { secrets: None, ..good }), Code::InvalidArgument, "secrets");
    let sibling = Owner { secrets: ClusterSecrets::random(), ..owner.clone() };
    assert_code(lab.init(&channel, lab.init_request(&sibling, &node)), Code::InvalidArgument, "different clusters");

    let (mut client, good) = (NodeClient::new(channel.clone()), activation(&owner, node.id()));
    for (request, cause) in [
        (api::ActivateRequest { cluster_id: String::new(), ..good.clone() }, "cluster_id"),
        (api::ActivateRequest { endpoints: Vec::new(), ..good.clone() }, "endpoints"),
        (api::ActivateRequest { approval: None, ..good }, "approval"),
        (activation(&owner, NodeId([1; 16])), "not the owner's for this node"),
    ] {
        assert_code(lab.run(client.activate(request)), Code::InvalidArgument, cause);
    }

    assert_code(lab.run(client.refresh_peers(api::RefreshPeersRequest {})), Code::FailedPrecondition, "not a member");
    assert_code(lab.run(client.load_image(futures::stream::empty())), Code::FailedPrecondition, "not a member");
    let listed = lab.run(RegistryClient::new(channel).get_cluster(api::GetClusterRequest::default()));
    assert_code(listed, Code::FailedPrecondition, "not a control plane");

    let file = fs::read_to_string(lab.path("cluster.toml")).unwrap();
    fs::write(lab.path("cluster.toml"), file.replace(&Node::components().version, "v1.33.0")).unwrap();
    lab.cairn(&format!("init {}", node.address)).assert_failed(2, "correct cluster.toml");
    fs::write(lab.path("cluster.toml"), file).unwrap();
    lab.edit_policy(|policy| *policy = workers_only);
    lab.cairn(&format!("init {}", node.address)).assert_failed(3, "be a control plane");
    lab.assert_untouched(&node);
}

#[test]
fn a_caller_without_the_owner_key_gets_no_logs_and_changes_nothing() {
    let lab = Lab::new();
    let (node, other) = (lab.pristine("first"), Owner::random());
    for credentials in [None, Some(other.credentials())] {
        let channel = lab.attest(&node, credentials.as_ref()).0;
        let mut client = NodeClient::new(channel.clone());
        let logs = lab.run(DiagnosisClient::new(channel.clone()).read_logs(api::ReadLogsRequest::default()));
        assert_code(logs, Code::Unauthenticated, "owner key");
        for owner in [&other, &lab.owner()] {
            assert_code(lab.init(&channel, lab.init_request(owner, &node)), Code::Unauthenticated, "owner key");
            assert_code(lab.run(client.activate(activation(owner, node.id()))), Code::Unauthenticated, "owner key");
        }
    }
    let logs = lab.cairn(&format!("logs {}", node.address)).json();
    assert!(logs["logs"]["agent"].as_str().unwrap().contains("pristine"), "{logs}");

    let key = pem::encode(&pem::Pem::new("PRIVATE KEY", other.key.to_pkcs8().as_slice()));
    fs::write(lab.path("secrets/owner.key"), key).unwrap();
    fs::remove_file(lab.path("workspace.toml")).unwrap();
    lab.cairn(&format!("init {}", node.address)).assert_failed(3, "names another owner key");
    let denied = lab.cairn(&format!("logs {}", node.address));
    denied.assert_failed(1, "did not prove the owner key");
    assert_eq!(denied.stdout, "");
    lab.assert_untouched(&node);
}

#[test]
fn a_node_that_is_told_to_join_itself_waits() {
    let lab = Lab::new();
    let node = lab.machine("first", lab.tpm(), "--join 192.0.2.1").started();
    node.await_log("not a member of a cluster yet");
    assert!(!node.log("console").contains("the join was refused"));
    lab.assert_untouched(&node);
}

fn activation(owner: &Owner, node: NodeId) -> api::ActivateRequest {
    api::ActivateRequest {
        cluster_id: owner.cluster().to_string(),
        endpoints: vec!["192.0.2.99".into()],
        approval: Some((&Approval::sign(&owner.key, owner.cluster(), node, Role::Worker)).into()),
    }
}
