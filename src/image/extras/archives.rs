//! Container images that a node imports at boot. A node that cannot import one does not start, so they are checked.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cairn_model::Digest;
use cairn_model::text::quoted;
use cairn_os::files;
use serde::Deserialize;

use super::Reader;
use crate::oci::SYSTEM_IMAGES;
use crate::oci_names::{is_full_name, name_in};
use crate::overlay::Overlay;
use crate::sbom::Sbom;

/// The agent reads it. A line has an archive's path, and the names of its images.
const LIST: &str = "usr/share/cairn/images.list";
/// An index may name indexes. Tools write one level.
const MAX_DEPTH: usize = 4;

pub(super) struct Archive {
    pub digest: Digest,
    /// Each name with the digest of its manifest or index.
    pub images: Vec<(String, Digest)>,
    content: Vec<u8>,
}

/// An index or a manifest.
#[derive(Deserialize)]
struct Document {
    #[serde(default)]
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    platform: Option<Platform>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

impl Archive {
    pub fn read(path: &Path, reader: &mut Reader) -> Result<Self> {
        let content = reader.read(path)?;
        let images = images(&content).with_context(|| format!("cannot add {}", path.display()))?;
        Ok(Self { digest: Digest::of(&content), images, content })
    }
}

pub(super) fn add(archives: Vec<Archive>, overlay: &mut Overlay, sbom: &mut Sbom) {
    let mut list = String::new();
    for Archive { digest, images, content } in archives {
        let path = format!("usr/share/cairn/images/{digest}.tar");
        overlay.put(&path, content, files::PUBLIC);
        list += &format!("/{path}");
        for (name, digest) in images {
            sbom.extra("container", &name, Some(digest));
            list += &format!(" {name}");
        }
        list += "\n";
    }
    if !list.is_empty() {
        overlay.put(LIST, list, files::PUBLIC);
    }
}

fn images(archive: &[u8]) -> Result<Vec<(String, Digest)>> {
    let advice = "it is no uncompressed OCI archive; `skopeo copy SOURCE oci-archive:FILE:NAME` writes one";
    let members = Members::list(archive).context(advice)?;
    let index = members.0.get("index.json").filter(|_| members.0.contains_key("oci-layout")).context(advice)?;
    let index: Document = serde_json::from_slice(index).context("its index.json is damaged")?;
    ensure!(!index.manifests.is_empty(), "it holds no image");
    let image = |descriptor: &Descriptor| {
        let name = name_in(&descriptor.annotations);
        ensure!(is_full_name(name), "{} is not an image's full name, such as docker.io/library/nginx:1", quoted(name));
        ensure!(!SYSTEM_IMAGES.contains(&name), "{name} is the node's own image, and nothing is replaced");
        members.check_image(descriptor, MAX_DEPTH).with_context(|| format!("in {name}"))?;
        Ok((name.to_owned(), Digest::of(members.blob(descriptor)?)))
    };
    index.manifests.iter().map(image).collect()
}

struct Members<'a>(BTreeMap<String, &'a [u8]>);

impl<'a> Members<'a> {
    /// As in containerd, the last of a name counts.
    fn list(archive: &'a [u8]) -> Option<Self> {
        let mut members = BTreeMap::new();
        for entry in tar::Archive::new(archive).entries().ok()? {
            let entry = entry.ok()?;
            let (start, size) = (usize::try_from(entry.raw_file_position()).ok()?, usize::try_from(entry.size()).ok()?);
            let path = String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
            members.insert(path, archive.get(start..)?.get(..size)?);
        }
        Some(Self(members))
    }

    fn blob(&self, Descriptor { digest, .. }: &Descriptor) -> Result<&[u8]> {
        match self.0.get(&format!("blobs/{}", digest.replace(':', "/"))) {
            Some(blob) if *digest == format!("sha256:{}", Digest::of(blob)) => Ok(blob),
            _ => bail!("the blob {} is missing or damaged; save the image again", quoted(digest)),
        }
    }

    fn check_image(&self, descriptor: &Descriptor, depth: usize) -> Result<()> {
        let is_ours = |platform: &Platform| platform.os == "linux" && platform.architecture == "amd64";
        let document: Document = serde_json::from_slice(self.blob(descriptor)?).context("a manifest is damaged")?;
        if let Some(config) = &document.config {
            let platform = serde_json::from_slice(self.blob(config)?).context("the configuration is damaged")?;
            ensure!(is_ours(&platform), "there is no image for linux/amd64");
            return document.layers.iter().try_for_each(|layer| self.blob(layer).map(drop));
        }
        let ours = document.manifests.iter().find(|inner| inner.platform.as_ref().is_none_or(is_ours));
        self.check_image(ours.filter(|_| depth > 0).context("there is no image for linux/amd64")?, depth - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::oci::{Image, archive};

    fn named(name: &str) -> Vec<u8> {
        archive(&[Image::new(name, &[]).file("a", "the layer's content", 0o644)]).unwrap()
    }

    #[test]
    fn only_a_whole_archive_with_full_names_is_taken() {
        let whole = named("example.com/a:1");
        assert_eq!(images(&whole).unwrap()[0].0, "example.com/a:1");
        let mut damaged = whole.clone();
        damaged[whole.windows(7).position(|window| window == b"layer's").unwrap()] ^= 1;
        for (archive, cause) in [
            (damaged, "missing or damaged"),
            (whole[..whole.len() / 2].to_vec(), "no uncompressed OCI archive"),
            (b"text".to_vec(), "no uncompressed OCI archive"),
            (named("latest"), "full name"),
            (named("library/a:1"), "full name"),
            (named("example.com/a:1\n/etc/passwd"), "full name"),
            (named("cairn.invalid/pause:1"), "nothing is replaced"),
        ] {
            let error = format!("{:#}", images(&archive).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
