//! A local cluster's folder in its workspace, and the plan that says what is in it.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use cairn_model::text::quoted;
use cairn_model::{Digest, ImageMeasurements, Invalid};
use cairn_os::files;
use rand_core::{OsRng, RngCore};
use serde::{Deserialize, Serialize};

use super::Node;

const FOLDER: &str = "local";
const PLAN: &str = "plan.json";
const MAX_PLAN_BYTES: usize = 1 << 20;
/// What `cairn new` and `cairn init` put in a workspace.
const WORKSPACE_FILES: [&str; 7] =
    ["workspace.toml", "cluster.toml", "policy.toml", "nodes.toml", "revocations.toml", "secrets", "kubeconfig"];
/// They make these too, but a folder that is no workspace may well have its own.
const COMMON_FILES: [&str; 2] = [".gitignore", "logs"];
/// Below the ports that Linux gives to outgoing connections, so that they are still free after a restart.
const PORTS: Range<u16> = 20000..30000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    /// The hash of the UKI, once the image has been copied.
    pub image: Option<Digest>,
    /// The workers' own image, if they have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worker_image: Option<ImageMeasurements>,
    pub online: bool,
    /// The port on the host's loopback that leads to the Kubernetes API.
    pub api_port: u16,
    /// In the order of their admission.
    pub nodes: Vec<Node>,
    /// The workspace's files that did not exist when `up` ran `cairn new`. Only those are its to delete.
    made_files: Vec<String>,
    made_workspace_folder: bool,
}

impl Plan {
    pub(super) fn unused_port(&self) -> Result<u16> {
        let is_planned = |port: u16| port == self.api_port || self.nodes.iter().any(|node| node.port == port);
        let mut candidates = PORTS.cycle().skip(OsRng.next_u32() as usize % PORTS.len()).take(PORTS.len());
        let port = candidates.find(|&port| !is_planned(port) && TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok());
        port.with_context(|| format!("cannot listen on 127.0.0.1 at any port in {PORTS:?}"))
    }
}

#[derive(Clone, Debug)]
pub struct Cluster {
    pub workspace: PathBuf,
    pub plan: Plan,
}

impl Cluster {
    pub fn open(workspace: &Path) -> Result<Self> {
        let none = || Invalid(format!("{} holds no local cluster; `cairn local up` makes one", workspace.display()));
        Ok(Self::find(workspace)?.ok_or_else(none)?)
    }

    pub(super) fn find(workspace: &Path) -> Result<Option<Self>> {
        let path = workspace.join(FOLDER).join(PLAN);
        if !path.exists() {
            return Ok(None);
        }
        let plan = serde_json::from_slice(&files::read(&path, MAX_PLAN_BYTES)?).map_err(|error| {
            let advice = "delete its folder, or name another workspace with --workspace";
            Invalid(format!("{} is not the plan of a local cluster: {error}; {advice}", path.display()))
        })?;
        Ok(Some(Self { workspace: workspace.canonicalize()?, plan }))
    }

    /// Fails if a new cluster in `workspace` would get mixed up with what is there.
    pub(super) fn check_vacant(workspace: &Path) -> Result<(), Invalid> {
        if workspace.exists() && !workspace.is_dir() {
            return Err(Invalid(format!("{} is not a folder; name another with --workspace", workspace.display())));
        }
        refuse_existing(workspace, &WORKSPACE_FILES)?;
        refuse_existing(workspace, &[FOLDER])
    }

    pub(super) fn create(workspace: &Path, online: bool) -> Result<Self> {
        Self::check_vacant(workspace)?;
        let mut plan = Plan { online, made_workspace_folder: !workspace.exists(), ..Plan::default() };
        plan.api_port = plan.unused_port()?;
        // Private, because it holds the TPMs' state, the nodes' disks and the supervisor's socket.
        fs::create_dir_all(workspace)
            .and_then(|()| fs::DirBuilder::new().mode(0o700).create(workspace.join(FOLDER)))
            .with_context(|| format!("cannot make the workspace {}", workspace.display()))?;
        let cluster = Self { workspace: workspace.canonicalize()?, plan };
        cluster.save()?;
        files::write(&cluster.folder().join(".gitignore"), "*\n", files::PUBLIC)?;
        Ok(cluster)
    }

    pub(super) fn save(&self) -> Result<()> {
        files::write(&self.folder().join(PLAN), serde_json::to_vec_pretty(&self.plan)?, files::PUBLIC)
    }

    /// Keeps other commands from changing the cluster until the file is dropped.
    pub(super) fn lock(&mut self) -> Result<File> {
        let Some(lock) = try_lock(&self.folder().join("command.lock"))? else {
            bail!("another `cairn local` command is at work in {}; wait for it or end it", self.workspace.display());
        };
        *self = Self::open(&self.workspace)?;
        Ok(lock)
    }

    /// Records that the files of `cairn new` are ours, and clears away what an interrupted run left of them.
    pub(super) fn claim_workspace_files(&mut self) -> Result<()> {
        self.remove_workspace_files()?;
        refuse_existing(&self.workspace, &WORKSPACE_FILES)?;
        let absent = |name: &&str| self.workspace.join(name).symlink_metadata().is_err();
        self.plan.made_files = WORKSPACE_FILES.into_iter().chain(COMMON_FILES).filter(absent).map(Into::into).collect();
        self.save()
    }

    /// Deletes what `up` made, and nothing else.
    pub(super) fn delete(self) -> Result<()> {
        self.remove_workspace_files()?;
        remove(&self.folder())?;
        if self.plan.made_workspace_folder {
            // This fails, as it should, if the user has put something there.
            let _ = fs::remove_dir(&self.workspace);
        }
        Ok(())
    }

    fn remove_workspace_files(&self) -> Result<()> {
        let known = WORKSPACE_FILES.iter().chain(&COMMON_FILES);
        let mut ours = known.filter(|name| self.plan.made_files.iter().any(|made| made == *name));
        ours.try_for_each(|name| remove(&self.workspace.join(name)))
    }

    /// The node with this name, or with no name all of them.
    pub fn select(&self, name: Option<&str>) -> Result<Vec<Node>, Invalid> {
        let Some(name) = name else { return Ok(self.plan.nodes.clone()) };
        let node = self.plan.nodes.iter().find(|node| node.name().eq_ignore_ascii_case(name.trim()));
        node.map(|node| vec![*node]).ok_or_else(|| {
            let names: Vec<String> = self.plan.nodes.iter().map(Node::name).collect();
            Invalid(format!("there is no node {}; this cluster has {}", quoted(name), names.join(", ")))
        })
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.workspace.join("kubeconfig")
    }

    pub fn folder(&self) -> PathBuf {
        self.workspace.join(FOLDER)
    }

    /// The cluster's own copy of the disk image, under the nodes' boot disks.
    pub fn image(&self) -> PathBuf {
        self.folder().join("image.raw")
    }

    pub fn worker_image(&self) -> PathBuf {
        self.folder().join("worker-image.raw")
    }

    /// Locked by the supervisor while it lives, and holds its process ID.
    pub fn pid_file(&self) -> PathBuf {
        self.folder().join("supervisor.pid")
    }

    pub fn node_folder(&self, node: &Node) -> PathBuf {
        self.folder().join(node.name())
    }

    /// The serial console since the node was last powered on.
    pub fn console(&self, node: &Node) -> PathBuf {
        self.node_folder(node).join("console.log")
    }
}

/// `None` if another process holds the lock.
pub(super) fn try_lock(path: &Path) -> Result<Option<File>> {
    let failed = || format!("cannot lock {}", path.display());
    let file = File::options().create(true).truncate(false).write(true).open(path).with_context(failed)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).with_context(failed),
    }
}

/// Removes a file or a folder if it exists. A symbolic link is not followed.
pub(super) fn remove(path: &Path) -> Result<()> {
    let removed = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    };
    removed.with_context(|| format!("cannot remove {}", path.display()))
}

fn refuse_existing(workspace: &Path, names: &[&str]) -> Result<(), Invalid> {
    let mut paths = names.iter().map(|name| workspace.join(name));
    let Some(path) = paths.find(|path| path.symlink_metadata().is_ok()) else { return Ok(()) };
    let path = path.display();
    Err(Invalid(format!("{path} exists and is not a local cluster's; name another folder with --workspace")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(folder: &Path) -> Vec<String> {
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    #[test]
    fn deleting_leaves_what_the_user_added() {
        let folder = tempfile::tempdir().unwrap();
        let workspace = folder.path().join("new");
        let mut cluster = Cluster::create(&workspace, false).unwrap();
        files::write(&workspace.join("logs/mine"), "", files::PUBLIC).unwrap();
        cluster.claim_workspace_files().unwrap();
        for name in ["cluster.toml", "secrets/owner.key", ".gitignore", "notes.txt"] {
            files::write(&workspace.join(name), "", files::PUBLIC).unwrap();
        }
        cluster.delete().unwrap();
        let mut left = entries(&workspace);
        left.sort();
        assert_eq!(left, ["logs", "notes.txt"]);
    }

    #[test]
    fn secrets_that_up_did_not_make_are_neither_claimed_nor_deleted() {
        let workspace = tempfile::tempdir().unwrap();
        let mut cluster = Cluster::create(workspace.path(), false).unwrap();
        files::write(&workspace.path().join("secrets/owner.key"), "", files::SECRET).unwrap();
        assert!(cluster.claim_workspace_files().is_err());
        cluster.delete().unwrap();
        assert_eq!(entries(workspace.path()), ["secrets"]);
        assert!(Cluster::create(workspace.path(), false).is_err());
    }

    #[test]
    fn one_command_at_a_time_changes_a_cluster() {
        let workspace = tempfile::tempdir().unwrap();
        let mut cluster = Cluster::create(workspace.path(), false).unwrap();
        let _held = cluster.lock().unwrap();
        assert!(cluster.lock().unwrap_err().to_string().contains("another `cairn local` command"));
    }
}
