//! A cluster with a `[cloud]` table, through Init and Join. No controller runs.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_model::{Cloud, Digest};
use prost::Message;
use serde_json::Value;
use tonic::Code;

use crate::cloud_settings::{SECRET, credential_file};
use crate::settings::image_server::{ADDRESS, ImageServer};
use crate::support::cluster::{Lab, Node, assert_code};
use crate::support::guest::{Kind, MAKERS, OURS};

const TABLE: &str = "\n[cloud]\nprovider = 'aws'\nregion = 'us-east-2'\ncredential = 'cloud.json'\n";

const MANAGER: &str = "provider-aws/cloud-controller-manager";
const TAG: &str = "v1.37.0";

/// Returns the digest that the tag had at first. The tag has moved since, and the registry is gone.
fn look_up_once(lab: &Lab, outsider: &Node) -> Digest {
    let (server, init) = (ImageServer::new(), format!("init {}", outsider.address));
    let mirror =
        format!("[settings]\nca_files = ['ca.pem']\nregistries.'registry.k8s.io'.mirrors = ['https://{ADDRESS}']");
    fs::write(lab.path("cluster.toml"), fs::read_to_string(lab.path("cluster.toml")).unwrap() + &mirror).unwrap();
    fs::write(lab.path("ca.pem"), &server.ca).unwrap();
    let (owner, digest) = (lab.owner(), server.push(MANAGER, TAG, "reviewed"));

    let mut by_tag = lab.init_request(&owner, outsider);
    by_tag.spec.as_mut().unwrap().settings.clear();
    by_tag.secrets.as_mut().unwrap().cloud_credential = credential_file(Cloud::Aws);
    assert_code(
        lab.init(&lab.attest(outsider, Some(&owner.credentials())).0, by_tag),
        Code::InvalidArgument,
        "no digest",
    );

    let _running = server.start(&lab.desk, Value::Null);
    lab.cairn(&init).assert_failed(2, "on no cloud");
    server.push(MANAGER, TAG, "replaced");
    lab.cairn(&init).assert_failed(2, "on no cloud");
    digest
}

/// The restore itself is refused, since the cluster still runs.
fn a_restore_takes_the_backups_digest(lab: &Lab, node: &Node) {
    let (record, backup) = (lab.path("cloud-images.toml"), lab.path("cloud.backup"));
    let recorded = fs::read_to_string(&record).unwrap();
    lab.cairn(&format!("backup {}", backup.display())).json();
    fs::remove_file(&record).unwrap();
    lab.cairn(&format!("restore {} {}", backup.display(), node.address)).assert_failed(1, "still answers");
    assert_eq!(fs::read_to_string(&record).unwrap(), recorded);
}

fn init_and_join(lab: &Lab) -> [Node; 2] {
    lab.edit_policy(|policy| MAKERS.trust_unpinned(policy));
    fs::write(lab.path("cluster.toml"), fs::read_to_string(lab.path("cluster.toml")).unwrap() + TABLE).unwrap();
    let outsider = lab.pristine("outsider");
    lab.cairn(&format!("init {}", outsider.address)).assert_failed(2, "cloud.json");
    fs::write(lab.path("secrets/cloud.json"), credential_file(Cloud::Aws)).unwrap();
    let digest = look_up_once(lab, &outsider);

    let nodes = ["init", "node add"].map(|command| {
        let node = lab.guest("", Kind::In(Cloud::Aws, None), OURS, "").started();
        node.await_console("pristine");
        lab.cairn(&format!("{command} {}", node.address)).json();
        assert_eq!(lab.listed("nodes", &node.name)["provider_id"], format!("aws:///us-east-2b/{}", node.name));
        node
    });
    let manager = lab.kubectl("get daemonset cloud-controller-manager -n kube-system -o json", "").json();
    let image = &manager["spec"]["template"]["spec"]["containers"][0]["image"];
    assert_eq!(*image, format!("registry.k8s.io/{MANAGER}:{TAG}@sha256:{digest}"));
    assert_eq!(lab.cairn("apply --dry-run").json()["cluster"], serde_json::json!([]));
    a_restore_takes_the_backups_digest(lab, &outsider);
    let _adding = lab.start(&format!("node add {}", outsider.address));
    outsider.await_console("this node is on no cloud");
    nodes
}

#[test]
fn controllers_are_installed_by_digest_and_the_credential_stays_with_control_planes() {
    let lab = Lab::new();
    let [first, worker] = init_and_join(&lab);
    let has_secret = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains("s3cr3t");
    assert!(has_secret(&first.ticket().encode_to_vec()) && !has_secret(&worker.ticket().encode_to_vec()));
    assert!(!has_secret(first.log("agent").as_bytes()));
    let secret = lab.kubectl("get secret cairn-cloud -n kube-system -o json", "").json();
    assert_eq!(secret["data"]["AWS_SECRET_ACCESS_KEY"], BASE64_STANDARD.encode(SECRET));
}
