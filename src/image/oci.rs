//! Writes OCI archives of small images. The same input gives the same bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use cairn_model::Digest;
use serde_json::{Value, json};
use tar::{EntryType, Header};

const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";
const LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";

/// The names of the pause image and of the empty one for system pods.
pub const SYSTEM_IMAGES: [&str; 2] = ["cairn.invalid/pause:1", "cairn.invalid/base:1"];

/// An image of one layer, for linux/amd64.
#[derive(Default)]
pub struct Image {
    /// The full name, such as `cairn.invalid/pause:1`.
    pub name: String,
    pub entrypoint: Vec<String>,
    /// As `NAME=value`.
    pub env: Vec<String>,
    /// By path, without the leading slash. Parent folders need no entry.
    pub files: BTreeMap<String, Entry>,
}

pub enum Entry {
    File { content: Vec<u8>, mode: u32 },
    Folder { mode: u32 },
    Symlink { target: String },
}

impl Image {
    pub fn new(name: &str, entrypoint: &[&str]) -> Self {
        Self { name: name.into(), entrypoint: entrypoint.iter().map(|&word| word.into()).collect(), ..Self::default() }
    }

    pub fn env(mut self, assignment: &str) -> Self {
        self.env.push(assignment.into());
        self
    }

    pub fn file(self, path: &str, content: impl Into<Vec<u8>>, mode: u32) -> Self {
        self.with(path, Entry::File { content: content.into(), mode })
    }

    pub fn folder(self, path: &str, mode: u32) -> Self {
        self.with(path, Entry::Folder { mode })
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.with(path, Entry::Symlink { target: target.into() })
    }

    fn with(mut self, path: &str, entry: Entry) -> Self {
        self.files.insert(path.trim_start_matches('/').into(), entry);
        self
    }
}

/// An archive that `ctr images import` takes.
pub fn archive(images: &[Image]) -> Result<Vec<u8>> {
    let mut files = BTreeMap::new();
    let mut add_blob = |media_type: &str, content: Vec<u8>| {
        let (digest, size) = (Digest::of(&content), content.len());
        files.insert(format!("blobs/sha256/{digest}"), Entry::File { content, mode: 0o644 });
        json!({ "mediaType": media_type, "digest": format!("sha256:{digest}"), "size": size })
    };
    let mut manifests = Vec::new();
    for image in images {
        let layer = add_blob(LAYER_TYPE, tar(&image.files).with_context(|| format!("cannot pack {}", image.name))?);
        let config = json!({
            "architecture": "amd64",
            "os": "linux",
            "config": { "Entrypoint": image.entrypoint, "Env": image.env },
            "rootfs": { "type": "layers", "diff_ids": [layer["digest"]] },
        });
        let config = add_blob(CONFIG_TYPE, config.to_string().into());
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": [layer] });
        let mut descriptor = add_blob(MANIFEST_TYPE, manifest.to_string().into());
        descriptor["annotations"] =
            json!({ "io.containerd.image.name": image.name, "org.opencontainers.image.ref.name": image.name });
        manifests.push(descriptor);
    }
    let document = |value: Value| Entry::File { content: value.to_string().into(), mode: 0o644 };
    let index = json!({ "schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": manifests });
    files.insert("index.json".into(), document(index));
    files.insert("oci-layout".into(), document(json!({ "imageLayoutVersion": "1.0.0" })));
    tar(&files)
}

fn tar(files: &BTreeMap<String, Entry>) -> Result<Vec<u8>> {
    let with_parents = files.keys().flat_map(|path| Path::new(path).ancestors().filter_map(Path::to_str));
    let mut builder = tar::Builder::new(Vec::new());
    for path in with_parents.filter(|path| !path.is_empty()).collect::<BTreeSet<_>>() {
        let header = |kind, mode, size| {
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_size(size as u64);
            header.set_uid(0);
            header.set_gid(0);
            header
        };
        match files.get(path).unwrap_or(&Entry::Folder { mode: 0o755 }) {
            Entry::File { content, mode } => {
                builder.append_data(&mut header(EntryType::Regular, *mode, content.len()), path, content.as_slice())
            }
            Entry::Folder { mode } => builder.append_data(&mut header(EntryType::Directory, *mode, 0), path, &[][..]),
            Entry::Symlink { target } => builder.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target),
        }
        .with_context(|| format!("cannot add {path:?}"))?;
    }
    Ok(builder.into_inner()?)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn unpack(archive: &[u8]) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::new();
        for entry in tar::Archive::new(archive).entries().unwrap() {
            let (mut entry, mut content) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut content).unwrap();
            files.insert(entry.path().unwrap().display().to_string(), content);
        }
        files
    }

    #[test]
    fn descriptors_lead_from_the_index_to_the_files() {
        let image = Image::new("cairn.invalid/a:1", &["/bin/a"]).file("/bin/a", "program", 0o755);
        let files = unpack(&archive(&[image]).unwrap());
        let blob = |descriptor: &Value| {
            let digest = descriptor["digest"].as_str().unwrap().strip_prefix("sha256:").unwrap();
            let content = &files[&format!("blobs/sha256/{digest}")];
            assert_eq!(Digest::of(content).to_string(), digest);
            assert_eq!(descriptor["size"], content.len());
            content
        };
        let parse = |bytes| serde_json::from_slice::<Value>(bytes).unwrap();
        let manifest = parse(blob(&parse(&files["index.json"])["manifests"][0]));
        assert_eq!(parse(blob(&manifest["config"]))["config"]["Entrypoint"], json!(["/bin/a"]));
        let layer = unpack(blob(&manifest["layers"][0]));
        assert_eq!(layer.keys().collect::<Vec<_>>(), ["bin", "bin/a"]);
        assert_eq!(layer["bin/a"], b"program");
    }

    #[test]
    fn a_path_outside_the_image_is_refused() {
        let error = archive(&[Image::new("a", &[]).file("../a", "", 0o644)]).unwrap_err();
        assert!(format!("{error:#}").contains("cannot add \"..\""), "{error:#}");
    }
}
