//! Which pod is behind which link, from the results that containerd's CNI library keeps.
//!
//! It writes one before the pod's first container starts, which is long before Kubernetes learns the address.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_os::files;
use ipnet::Ipv4Net;
use nix::errno::Errno;
use nix::net::if_::if_nametoindex;
use nix::{NixPath, libc};
use serde_json::Value;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::cni::POD_LINK_PREFIX;

pub const RESULTS: &str = "var/lib/cni/results";
/// A result holds its pod's annotations, which are up to 256 KiB before they are escaped.
const MAX_RESULT_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attachment {
    /// The index of the node's end. The kernel counts these upwards, and does not use one again.
    pub link: u32,
    pub uid: String,
    pub address: Ipv4Addr,
}

pub struct Attachments {
    folder: PathBuf,
    events: AsyncFd<File>,
}

impl Attachments {
    pub fn watch(root: &Path) -> Result<Self> {
        let folder = root.join(RESULTS);
        let events = DirBuilder::new().recursive(true).mode(0o700).create(&folder).and_then(|()| inotify(&folder));
        Ok(Self { events: events.with_context(|| format!("cannot watch {}", folder.display()))?, folder })
    }

    /// Resolves once the list may have changed since the last time.
    pub async fn changed(&self) -> Result<()> {
        let mut events = [0; 4096];
        let read = self.events.async_io(Interest::READABLE, |mut file| file.read(&mut events)).await;
        read.map(drop).with_context(|| format!("cannot watch {}", self.folder.display()))
    }

    pub fn list(&self) -> Result<Vec<Attachment>> {
        let mut all = Vec::new();
        for entry in fs::read_dir(&self.folder).with_context(|| format!("cannot list {}", self.folder.display()))? {
            let path = entry?.path();
            match files::read(&path, MAX_RESULT_BYTES) {
                // Others are of a pod's loopback, of an earlier boot, or half written.
                Ok(bytes) => all.extend(serde_json::from_slice(&bytes).ok().and_then(attachment)),
                // It has gone meanwhile, or is too long to be a result.
                Err(_) if !path.metadata().is_ok_and(|file| file.len() <= MAX_RESULT_BYTES as u64) => {}
                Err(error) => return Err(error),
            }
        }
        all.sort();
        all.dedup_by_key(|attachment| attachment.link);
        Ok(all)
    }
}

/// The annotations are skipped unread, since a tenant chooses how many there are.
#[derive(serde::Deserialize)]
struct Cached {
    #[serde(rename = "cniArgs")]
    arguments: Vec<Value>,
    result: Value,
}

fn attachment(Cached { arguments, result }: Cached) -> Option<Attachment> {
    let uid = arguments.iter().find(|pair| pair[0] == "K8S_POD_UID")?[1].as_str()?;
    let mut links = result["interfaces"].as_array()?.iter().filter_map(|link| link["name"].as_str());
    let link = if_nametoindex(links.find(|name| name.starts_with(POD_LINK_PREFIX))?).ok()?;
    let address: Ipv4Net = result["ips"][0]["address"].as_str()?.parse().ok()?;
    Some(Attachment { link, uid: uid.into(), address: address.addr() })
}

#[allow(unsafe_code)]
fn inotify(folder: &Path) -> io::Result<AsyncFd<File>> {
    // SAFETY: the call takes no pointer, and the descriptor that it returns has no other owner.
    let file = unsafe { File::from_raw_fd(Errno::result(libc::inotify_init1(libc::IN_NONBLOCK | libc::IN_CLOEXEC))?) };
    let events = libc::IN_CLOSE_WRITE | libc::IN_MOVED_TO | libc::IN_DELETE;
    // SAFETY: the path is a C string that outlives the call.
    let add = |path: &std::ffi::CStr| unsafe { libc::inotify_add_watch(file.as_raw_fd(), path.as_ptr(), events) };
    Errno::result(folder.with_nix_path(add)?)?;
    // SAFETY: a `File` owns one open descriptor for life, and this one is never replaced.
    Ok(unsafe { AsyncFd::register(file) }?)
}
