//! The names that containerd will give the images of an archive: an OCI layout or `docker save`'s, gzipped or not.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flate2::bufread::MultiGzDecoder;
use serde::Deserialize;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// In the order in which containerd looks for them.
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
const MAX_LIST_BYTES: u64 = 20 << 20;
const NO_ARCHIVE: &str = "it is no whole image archive, plain or gzipped";
const ADVICE: &str = "`docker save NAME:TAG` or `skopeo copy SOURCE oci-archive:FILE:REGISTRY/NAME:TAG` writes one";

#[derive(Deserialize)]
struct Index {
    manifests: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Descriptor {
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct DockerImage {
    #[serde(rename = "RepoTags")]
    tags: Option<Vec<String>>,
}

/// The archive as a plain tar, which is all that containerd reads.
pub fn open(path: &Path) -> io::Result<Box<dyn Read + Send>> {
    let mut file = BufReader::new(File::open(path)?);
    let is_gzipped = file.fill_buf()?.starts_with(&GZIP_MAGIC);
    Ok(if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
}

/// Reads the whole archive, and fails unless a pod could ask for one of its images. Returns how many have no such name.
pub fn check(archive: impl Read) -> Result<usize> {
    let no_archive = || format!("{NO_ARCHIVE}; {ADVICE}");
    let lists = read_lists(archive).with_context(no_archive)?;
    let is_oci = lists.contains_key("oci-layout");
    let list = lists.get(if is_oci { "index.json" } else { "manifest.json" }).with_context(no_archive)?;
    let named: Vec<bool> = if is_oci {
        let index: Index = serde_json::from_slice(list).context("its index.json is damaged")?;
        index.manifests.iter().map(|image| is_full_name(name_in(&image.annotations))).collect()
    } else {
        // containerd completes Docker's short names by itself.
        let images: Vec<DockerImage> = serde_json::from_slice(list).context("its manifest.json is damaged")?;
        images.iter().map(|image| image.tags.as_ref().is_some_and(|tags| !tags.is_empty())).collect()
    };
    ensure!(
        named.contains(&true),
        "no image in it has a full name, such as docker.io/library/nginx:1, so no pod could use it; {ADVICE}"
    );
    Ok(named.iter().filter(|named| !**named).count())
}

/// Empty if an index gives the image none.
pub(super) fn name_in(annotations: &BTreeMap<String, String>) -> &str {
    NAME_ANNOTATIONS.iter().find_map(|key| annotations.get(*key)).map_or("", |name| name)
}

/// With a registry and a tag or digest. containerd would file any other under a name that no pod asks for.
pub(super) fn is_full_name(name: &str) -> bool {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@".contains(&byte));
    let Some((registry, rest)) = name.split_once('/') else { return false };
    let is_registry = registry.contains(['.', ':']) || registry == "localhost";
    plain && name.len() <= 400 && !name.starts_with('-') && is_registry && rest.contains(':')
}

/// The files that say what the archive holds, by name.
fn read_lists(archive: impl Read) -> io::Result<BTreeMap<String, Vec<u8>>> {
    let (mut archive, mut lists) = (tar::Archive::new(archive), BTreeMap::new());
    for entry in archive.entries()? {
        let entry = entry?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
        if ["oci-layout", "index.json", "manifest.json"].contains(&name.as_str()) {
            let mut content = Vec::new();
            entry.take(MAX_LIST_BYTES).read_to_end(&mut content)?;
            lists.insert(name, content);
        }
    }
    // gzip's checksum comes last.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(lists)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::oci::{Image, archive};

    fn named(names: &[&str]) -> Vec<u8> {
        archive(&names.iter().map(|name| Image::new(name, &[])).collect::<Vec<_>>()).unwrap()
    }

    fn only(name: &str, content: &str) -> Vec<u8> {
        let (mut builder, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(content.len() as u64);
        builder.append_data(&mut header, name, content.as_bytes()).unwrap();
        builder.into_inner().unwrap()
    }

    #[test]
    fn an_archive_needs_an_image_that_a_pod_can_name() {
        let whole = named(&["example.com/a:1"]);
        assert_eq!(check(whole.as_slice()).unwrap(), 0);
        assert_eq!(check(named(&["", "example.com/a:1"]).as_slice()).unwrap(), 1);
        assert_eq!(check(only("manifest.json", r#"[{"RepoTags":["nginx:1"]}]"#).as_slice()).unwrap(), 0);
        for (archive, cause) in [
            (named(&[""]), "full name"),
            (named(&["latest"]), "full name"),
            (named(&["nginx:1"]), "full name"),
            (named(&[]), "full name"),
            (only("manifest.json", r#"[{"RepoTags":null}]"#), "full name"),
            (only("manifest.json", r#"[{"RepoTags":[]}]"#), "full name"),
            (only("etc/passwd", ""), NO_ARCHIVE),
            (whole[..whole.len() / 2].to_vec(), NO_ARCHIVE),
            (b"text".to_vec(), NO_ARCHIVE),
        ] {
            let error = format!("{:#}", check(archive.as_slice()).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
