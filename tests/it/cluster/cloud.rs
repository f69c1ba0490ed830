//! A cluster with a `[cloud]` table, through Init and Join. No controller runs.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn::model::Cloud;
use prost::Message;

use crate::cloud_settings::{SECRET, credential_file};
use crate::support::cluster::{Lab, Node};
use crate::support::guest::{Kind, MAKERS, OURS};

const TABLE: &str = "\n[cloud]\nprovider = 'aws'\nregion = 'us-east-2'\ncredential = 'cloud.json'\n";

fn init_and_join(lab: &Lab) -> [Node; 2] {
    lab.edit_policy(|policy| MAKERS.trust_unpinned(policy));
    fs::write(lab.path("cluster.toml"), fs::read_to_string(lab.path("cluster.toml")).unwrap() + TABLE).unwrap();
    let outsider = lab.pristine("outsider");
    lab.cairn(&format!("init {}", outsider.address)).assert_failed(2, "cloud.json");
    fs::write(lab.path("secrets/cloud.json"), credential_file(Cloud::Aws)).unwrap();
    assert!(!lab.cairn(&format!("init {}", outsider.address)).succeeded());

    let nodes = ["init", "node add"].map(|command| {
        let node = lab.guest("", Kind::In(Cloud::Aws, None), OURS, "").started();
        node.await_console("pristine");
        lab.cairn(&format!("{command} {}", node.address)).json();
        assert_eq!(lab.listed("nodes", &node.name)["provider_id"], format!("aws:///us-east-2b/{}", node.name));
        node
    });
    let _adding = lab.start(&format!("node add {}", outsider.address));
    outsider.await_console("this node is on no cloud");
    nodes
}

#[test]
fn the_credential_stays_with_control_planes() {
    let lab = Lab::new();
    let [first, worker] = init_and_join(&lab);
    let has_secret = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains("s3cr3t");
    assert!(has_secret(&first.ticket().encode_to_vec()) && !has_secret(&worker.ticket().encode_to_vec()));
    assert!(!has_secret(first.log("agent").as_bytes()));
    let secret = lab.kubectl("get secret cairn-cloud -n kube-system -o json", "").json();
    assert_eq!(secret["data"]["AWS_SECRET_ACCESS_KEY"], BASE64_STANDARD.encode(SECRET));
}
