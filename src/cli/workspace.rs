//! The owner's folder: `cluster.toml`, the policy, the secrets, and where the nodes were reached.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::Context;
use crate::channel::Credentials;
use crate::evidence::Policy;
use crate::host::files;
use crate::model::{
    ClusterFile, ClusterSecrets, Endpoint, Invalid, MachineId, NodeId, NodeName, Role, Secret, SigningKey, ports, text,
};

pub const CLUSTER_FILE: &str = "cluster.toml";
pub const POLICY_FILE: &str = "policy.toml";
pub const MAX_FILE_BYTES: usize = Policy::MAX_BYTES;
pub const NODES_FILE: &str = "nodes.toml";
const SECRETS: &str = "secrets";
const OWNER_KEY: &str = "owner.key";
const MASTER_SECRET: &str = "master.secret";
const SALT: &str = "measurement.salt";

pub struct Workspace {
    folder: PathBuf,
}

pub struct Owner {
    pub key: SigningKey,
    pub secrets: ClusterSecrets,
    pub credentials: Credentials,
}

/// A node as this machine reaches it, which need not be as the other nodes do.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Contact {
    pub name: NodeName,
    pub id: NodeId,
    pub role: Role,
    pub endpoint: Endpoint,
}

/// The machine that was sent an Init, and has not been seen to finish it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Founding {
    pub machine: MachineId,
    pub endpoint: Endpoint,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Contacts {
    /// Neither `cairn recover` nor a restore brings these back.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    removed: Vec<NodeId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    nodes: Vec<Contact>,
    founding: Option<Founding>,
}

impl Workspace {
    pub fn at(folder: &Path) -> Result<Self> {
        Ok(Self { folder: std::path::absolute(folder).map_err(|error| Invalid(format!("the workspace: {error}")))? })
    }

    /// The one that the user named, or the current folder.
    pub fn open(context: &Context) -> Result<Self> {
        let workspace = Self::at(context.workspace.as_deref().unwrap_or(Path::new(".")))?;
        if !workspace.path(CLUSTER_FILE).exists() {
            let folder = workspace.folder.display();
            let advice = "name one with --workspace, or make one with `cairn new`";
            return Err(Invalid(format!("{folder} is not a workspace, as it has no {CLUSTER_FILE}; {advice}")).into());
        }
        Ok(workspace)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn cluster(&self) -> Result<ClusterFile> {
        read(&self.path(CLUSTER_FILE), ClusterFile::parse)
    }

    pub fn policy(&self) -> Result<Policy> {
        read(&self.path(POLICY_FILE), |bytes| {
            Policy::parse(bytes).and_then(|policy| policy.check_usable().map(|()| policy))
        })
    }

    pub fn owner(&self) -> Result<Owner> {
        let key = read(&self.secret_path(OWNER_KEY), |bytes| {
            let block = pem::parse(Zeroizing::new(text::decode(bytes)?).as_str());
            SigningKey::from_pkcs8(&Zeroizing::new(block.map(pem::Pem::into_contents).unwrap_or_default()))
        })?;
        let secrets = ClusterSecrets {
            master: self.secret(MASTER_SECRET)?,
            salt: read(&self.secret_path(SALT), |bytes| text::decode(bytes)?.parse())?,
        };
        Ok(Owner { credentials: Credentials::for_owner(&key, secrets.cluster_id())?, key, secrets })
    }

    /// Makes whichever of the owner's secrets are missing.
    pub fn make_secrets(&self) -> Result<()> {
        let key = pem::Pem::new("PRIVATE KEY", SigningKey::random().to_pkcs8().as_slice());
        self.keep(OWNER_KEY, &Zeroizing::new(pem::encode(&key).replace('\r', "")))?;
        self.secret_or_new(MASTER_SECRET)?;
        self.secret_or_new(SALT).map(drop)
    }

    pub fn secret_or_new(&self, name: &str) -> Result<Secret> {
        self.keep(name, &Zeroizing::new(format!("{}\n", *Secret::random().expose_hex())))?;
        self.secret(name)
    }

    pub fn contacts(&self) -> Result<Vec<Contact>> {
        Ok(self.read_contacts()?.nodes)
    }

    pub fn founding(&self) -> Result<Option<Founding>> {
        Ok(self.read_contacts()?.founding)
    }

    pub fn set_founding(&self, founding: Option<Founding>) -> Result<()> {
        self.change_contacts(|contacts| contacts.founding = founding)
    }

    pub fn remember(&self, contact: Contact) -> Result<()> {
        self.change_contacts(|Contacts { nodes, founding, .. }| {
            *founding = None;
            nodes.retain(|known| known.name != contact.name && known.endpoint != contact.endpoint);
            nodes.push(contact);
        })
    }

    pub fn forget(&self, id: NodeId) -> Result<()> {
        self.change_contacts(|Contacts { nodes, removed, .. }| {
            nodes.retain(|known| known.id != id);
            removed.extend((!removed.contains(&id)).then_some(id));
        })
    }

    pub fn removed(&self) -> Result<Vec<NodeId>> {
        Ok(self.read_contacts()?.removed)
    }

    /// A node that was added from here, by its name or endpoint.
    pub fn contact(&self, node: &str) -> Result<Option<Contact>> {
        let endpoint = node.parse::<Endpoint>().ok().map(|endpoint| endpoint.or_port(ports::AGENT));
        let is_it = |contact: &Contact| {
            contact.name.as_str().eq_ignore_ascii_case(node) || Some(contact.endpoint.or_port(ports::AGENT)) == endpoint
        };
        Ok(self.contacts()?.into_iter().find(is_it))
    }

    fn read_contacts(&self) -> Result<Contacts> {
        let path = self.path(NODES_FILE);
        if path.exists() { read(&path, text::parse_toml) } else { Ok(Contacts::default()) }
    }

    fn change_contacts(&self, change: impl FnOnce(&mut Contacts)) -> Result<()> {
        // Several nodes may be added at once.
        let folder = File::open(&self.folder)?;
        folder.lock()?;
        let mut contacts = self.read_contacts()?;
        change(&mut contacts);
        let header = "# Where `cairn` reaches each node from this machine. Correct an endpoint here if it changes.\n\n";
        files::write(&self.path(NODES_FILE), format!("{header}{}", toml::to_string(&contacts)?), files::PUBLIC)
    }

    fn secret(&self, name: &str) -> Result<Secret> {
        read(&self.secret_path(name), |bytes| Zeroizing::new(text::decode(bytes)?).parse())
    }

    /// Writes a secret, but never over another.
    fn keep(&self, name: &str, content: &str) -> Result<()> {
        let (folder, path) = (self.path(SECRETS), self.secret_path(name));
        std::fs::create_dir_all(&self.folder)
            .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&folder))
            .with_context(|| format!("cannot make {}", folder.display()))?;
        if path.exists() { Ok(()) } else { files::create(&path, content, files::SECRET) }
    }

    fn secret_path(&self, name: &str) -> PathBuf {
        self.path(SECRETS).join(name)
    }
}

/// Reads and parses a file of the user's. Whatever is wrong with it is bad input, and names the file.
pub fn read<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, Invalid>) -> Result<T> {
    let bytes = Zeroizing::new(files::read(path, MAX_FILE_BYTES).map_err(|error| Invalid(format!("{error:#}")))?);
    parse(&bytes).with_context(|| path.display().to_string())
}
