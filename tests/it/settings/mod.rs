//! The `[settings]` table: what it takes, what it refuses, and what nodes make of it.

mod arguments;
mod digests;
mod files;
pub mod image_server;
mod manifests;
mod refusals;
mod rendering;
mod versions;

use cairn_api as api;
use cairn_model::{ClusterFile, ClusterSpec, Invalid, Role};
use prost::Message;
use serde_json::json;

pub const PASSWORD: &str = "hunter2 @\"x";
pub const LOGIN: &str = "username = 'me'\npassword_file = 'secrets/a.password'\n";
const MANIFEST: &str = "\
# A comment
---
apiVersion: v1
kind: Secret
metadata: { name: word }
stringData: { word: swordfish }
---
apiVersion: v1
kind: List
items:
- { apiVersion: v1, kind: Pod, metadata: { name: a, namespace: b }, mode: 0644 }
";

pub fn certificate() -> String {
    rcgen::generate_simple_self_signed(["ca.test".to_owned()]).unwrap().cert.pem()
}

/// A `cluster.toml` with `lines` under `[settings]`.
fn file(lines: &str) -> String {
    format!("name = 'test'\n[kubernetes]\nversion = 'v1.34.3'\n[settings]\n{lines}")
}

/// Of that file, in a workspace that has a few files.
fn spec(lines: &str) -> Result<ClusterSpec, Invalid> {
    let mut file = ClusterFile::parse(file(lines).as_bytes())?;
    file.settings.check_input(&file.ranges, &file.kubernetes)?;
    file.settings.load(|name| {
        let content = match name {
            "ca.pem" => certificate(),
            "with-key.pem" => certificate() + &rcgen::KeyPair::generate().unwrap().serialize_pem(),
            "secrets/a.password" => format!("{PASSWORD}\r\n"),
            "a.yaml" => MANIFEST.to_owned(),
            "broken.yaml" => "a: 1\nword: [swordfish\n".to_owned(),
            "nameless.yaml" => "{ apiVersion: v1, kind: Pod }".to_owned(),
            "huge.yaml" => format!("{MANIFEST}- {{ filler: {} }}", "a".repeat(600 << 10)),
            _ => return Err(Invalid(format!("there is no {name}"))),
        };
        Ok(content.into_bytes())
    })?;
    Ok(file.into_spec(&"192.0.2.1".parse()?))
}

fn with_secrets() -> ClusterSpec {
    spec(&format!(
        "ca_files = ['ca.pem']\nmanifests = ['a.yaml']\n\
         [settings.proxy]\nurl = 'http://proxy.test:3128'\nno_proxy = ['.corp.test']\n{LOGIN}\
         [settings.registries.'docker.io']\nmirrors = ['https://mirror.test:5000/v2/hub']\n{LOGIN}"
    ))
    .unwrap()
}

#[test]
fn the_examples_in_a_new_cluster_file_are_valid() {
    let folder = tempfile::tempdir().unwrap();
    let cairn = |arguments: &[&str]| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_cairn"));
        let output = command.current_dir(folder.path()).args(arguments).output().unwrap();
        assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let write = |name: &str, content: &str| std::fs::write(folder.path().join(name), content).unwrap();
    cairn(&["new", "demo", "--workspace", "."]);
    let text = std::fs::read_to_string(folder.path().join("cluster.toml")).unwrap();
    let examples = &text[text.find("# [traffic]").unwrap()..text.find("# [cloud]").unwrap()];
    let lines = examples.lines().filter_map(|line| line.strip_prefix("# "));
    let lines: Vec<_> = lines.filter(|line| line.starts_with('[') || line.contains(" = ")).collect();
    write("cluster.toml", &format!("{text}\n{}\n", lines.join("\n")));
    write("ca.pem", &certificate());
    write("addons.yaml", MANIFEST);
    write("secrets/registry.password", PASSWORD);
    for shown in [cairn(&["config", "check", "cluster.toml"]), cairn(&["--json", "config", "check", "cluster.toml"])] {
        assert!(shown.contains("secrets/registry.password") && shown.contains("max-pods"), "{shown}");
        assert!(!shown.contains("hunter2") && !shown.contains("swordfish"), "{shown}");
    }
}

#[test]
fn files_travel_in_the_specification_and_are_never_shown() {
    let spec = with_secrets();
    assert_eq!(spec.settings.files.get("secrets/a.password"), PASSWORD);
    let message = api::ClusterSpec::from(&spec);
    assert_eq!(ClusterSpec::try_from(message.clone()).as_ref(), Ok(&spec));
    let shown = format!("{spec:?} {message:?} {}", json!(spec.settings));
    assert!(!shown.contains("hunter2") && !shown.contains("swordfish"), "{shown}");

    // A node checks for itself.
    assert!(ClusterSpec::try_from(api::ClusterSpec { files: None, ..message.clone() }).is_err());
    let settings = json!({ "kubelet_args": { "anonymous-auth": "true" } }).to_string();
    assert!(ClusterSpec::try_from(api::ClusterSpec { settings, files: None, ..message }).is_err());
}

#[test]
fn a_worker_gets_logins_and_no_manifests() {
    let sent = |role| {
        let message = api::ClusterSpec::from(&with_secrets().for_role(role));
        ClusterSpec::try_from(message.clone()).unwrap();
        String::from_utf8_lossy(&message.encode_to_vec()).into_owned()
    };
    assert!(sent(Role::ControlPlane).contains("swordfish"));
    assert!(sent(Role::Worker).contains("hunter2") && !sent(Role::Worker).contains("swordfish"));
}

#[test]
fn manifests_are_read_as_kubectl_reads_them() {
    let objects = with_secrets().settings.objects().unwrap();
    let names: Vec<_> =
        objects.iter().map(|it| (it.kind.as_str(), it.namespace.as_deref(), it.name.as_str())).collect();
    assert_eq!(names, [("Secret", None, "word"), ("Pod", Some("b"), "a")]);
    assert_eq!(objects[1].body["mode"], 0o644);
}

#[test]
fn a_node_is_in_every_group_that_its_name_matches() {
    let settings = spec(
        "[[settings.node_groups]]\nnodes = ['*']\nlabels = { pool = 'any', zone = 'a' }\ntaints = ['t=1:NoSchedule']\n\
         [[settings.node_groups]]\nnodes = ['gpu-*', 'big']\nlabels = { pool = 'gpu' }\ntaints = ['t=2:NoSchedule']",
    )
    .unwrap()
    .settings;
    let of = |name: &str, role| {
        let found = settings.membership(&name.parse().unwrap(), role);
        json!([found.labels, found.taints])
    };
    assert_eq!(of("gpu-1", Role::Worker), json!([{ "pool": "gpu", "zone": "a" }, ["t=2:NoSchedule"]]));
    assert_eq!(of("bigger", Role::Worker), json!([{ "pool": "any", "zone": "a" }, ["t=1:NoSchedule"]]));
    assert_eq!(of("big", Role::ControlPlane), json!([{ "pool": "gpu", "zone": "a" }, []]));
}
