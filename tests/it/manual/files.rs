//! Every TOML block is a part of a file that Cairn takes.

use cairn_attest::Policy;
use cairn_model::{ClusterFile, NodeConfig};
use toml::{Table, Value};

use super::{assert_none, page};

const CERTIFICATE: &str = include_str!("../../../src/attest/pki/roots/intel.pem");
const PUBLIC_KEY: &str = "c055289cd3e117a1caceafaf136fedced4fff3f5c10ce24e83650b56bd1932ee";

#[test]
fn every_toml_block_parses_as_a_cluster_a_policy_or_a_node() {
    let (mut count, mut faults) = (0, Vec::new());
    for page in page::all() {
        for block in page.blocks_in(&["toml"]) {
            count += 1;
            if let Err(cause) = parse(&block.text) {
                faults.push(format!("{}:\n{}{cause}", page.name, block.text));
            }
        }
    }
    assert!(count > 5, "only {count} blocks were found");
    assert_none(&faults);
    assert!(parse("[traffic]\nnode_port = [30080]").is_err(), "a misspelt key passes");
}

fn parse(block: &str) -> Result<(), String> {
    let mut shown: Table = toml::from_str(block).map_err(|error| error.to_string())?;
    shown.iter_mut().for_each(|(_, value)| fill_in(value));
    let with = |required: &str| {
        let mut file: Table = toml::from_str(required).unwrap();
        file.extend(shown.clone());
        toml::to_string(&file).unwrap().into_bytes()
    };
    let cluster = ClusterFile::parse(&with("name = 'prod'\nkubernetes.version = 'v1.34.3'"));
    let policy = Policy::parse(&with("version = 1"));
    let node = NodeConfig::parse(&with(&format!("owner_key = '{PUBLIC_KEY}'")));
    match (cluster, policy, node) {
        (Err(cluster), Err(policy), Err(node)) => {
            Err(format!("as cluster.toml: {cluster}\nas a policy: {policy}\nas a node's configuration: {node}"))
        }
        _ => Ok(()),
    }
}

/// Puts real values in place of those that the reader must supply.
fn fill_in(value: &mut Value) {
    match value {
        Value::Table(table) => table.iter_mut().for_each(|(_, value)| fill_in(value)),
        Value::Array(list) => list.iter_mut().for_each(fill_in),
        Value::String(text) => match text.as_str() {
            "<public key>" => *text = PUBLIC_KEY.into(),
            "<SHA-256>" | "<cluster ID>" => *text = "ab".repeat(32),
            "<MRTD>" | "<RTMR 0>" | "<launch measurement or MRTD>" => *text = "ab".repeat(48),
            pem if pem.starts_with("-----BEGIN CERTIFICATE-----\n...") => *text = CERTIFICATE.into(),
            _ => {}
        },
        _ => {}
    }
}
