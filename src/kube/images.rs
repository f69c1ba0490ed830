//! The node's own images, and those of `cairn node load`. They have no registry to come back from, so they are
//! pinned: the kubelet collects no image that is.

use std::collections::BTreeSet;

use anyhow::Result;
use cairn_os::files;
use tokio::io::{AsyncRead, empty};
use tokio::sync::Mutex;

use super::{BASE_IMAGE, PAUSE_IMAGE};

/// The pause and base images.
const SYSTEM_IMAGES: &str = "/usr/share/cairn/images.tar";
/// What `cairn image build --oci` adds. A line has an archive's path, and the names of its images.
const EXTRA_IMAGES: &str = "/usr/share/cairn/images.list";
const MAX_LIST_BYTES: usize = 1 << 20;
const PINNED: &str = "io.cri-containerd.pinned=pinned";
const PINNED_FILTER: &str = r#"labels."io.cri-containerd.pinned"==pinned"#;

/// Whoever can run containerd's `ctr`.
pub trait Ctr: Sync {
    /// Returns its output.
    fn ctr(
        &self,
        arguments: &[&str],
        input: impl AsyncRead + Unpin + Send,
    ) -> impl Future<Output = Result<String>> + Send;
}

/// Held to run `ctr`, whose runs share one log.
static CTR: Mutex<()> = Mutex::const_new(());

/// `room` is how many bytes the disk has free.
pub async fn import_own(runner: &impl Ctr, room: u64) -> Result<()> {
    for (archive, names) in own_archives()? {
        // An import writes each blob before it finds that it has it already, so it would keep a full node down.
        if room / 2 < std::fs::metadata(&archive)?.len() {
            let held = list(runner, PINNED_FILTER).await?;
            if names.iter().all(|name| held.iter().any(|image| image.name == *name)) {
                tracing::warn!("the state disk has no room to import {archive} again, so its images stay as they are");
                continue;
            }
        }
        runner.ctr(&import(&["--label", PINNED, &archive]), empty()).await?;
    }
    Ok(())
}

/// Imports an archive, and returns its images. A pod can name each by its digest too.
pub async fn load(runner: &impl Ctr, archive: impl AsyncRead + Unpin + Send) -> Result<Vec<Image>> {
    let _lock = CTR.lock().await;
    let said = runner.ctr(&import(&["-"]), archive).await?;
    // "unpacking NAME (DIGEST)...done"
    let image = |line: &str| {
        let (name, rest) = line.strip_prefix("unpacking ")?.split_once(" (")?;
        Some(Image { name: name.into(), digest: rest.split_once(')')?.0.into() })
    };
    let loaded: Vec<Image> = said.lines().filter_map(image).collect();
    anyhow::ensure!(!loaded.is_empty(), "no image in it has a name");
    for image in &loaded {
        // Only now, so that the kubelet collects an image that could not be unpacked.
        runner.ctr(&images(&["label", &image.name, PINNED]), empty()).await?;
        let by_digest = image.by_digest();
        if by_digest != image.name {
            // The new name gets the labels too.
            runner.ctr(&images(&["tag", "--local", "--force", &image.name, &by_digest]), empty()).await?;
        }
    }
    Ok(loaded)
}

/// Deletes a loaded image, if there is one of this name. Returns the names of all that were loaded before.
pub async fn unload(runner: &impl Ctr, name: &str) -> Result<Vec<String>> {
    let _lock = CTR.lock().await;
    let own: Vec<_> = own_archives()?.into_iter().flat_map(|(_, names)| names).collect();
    let mut loaded = list(runner, PINNED_FILTER).await?;
    loaded.retain(|image| !image.is_id() && !own.contains(&image.name));
    if let Some(image) = loaded.iter().find(|image| image.name == name) {
        let aliases = list(runner, &format!("target.digest==\"{}\"", image.digest)).await?;
        let by_digest = image.by_digest();
        let is_its_own = |alias: &Image| alias.name == name || (alias.name == by_digest && !own.contains(&alias.name));
        let is_other_name = |alias: &&Image| !alias.is_id() && !is_its_own(alias);
        let others: Vec<_> = aliases.iter().filter(is_other_name).collect();
        let mut doomed = BTreeSet::from([name]);
        if others.iter().all(|other| other.by_digest() != by_digest) {
            doomed.extend(aliases.iter().map(|alias| alias.name.as_str()).filter(|alias| *alias == by_digest));
        }
        // containerd also files an image under its ID, which would keep the layers. Another name must keep them.
        if others.is_empty() {
            doomed.extend(aliases.iter().map(|alias| alias.name.as_str()));
        }
        let arguments: Vec<_> = images(&["delete", "--sync"]).into_iter().chain(doomed).collect();
        runner.ctr(&arguments, empty()).await?;
    }
    Ok(loaded.into_iter().map(|image| image.name).collect())
}

/// The archives that come with the node's image, each with the names of the images in it.
fn own_archives() -> Result<Vec<(String, Vec<String>)>> {
    let extras = files::read_optional(EXTRA_IMAGES.as_ref(), MAX_LIST_BYTES)?.unwrap_or_default();
    let list = format!("{SYSTEM_IMAGES} {PAUSE_IMAGE} {BASE_IMAGE}\n{}", String::from_utf8(extras)?);
    let lines = list.lines().filter_map(|line| line.split_once(' '));
    Ok(lines.map(|(archive, images)| (archive.into(), images.split(' ').map(String::from).collect())).collect())
}

/// Without the sync, a power cut leaves an image that is recorded as whole, with empty files.
fn import<'a>(arguments: &[&'a str]) -> Vec<&'a str> {
    images(&[&["import", "--local", "--sync-fs"], arguments].concat())
}

/// The arguments of `ctr` for a command on Kubernetes' images.
fn images<'a>(command: &[&'a str]) -> Vec<&'a str> {
    [&["--namespace", "k8s.io", "images"], command].concat()
}

pub struct Image {
    pub name: String,
    /// Of its manifest, or of its index.
    pub digest: String,
}

impl Image {
    /// `REPOSITORY@DIGEST`
    pub fn by_digest(&self) -> String {
        let tagged = self.name.split('@').next().unwrap_or_default();
        // A colon before the last slash is a port's.
        let repository =
            tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(tagged, |(start, _)| start);
        format!("{repository}@{}", self.digest)
    }

    fn is_id(&self) -> bool {
        self.name.starts_with("sha256:")
    }
}

async fn list(runner: &impl Ctr, filter: &str) -> Result<Vec<Image>> {
    let table = runner.ctr(&images(&["list", filter]), empty()).await?;
    // Among the rows are a heading, and any warnings.
    let row = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, _, digest, ..] if digest.starts_with("sha256:") => {
            Some(Image { name: name.into(), digest: digest.into() })
        }
        _ => None,
    };
    Ok(table.lines().filter_map(row).collect())
}
