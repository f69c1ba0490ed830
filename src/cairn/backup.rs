//! `cairn backup`: an encrypted copy of etcd and the PKI.

use std::cell::Cell;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use cairn_api::node_client::NodeClient;
use cairn_api::{self as api, missing, required};
use cairn_channel::{self as channel, Error, Expect, Unreachable};
use cairn_model::text::some_of;
use cairn_model::{ClusterSecrets, ClusterSpec, Digest, Invalid, Record};
use cairn_os::race::first_success;
use clap::Args;
use prost::Message;
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::time::timeout;
use tonic::Streaming;

use super::archive::{Reader, Writer};
use super::cluster::{error_of, silences};
use super::context::Context;
use super::workspace::{Contact, NO_CONTROL_PLANE, Owner, Workspace};

/// For each part. Before the first, a member without quorum waits for etcd twice and may then read its whole file.
const PART_LIMIT: Duration = Duration::from_secs(600);

/// What no backup holds, each with its name for `--json`.
const LEFT_OUT: [(&str, &str); 6] = [
    ("volume-data", "the data in volumes"),
    ("images", "images on nodes"),
    ("secrets", "the workspace's secrets"),
    ("policy", "the policy"),
    ("operators", "operators' credentials"),
    ("logs", "logs and Events"),
];

#[derive(Args)]
pub struct Arguments {
    /// The file to make. It must not exist
    file: PathBuf,
    /// Only verify an existing backup, and say what it holds
    #[arg(long)]
    check: bool,
}

/// What a file was found to hold, once all of it has passed.
pub struct Backup {
    pub id: Digest,
    pub header: api::BackupHeader,
    pub spec: ClusterSpec,
    pub records: Vec<Record>,
    keys: usize,
    /// The names of the PersistentVolumes, whose data it lacks.
    volumes: Vec<String>,
}

struct Source {
    header: api::BackupHeader,
    parts: Streaming<api::BackupPart>,
}

pub async fn run(Arguments { file, check }: Arguments, context: &Context) -> Result<()> {
    let workspace = Workspace::open(context)?;
    let taken = format!("{} exists, and a backup replaces no file; choose another name", file.display());
    ensure!(check || file.symlink_metadata().is_err(), Invalid(taken));
    let owner = workspace.owner()?;
    let backup =
        if check { Backup::verify(&file, &owner.secrets)? } else { take(&file, &workspace, &owner, context).await? };
    backup.warn_if_behind(context);

    let api::BackupHeader { generation, revision, quorum, time, source, .. } = &backup.header;
    let (cluster, keys, nodes) = (&backup.spec.name, backup.keys, backup.records.iter().map(|record| &record.name));
    let value = json!({
        "file": file.to_string_lossy(), "id": backup.id, "cluster": cluster, "source": source, "time": time,
        "generation": generation, "revision": revision, "quorum": quorum, "keys": keys,
        "nodes": nodes.collect::<Vec<_>>(), "left_out": LEFT_OUT.map(|(name, _)| name), "volumes": backup.volumes,
    });
    let (file, when, records) = (file.display(), backup.time(), backup.records.len());
    let mut text = format!("{file} holds {cluster} as {source} had it at {when}: {records} records and {keys} keys.");
    text += &format!("\nIt leaves out: {}.", LEFT_OUT.map(|(_, words)| words).join(", "));
    if !backup.volumes.is_empty() {
        text += &format!("\nBack up these volumes' data by other means: {}.", some_of(&backup.volumes));
    }
    context.output.result(&value, text)
}

/// The file gets its name only once it has been read back.
pub async fn take(path: &Path, workspace: &Workspace, owner: &Owner, context: &Context) -> Result<Backup> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let unwritable = || format!("cannot write {}", path.display());
    let file = NamedTempFile::new_in(folder).map_err(|error| Invalid(format!("{}: {error}", unwritable())))?;
    context.output.step("Asking the control planes");
    let waiting = || "Waiting for a control plane's etcd".into();
    let Source { header, mut parts } = context.output.with_news(waiting, choose(workspace, owner)).await?;
    context.output.step(format_args!("Copying revision {} from {}", header.revision, header.source));

    let mut writer = Writer::new(file, &owner.secrets).with_context(unwritable)?;
    let mut part = api::BackupPart { header: Some(header), ..Default::default() };
    let copied = Cell::new(0);
    let copy = async {
        loop {
            writer.write(&part).with_context(unwritable)?;
            copied.set(copied.get() + part.encoded_len());
            if part.last {
                return anyhow::Ok(());
            }
            part = next_part(&mut parts).await.context("no backup was made")?;
            // Where the disk is the slow side, a part is always ready, and the news would never get a turn.
            tokio::task::yield_now().await;
        }
    };
    context.output.with_news(|| format!("Copied {} KiB so far", copied.get() >> 10), copy).await?;
    context.output.step("Reading the file back");
    let file = writer.finish().with_context(unwritable)?;
    file.as_file().sync_all().with_context(unwritable)?;
    let backup = Backup::verify(file.path(), &owner.secrets)?;
    file.persist_noclobber(path).map_err(|failed| failed.error).with_context(unwritable)?;
    File::open(folder).and_then(|folder| folder.sync_all()).with_context(unwritable)?;
    Ok(backup)
}

/// The first member with a quorum, or else the one that has got furthest.
async fn choose(workspace: &Workspace, owner: &Owner) -> Result<Source> {
    let planes = workspace.control_planes()?;
    ensure!(!planes.is_empty(), Invalid(NO_CONTROL_PLANE.into()));
    let with_quorum = async |contact: &Contact| match ask(contact, owner).await {
        Ok(source) if source.header.quorum => Ok(source),
        outcome => Err(outcome.map_err(|error| error.context(&contact.name))),
    };
    let others = match first_success(planes.iter().map(with_quorum).collect(), Duration::ZERO).await {
        Ok(source) => return Ok(source),
        Err(others) => others,
    };
    let (behind, failures): (Vec<_>, Vec<_>) = others.into_iter().partition(Result::is_ok);
    if let Some(source) = behind.into_iter().flatten().max_by_key(|source| source.header.revision) {
        return Ok(source);
    }
    let causes = silences(failures.into_iter().filter_map(Result::err))?;
    bail!(Unreachable(format!("no control plane gives a backup: {causes}. A locked one needs `cairn recover` first")))
}

async fn ask(contact: &Contact, owner: &Owner) -> Result<Source, Error> {
    let channel = channel::dial_member(&contact.endpoint, &owner.credentials, Expect::ControlPlane).await?;
    let reply = timeout(PART_LIMIT, NodeClient::new(channel).backup(api::BackupRequest {})).await;
    let mut parts = reply.map_err(|_| silent())?.map_err(error_of)?.into_inner();
    Ok(Source { header: next_part(&mut parts).await?.header.ok_or_else(|| missing("header"))?, parts })
}

async fn next_part(parts: &mut Streaming<api::BackupPart>) -> Result<api::BackupPart, Error> {
    let part = timeout(PART_LIMIT, parts.message()).await.map_err(|_| silent())?;
    Ok(part.map_err(error_of)?.ok_or_else(silent)?)
}

fn silent() -> Unreachable {
    Unreachable("the control plane stopped sending".into())
}

pub fn open(path: &Path, secrets: &ClusterSecrets) -> Result<Reader<BufReader<File>>> {
    Reader::new(BufReader::new(File::open(path).map_err(|error| Invalid(error.to_string()))?), secrets)
}

impl Backup {
    pub fn verify(path: &Path, secrets: &ClusterSecrets) -> Result<Self> {
        let read = || {
            let mut reader = open(path, secrets)?;
            let mut part = reader.read()?;
            let header = part.header.take().ok_or_else(|| missing("header"))?;
            let (mut records, mut keys, mut volumes) = (Vec::new(), 0, Vec::new());
            loop {
                records.extend(api::NodeRecord::check_all(part.records)?);
                keys += part.entries.len();
                volumes.extend(part.entries.iter().filter_map(|entry| volume_name(&entry.key)));
                if part.last {
                    let spec = required("spec", header.spec.clone())?;
                    return anyhow::Ok(Self { id: reader.id(), header, spec, records, keys, volumes });
                }
                part = reader.read()?;
            }
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn time(&self) -> String {
        super::times::date(self.header.time).unwrap_or_else(|| "an unknown time".into())
    }

    pub fn warn_if_behind(&self, context: &Context) {
        if !self.header.quorum {
            let source = &self.header.source;
            context.output.note(format_args!("warning: {source} had no quorum, so the copy may lack the last writes"));
        }
    }
}

/// The name of the PersistentVolume under this key of etcd's, if it is one's.
fn volume_name(key: &[u8]) -> Option<String> {
    key.strip_prefix(b"/registry/persistentvolumes/").map(|name| String::from_utf8_lossy(name).into_owned())
}
