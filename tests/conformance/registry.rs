//! Debian's `docker-registry` on the cluster's bridge, as the mirror of each registry that the suites name.

use std::fs;
use std::path::Path;

use cairn_model::Digest;
use serde_json::{Value, json};

use crate::images::Image;
use crate::lab::{Lab, Running, certify_registry};

const ADDRESS: &str = "192.168.77.1";
const PORT: u16 = 5000;
const MIRRORED: [&str; 3] = ["registry.k8s.io", "k8s.gcr.io", "gcr.io"];
/// Goes with the cluster, so that a kept one meets the certificate that it trusts.
const FOLDER: &str = "local/registry";
const MEDIA: &str = "application/vnd.oci.image";

/// Makes the registry's certificate, and returns what `cluster.toml` needs to pull from it.
pub fn settings(lab: &Lab) -> String {
    let folder = lab.workspace.join(FOLDER);
    write(&folder.join("ca.pem"), certify_registry(&folder, ADDRESS));

    let mut settings = format!("\n[settings]\nca_files = ['{FOLDER}/ca.pem']\n");
    for host in MIRRORED {
        settings += &format!("registries.'{host}'.mirrors = ['https://{ADDRESS}:{PORT}']\n");
    }
    settings
}

pub fn serve(lab: &Lab, images: &[Image]) -> Running {
    let folder = lab.workspace.join(FOLDER);
    for image in images {
        store(&folder.join("docker/registry/v2"), image);
    }
    let tls = json!({ "certificate": folder.join("tls.crt"), "key": folder.join("tls.key") });
    let configuration = json!({
        "version": "0.1",
        "storage": { "filesystem": { "rootdirectory": folder } },
        "http": { "addr": format!("{ADDRESS}:{PORT}"), "tls": tls },
    });
    let file = folder.join("config.yml");
    write(&file, configuration.to_string());
    let mut server = Running::start(lab.on_underlay("docker-registry").arg("serve").arg(file));
    server.until_it_says("listening on");
    server
}

/// Lays an image out as a push under each of its names would.
fn store(root: &Path, image: &Image) {
    let mut digests = Vec::new();
    let mut add_blob = |kind: &str, digest: Digest, content: &[u8]| {
        let file = root.join(format!("blobs/sha256/{:.2}/{digest}/data", digest.to_string()));
        if !file.exists() {
            write(&file, content);
        }
        digests.push(digest);
        json!({ "mediaType": format!("{MEDIA}.{kind}"), "digest": format!("sha256:{digest}"), "size": content.len() })
    };
    let layers = image.layers.iter().map(|layer| add_blob("layer.v1.tar", layer.digest, &layer.content));
    let layers: Vec<Value> = layers.collect();
    let rootfs =
        json!({ "type": "layers", "diff_ids": layers.iter().map(|layer| &layer["digest"]).collect::<Vec<_>>() });
    let config =
        json!({ "architecture": "amd64", "os": "linux", "config": image.config, "rootfs": rootfs }).to_string();
    let config = add_blob("config.v1+json", Digest::of(config.as_bytes()), config.as_bytes());
    let kind = "manifest.v1+json";
    let manifest =
        json!({ "schemaVersion": 2, "mediaType": format!("{MEDIA}.{kind}"), "config": config, "layers": layers });
    let manifest = manifest.to_string();
    let own = Digest::of(manifest.as_bytes());
    add_blob(kind, own, manifest.as_bytes());

    for name in &image.names {
        let (_host, name) = name.split_once('/').unwrap();
        let (repository, tag) = name.split_once(':').unwrap();
        let link = |folder: String, digest: &Digest| {
            write(&root.join(format!("repositories/{repository}/{folder}/link")), format!("sha256:{digest}"));
        };
        for digest in &digests {
            link(format!("_layers/sha256/{digest}"), digest);
        }
        link(format!("_manifests/revisions/sha256/{own}"), &own);
        link(format!("_manifests/tags/{tag}/current"), &own);
    }
}

fn write(path: &Path, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}
