//! What a node keeps on its encrypted volume for its next boot.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cairn_api as api;
use cairn_attest::Policy;
use cairn_host::tags::{self, Tags};
use cairn_model::Record;
use cairn_os::files::children;

use crate::folder::Folder;
use crate::keys::{Keys, StateFormat};

const FOLDER: &str = "var/lib/cairn";
const VERSION: u32 = 2;
const VERSION_FILE: &str = "version";
const CONTROL_PLANES: &str = "control-planes.json";
const POLICY: &str = "policy.json";
pub(crate) const REVOCATIONS: &str = "revocations.json";
const PROVEN_SPEC: &str = "api-server.pb";

#[derive(Clone)]
pub struct Stored {
    pub folder: Folder,
    /// For the logs.
    pub tags: Tags,
}

impl Stored {
    /// The folders of the audit log, and of the other logs.
    pub const AUDIT: &str = "audit";
    pub const LOGS: &str = "logs";

    /// The volume must be mounted.
    pub(crate) fn open(root: &Path, keys: &Keys) -> Result<Self> {
        let stored = Self::under(root, keys);
        // Without its tag, which a later version may set in another way.
        let folder = Folder::plain(stored.folder.path.clone());
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder.path);
        made.with_context(|| format!("cannot make {}", folder.path.display()))?;
        match folder.read_json::<u32>(VERSION_FILE)? {
            None => folder.write_json(VERSION_FILE, &VERSION)?,
            Some(version) => ensure!(
                version <= VERSION,
                "the node's state has version {version}, and this release reads up to version {VERSION}; \
                 boot the release that wrote it"
            ),
        }
        Ok(stored)
    }

    /// Its files are absent while the volume is not mounted.
    pub(crate) fn under(root: &Path, keys: &Keys) -> Self {
        let tags = Tags::new(&keys.volume);
        let key = (keys.state == StateFormat::Encrypted).then(|| keys.volume.subkey("state secrets"));
        Self { folder: Folder::tagged(root.join(FOLDER), tags.clone(), key), tags }
    }

    /// Tags what a release without tags has written, and leaves it readable to that release.
    pub(crate) fn adopt(&self) -> Result<()> {
        let top = &self.folder.path;
        let folders = [top.clone(), top.join(Self::AUDIT)].into_iter().chain(children(&top.join(Self::LOGS)));
        for path in folders.flat_map(|folder| children(&folder)) {
            let is_small_file = path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() <= tags::MAX_BYTES);
            // No such release wrote that one, and it vouches for the others.
            if is_small_file && !path.ends_with(REVOCATIONS) {
                self.tags.adopt(&path)?;
            }
        }
        Ok(())
    }

    /// As last seen. Those in the join bundle may all have been replaced since.
    pub(crate) fn control_planes(&self) -> Result<Option<Vec<Record>>> {
        self.folder.read_json(CONTROL_PLANES)
    }

    pub fn save_control_planes(&self, records: &[Record]) -> Result<()> {
        self.folder.write_json(CONTROL_PLANES, records)
    }

    /// The registry's as last seen, if it had one.
    pub(crate) fn policy(&self) -> Result<Option<Policy>> {
        let text = self.folder.read_json::<Option<String>>(POLICY)?.flatten();
        text.map(|text| Policy::parse(text.as_bytes())).transpose().context("cannot read the saved policy")
    }

    pub(crate) fn save_policy(&self, policy: &Policy) -> Result<()> {
        self.folder.write_json(POLICY, &policy.to_toml())
    }

    /// The last specification that this control plane's API server came up with.
    pub fn proven_spec(&self) -> Result<Option<api::VersionedSpec>> {
        self.folder.read_secret(PROVEN_SPEC)
    }

    pub fn save_proven_spec(&self, spec: &api::VersionedSpec) -> Result<()> {
        self.folder.write_secret(PROVEN_SPEC, spec)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::fs::{self, File};

    use cairn_api::required;
    use cairn_host::state_disk::header::{self, Found};
    use cairn_kube::kubeadm::Stage;
    use cairn_model::{NodeConfig, PublicKey, Role};

    use super::*;
    use crate::bundle::JoinBundle;
    use crate::folder::{Mark, Note};
    use crate::header::Header;

    const SAMPLE: &str = "../../tests/samples/node-v1";

    /// A control plane's join bundle, its owner, its disk's header and its keys.
    pub fn sample() -> (api::Ticket, PublicKey, Header, Keys) {
        let (sample, mut disk) = (Path::new(SAMPLE), tempfile::NamedTempFile::new().unwrap());
        let mut start = flate2::read::GzDecoder::new(File::open(sample.join("disk-start.gz")).unwrap());
        std::io::copy(&mut start, &mut disk).unwrap();
        let Found::Header(bytes) = header::read(disk.path()).unwrap() else { panic!("no header") };
        let owner = NodeConfig::parse(&fs::read(sample.join("node.toml")).unwrap()).unwrap().owner_key;
        let message = Folder::plain(sample.join("state")).bundle().unwrap().unwrap();
        let header = Header::parse(&bytes, owner, message.deed.as_ref().unwrap().machine.parse().unwrap()).unwrap();
        let keys = header.open(&required("disk_key", message.disk_key.clone()).unwrap()).unwrap();
        (message, owner, header, keys)
    }

    #[test]
    fn the_disk_and_state_of_version_1_open() {
        let (_, owner, header, keys) = sample();
        let (sample, root) = (Path::new(SAMPLE), tempfile::tempdir().unwrap());
        let state = root.path().join("var/lib/cairn");
        fs::create_dir_all(&state).unwrap();
        for file in fs::read_dir(sample.join("state")).unwrap().flatten() {
            fs::copy(file.path(), state.join(file.file_name())).unwrap();
        }
        let records: Vec<Record> = Folder::plain(state.clone()).read_json(CONTROL_PLANES).unwrap().unwrap();
        let [record] = &records[..] else { panic!("not one") };
        assert_eq!(header.binding.machine, record.node.as_ref().unwrap().machine);
        assert_eq!(keys.state, StateFormat::Plain);

        let stored = Stored::open(root.path(), &keys).unwrap();
        fs::write(state.join(REVOCATIONS), "{}").unwrap();
        assert!(stored.folder.bundle().is_err());
        stored.adopt().unwrap();
        assert!(stored.folder.read_json::<serde_json::Value>(REVOCATIONS).is_err());
        assert!(stored.control_planes().unwrap().unwrap() == [record.clone()] && stored.policy().unwrap().is_none());
        let message = stored.folder.bundle().unwrap().unwrap();
        // The release that wrote them must still read them after a rollback.
        stored.folder.save_bundle(&message).unwrap();
        for name in ["ticket.pb", VERSION_FILE] {
            assert_eq!(fs::read(state.join(name)).unwrap(), fs::read(sample.join("state").join(name)).unwrap());
        }
        let ticket = JoinBundle::check(message, owner, &keys).unwrap();
        assert_eq!(
            (ticket.record.id, ticket.record.name.as_str(), ticket.role),
            (record.id, "first", Role::ControlPlane)
        );
        // `cairn recover` must derive the same key as ever.
        assert!(header.binding.covers(&ticket.issuer.unwrap().disk_key(record.id)));
        for stage in [Stage::Etcd, Stage::ApiServer, Stage::Controllers] {
            assert!(stored.folder.has(Mark::kubeadm(stage)).unwrap(), "{stage:?}");
        }
        assert!(header.sealed_key.is_some() && stored.folder.note::<i64>(Note::CLOCK).unwrap().is_some());
        assert!(stored.folder.has(Mark::ADDONS_INSTALLED).unwrap());
    }

    #[test]
    fn a_new_disk_has_no_secret_that_a_replayed_block_could_show() {
        let root = tempfile::tempdir().unwrap();
        let stored = Stored::open(root.path(), &Keys::generate().unwrap()).unwrap();
        let ticket = sample().0;
        stored.folder.save_bundle(&ticket).unwrap();
        assert!(stored.folder.bundle().unwrap().unwrap() == ticket);
        let master = ticket.secrets.unwrap().master_secret;
        let file = fs::read(stored.folder.path.join("ticket.pb")).unwrap();
        assert!(!file.windows(master.len()).any(|bytes| bytes == master));
    }

    /// The file is from Python's `cryptography`.
    #[test]
    fn a_file_of_version_2_opens() {
        let root = tempfile::tempdir().unwrap();
        let volume = cairn_model::Secret::try_from(&[7; 32][..]).unwrap();
        let keys = Keys { volume, ..Keys::generate().unwrap() };
        let stored = Stored::open(root.path(), &keys).unwrap();
        let file = hex::decode("000102030405060708090a0bcc5744df68f2de5a11c3594e3f276a815107").unwrap();
        stored.tags.write(&stored.folder.path.join("spec.pb"), &file).unwrap();
        assert_eq!(stored.folder.read_secret::<api::VersionedSpec>("spec.pb").unwrap().unwrap().version, 5);
    }
}
