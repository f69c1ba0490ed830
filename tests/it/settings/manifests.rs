//! `manifests` reads what `kubectl apply` reads, with the real kubectl as the judge.

use std::{fs, thread};

use cairn_model::{ClusterFile, Invalid};
use serde_json::Value;
use tempfile::TempDir;

use super::file;
use crate::cli::{cairn, json};
use crate::support::netns::Host;

const MAP: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\n";
const JSON: &str = r#"{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}}"#;

fn read(text: &str) -> Result<Vec<Value>, Invalid> {
    let mut settings = ClusterFile::parse(file("manifests = ['a.yaml']").as_bytes())?.settings;
    // The stack of the command's main thread. Unoptimised, the parser needs more than a test's.
    let thread = thread::Builder::new().stack_size(8 << 20);
    thread::scope(|scope| thread.spawn_scoped(scope, || settings.load(|_| Ok(text.into()))).unwrap().join().unwrap())?;
    Ok(settings.objects()?.into_iter().map(|object| object.body).collect())
}

fn nested(levels: usize) -> String {
    format!("{MAP}spec: {}1{}\n", "[".repeat(levels), "]".repeat(levels))
}

#[test]
fn kubectl_reads_the_same_objects() {
    let aliases: String = (0..300).map(|number| format!("  k{number}: *v\n")).collect();
    let samples = [
        format!("{MAP}data:\n  a: &v x\n{aliases}"),
        format!("{MAP}---\n").repeat(1100),
        format!("{JSON}\n{JSON}{JSON}"),
        format!("{JSON}\n---\n{MAP}"),
        JSON.replace(", ", ",\n\t").replace("\"a\"", r#""a", "annotations": {"b": "\ud83d\ude00 \/"}"#),
        format!("apiVersion: v1\nkind: ConfigMapList\nitems:\n- {JSON}\n- metadata: {{name: b}}\n"),
        format!("apiVersion: v1\nkind: List\nitems:\n--- # none\n{MAP}...\n"),
        format!("{MAP}data:\n  a: first\n  a: last\n  9000: default/web:80\n"),
        format!("{MAP}base: &base {{a: 1, b: 2}}\nspec:\n  <<: *base\n  b: 3\n"),
        format!("{MAP}spec: [0644, 0o17, 0x1f, 1_000, 1.5, yes, Off, ~, 2001-01-01, 1:30, =, 1.2.3, !!str 1, 500m]\n"),
        format!("{MAP}spec:\n  args: [\n  a,\n  b\n  ]\n  text: \"one\n  two\"\n"),
        format!("{MAP}spec:\n{}  - a\n", "  # a comment\n".repeat(200)),
        "apiVersion: rbac.authorization.k8s.io/v1\nkind: ClusterRole\nmetadata:\n  name: 'oidc#a b+c..d?'\n".into(),
        nested(90),
    ];
    let (host, folder) = (Host::unplugged(), TempDir::new().unwrap());
    let path = folder.path().join("a.yaml");
    for sample in samples {
        fs::write(&path, &sample).unwrap();
        let mut kubectl = host.command("kubectl");
        kubectl.env("KUBECONFIG", "/dev/null").args([
            "patch",
            "--local",
            "--type=merge",
            "--patch={}",
            "--output=json",
        ]);
        let output = kubectl.arg("--filename").arg(&path).output().unwrap();
        assert!(output.status.success(), "{sample:.300}: {}", String::from_utf8_lossy(&output.stderr));
        let theirs: Vec<Value> = serde_json::Deserializer::from_slice(&output.stdout).into_iter().flatten().collect();
        assert_eq!(read(&sample), Ok(theirs), "{sample:.300}");
    }
}

#[test]
fn a_limit_of_the_reader_is_named() {
    let doubling: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    let long = format!("{MAP}a: &a {}\nb: [{}]\n", "x".repeat(400 << 10), "*a, ".repeat(50_000));
    let deep_json = JSON.replace("}}", &format!("}}, \"spec\": {}{}}}", "[".repeat(126), "]".repeat(126)));
    for (text, limit) in [
        (nested(110), "limit of 100 levels"),
        (nested(5000), "limit of 100 levels"),
        (deep_json, "limit of 100 levels"),
        (format!("{MAP}a0: &a0 x\n{doubling}"), "limit of 512 KiB"),
        (long, "limit of 512 KiB"),
    ] {
        let Invalid(error) = read(&text).unwrap_err();
        assert!(error.contains(limit), "{text:.200}: {error}");
    }
}

#[test]
fn a_folder_stands_for_its_manifests() {
    let folder = TempDir::new().unwrap();
    fs::create_dir_all(folder.path().join("addons/deeper.yaml")).unwrap();
    for (name, content) in [("b.yml", MAP), ("a.json", JSON), ("c.yaml", MAP), ("README.md", "[")] {
        fs::write(folder.path().join("addons").join(name), content).unwrap();
    }
    fs::write(folder.path().join("cluster.toml"), file("manifests = ['addons/']")).unwrap();
    let understood = json(cairn(folder.path(), "config check cluster.toml"));
    assert_eq!(
        understood["settings"]["manifests"],
        serde_json::json!(["addons/a.json", "addons/b.yml", "addons/c.yaml"])
    );
}
