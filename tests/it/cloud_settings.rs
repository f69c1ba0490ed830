//! The `[cloud]` table, provider IDs and credentials, as an owner writes them.

use std::fs;

use cairn_api as api;
use cairn_model::{Cloud, CloudCredential, ClusterFile, ClusterSpec, Invalid, ProviderId};
use tempfile::TempDir;

use crate::cli::{assert_bad_input, cairn, json};

pub const AWS: &str = "provider = 'aws'\nregion = 'eu-west-1'\n";
pub const GCP: &str = "provider = 'gcp'\nproject = 'ours'\n";
pub const AZURE: &str = "provider = 'azure'\nregion = 'westeurope'\nsubscription = '12-ab'\nresource_group = 'Ours'\n";
pub const SECRET: &str = "s3cr3t\"$(HOME)\n";
const AZURE_GROUP: &str = "azure:///subscriptions/12-ab/resourceGroups/ours/providers/Microsoft.Compute";

pub fn spec(table: &str) -> Result<ClusterSpec, Invalid> {
    let file = format!("name = 'test'\n[kubernetes]\nversion = 'v1.34.3'\n[cloud]\n{table}");
    Ok(ClusterFile::parse(file.as_bytes())?.into_spec(&"192.0.2.1".parse()?))
}

/// As each cloud's command line writes it.
pub fn credential_file(cloud: Cloud) -> String {
    let file = match cloud {
        Cloud::Aws => serde_json::json!({ "AccessKey": { "AccessKeyId": "KEYID", "SecretAccessKey": SECRET } }),
        Cloud::Gcp => serde_json::json!({ "type": "service_account", "client_email": "KEYID", "private_key": SECRET }),
        Cloud::Azure => serde_json::json!({ "appId": "KEYID", "password": SECRET, "tenant": "tenant-1" }),
    };
    file.to_string()
}

#[test]
fn the_table_that_new_writes_works_once_it_is_uncommented() {
    let folder = TempDir::new().unwrap();
    let (at, file) = (folder.path(), folder.path().join("cluster.toml"));
    json(cairn(at, "new demo --workspace ."));
    assert_eq!(json(cairn(at, "config check cluster.toml")).get("cloud"), None);
    let text = fs::read_to_string(&file).unwrap();
    let (before, table) = text.split_at(text.find("# [cloud]").unwrap());
    let (table, after) = table.split_once("\n\n").unwrap();
    let table: Vec<_> = table.lines().map(|line| line[1..].trim_start()).collect();
    fs::write(&file, format!("{before}{}\n{after}", table.join("\n"))).unwrap();
    let cloud = &json(cairn(at, "config check cluster.toml"))["cloud"];
    assert_eq!((&cloud["provider"], &cloud["node_groups"][0]["max"]), (&"aws".into(), &10.into()));

    fs::write(&file, fs::read_to_string(&file).unwrap().replace("\"cloud.json\"", "\"../cloud.json\"")).unwrap();
    assert_bad_input(cairn(at, "config check cluster.toml"), "cloud.credential takes");
}

#[test]
fn bad_settings_are_named_here_and_on_the_wire() {
    let group = |rest: &str| format!("[[cloud.node_groups]]\nname = 'a'\n{rest}\n");
    for (table, cause) in [
        ("provider = 'aws'".to_owned(), "cloud.region is missing"),
        (format!("{AWS}project = 'ours'"), "cloud.project has no meaning"),
        (format!("{AWS}regoin = 'x'"), "unknown field"),
        (format!("{GCP}network = \"a\\ntoken-url = b\""), "cloud.network takes"),
        (format!("{GCP}{}", group("min = 0\nmax = 1")), "node_groups.zone is missing"),
        (format!("{AWS}{}", group("min = 2\nmax = 1")), "needs a max"),
        (format!("{AWS}{}", group("min = 0\nmax = 1").repeat(2)), "listed twice"),
        (format!("{AWS}{}", group("min = 0\nmax = 1").repeat(101)), "at most 100"),
        (format!("{AWS}{}", group("min = 0\nmax = 1").replace("'a'", "'$(AWS_REGION)'")), "node_groups.name takes"),
        (format!("{AZURE}credential = 'a'\nidentity = 'b'"), "exclude each other"),
    ] {
        let error = spec(&table).unwrap_err();
        assert!(error.0.contains(cause), "{table}: {error}");
    }
    let good = spec(&format!("{GCP}{}", group("zone = 'z-a'\nmin = 0\nmax = 1"))).unwrap();
    let message = api::ClusterSpec::from(&good);
    assert_eq!(ClusterSpec::try_from(message.clone()), Ok(good));
    assert!(ClusterSpec::try_from(api::ClusterSpec { cloud: "provider = 'aws'".into(), ..message }).is_err());
}

#[test]
fn a_cluster_takes_only_instances_that_its_controller_would_find() {
    let set = format!("{AZURE_GROUP}/virtualMachineScaleSets/workers/virtualMachines/3");
    let others = [set.replace("ours", "theirs"), set.replace("12-ab", "34"), format!("{set}/../4")];
    for (table, good, bad) in [
        (
            AWS,
            "aws:///eu-west-1a/i-0abc",
            ["aws:///eu-west-11a/i-0abc", "aws:///eu-west-1a/x/i-0abc", "gce://eu-west-1a/z/a"],
        ),
        (GCP, "gce://ours/z-a/web", ["gce://ours2/z-a/web", "gce://ours/z-a/web.other", "aws:///ours/i-0abc"]),
        (AZURE, set.as_str(), others.each_ref().map(String::as_str)),
    ] {
        let spec = spec(table).unwrap();
        assert_eq!(spec.provider_id(good).unwrap().unwrap().to_string(), good);
        for claimed in bad.into_iter().chain(["", &format!("{good} --flag"), &format!("{good}{}", "a".repeat(400))]) {
            assert!(spec.provider_id(claimed).is_err(), "{claimed}");
        }
        assert_eq!(ClusterSpec { cloud: None, ..spec }.provider_id(good), Ok(None));
    }
    let same = |a: &str, b: &str| a.parse::<ProviderId>().unwrap().is_same_instance(&b.parse().unwrap());
    assert!(same(&set, &set.replace("workers", "WORKERS")) && !same(&set, &set.replace("/3", "/4")));
    assert!(same("gce://a/z/web", "gce://b/z/web") && !same("gce://a/z/web", "gce://a/y/web"));
}

#[test]
fn a_bad_credential_is_named_and_never_quoted() {
    let (aws, azure) = (credential_file(Cloud::Aws), credential_file(Cloud::Azure));
    for (cloud, file, cause) in [
        (Cloud::Gcp, aws.clone(), "has no client_email"),
        (Cloud::Aws, aws[..aws.len() - 1].to_owned(), "is not JSON"),
        (Cloud::Azure, azure.replace("\"tenant\"", "\"other\""), "has no tenant"),
        (Cloud::Azure, format!("{azure}{}", " ".repeat(16 << 10)), "more than"),
    ] {
        let Invalid(error) = CloudCredential::parse(cloud, file.as_bytes()).err().unwrap();
        assert!(error.contains(cause) && !error.contains("s3cr3t"), "{error}");
    }
}
