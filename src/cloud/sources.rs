//! Where a node finds its configuration.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cairn_model::{Invalid, NodeConfig, text};
use cairn_os::files;

use super::{FW_CFG_NAME, SMBIOS_PREFIX, user_data};

const FW_CFG_ITEMS: &str = "sys/firmware/qemu_fw_cfg/by_name";
const SMBIOS_ENTRIES: &str = "sys/firmware/dmi/entries";
const FILE: &str = "etc/cairn/node.toml";
/// An entry also holds other programs' strings.
const MAX_SMBIOS_ENTRY_BYTES: usize = 1 << 20;

type Reader = fn(&Path) -> Result<Option<Vec<u8>>>;

/// The configuration, unwrapped but unparsed, from the first source below `root` that has one, and its name.
/// A source that cannot be read is an error, so that a fault never selects another configuration.
pub fn configuration(root: &Path) -> Result<Option<(String, Vec<u8>)>> {
    let sources: [(String, Reader); 3] = [
        (format!("fw_cfg {FW_CFG_NAME}"), read_fw_cfg),
        (format!("the SMBIOS string {}", SMBIOS_PREFIX.trim_end_matches('=')), read_smbios),
        (format!("/{FILE}"), read_file),
    ];
    for (source, read) in sources {
        let found = read(root).and_then(|bytes| Ok(bytes.map(user_data::unwrap).transpose()?));
        if let Some(bytes) = found.with_context(|| format!("cannot get the node's configuration from {source}"))? {
            return Ok(Some((source, bytes)));
        }
    }
    Ok(None)
}

fn read_fw_cfg(root: &Path) -> Result<Option<Vec<u8>>> {
    let item = root.join(FW_CFG_ITEMS).join(FW_CFG_NAME);
    exists(&item).then(|| files::read(&item.join("raw"), NodeConfig::MAX_BYTES)).transpose()
}

fn read_file(root: &Path) -> Result<Option<Vec<u8>>> {
    let path = &root.join(FILE);
    exists(path).then(|| files::read(path, NodeConfig::MAX_BYTES)).transpose()
}

fn read_smbios(root: &Path) -> Result<Option<Vec<u8>>> {
    let entries = &root.join(SMBIOS_ENTRIES);
    if !exists(entries) {
        return Ok(None);
    }
    let unlisted = || format!("cannot list {}", entries.display());
    let mut found = BTreeSet::new();
    for entry in fs::read_dir(entries).with_context(unlisted)? {
        let entry = entry.with_context(unlisted)?;
        if entry.file_name().as_encoded_bytes().starts_with(b"11-") {
            let raw = files::read(&entry.path().join("raw"), MAX_SMBIOS_ENTRY_BYTES)?;
            // The second byte is the length of the fixed part. The strings follow it, each ending in a NUL.
            let strings = raw.get(1).and_then(|length| raw.get(usize::from(*length)..));
            let strings = strings.with_context(|| format!("{} is cut short", entry.path().display()))?;
            let ours = strings.split(|b| *b == 0).filter_map(|string| string.strip_prefix(SMBIOS_PREFIX.as_bytes()));
            found.extend(ours.map(<[u8]>::to_vec));
        }
    }
    ensure!(found.len() <= 1, Invalid("there are several that differ; pass only one".into()));
    let not_base64 = || Invalid("it is not base64; encode the file with `base64 -w0`".into());
    Ok(found.first().map(|encoded| text::from_base64(encoded).ok_or_else(not_base64)).transpose()?)
}

/// A broken link, or a path that cannot be examined, counts as present: reading it then names the fault.
fn exists(path: &Path) -> bool {
    !fs::symlink_metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use tempfile::{TempDir, tempdir};

    use super::*;

    const FW_CFG: &str = "sys/firmware/qemu_fw_cfg/by_name/opt/io.cairn/config/raw";
    const SMBIOS: &str = "sys/firmware/dmi/entries/11-1/raw";

    fn put(root: &TempDir, path: &str, content: impl AsRef<[u8]>) {
        files::write(&root.path().join(path), content, files::PUBLIC).unwrap();
    }

    fn oem_strings(strings: &[&str]) -> Vec<u8> {
        [&[11, 5, 0, 14, strings.len() as u8], strings.join("\0").as_bytes(), &[0, 0]].concat()
    }

    #[test]
    fn the_first_source_that_has_a_configuration_wins() {
        let root = tempdir().unwrap();
        put(&root, "sys/firmware/dmi/entries/11-0/raw", oem_strings(&["io.other=1"]));
        put(&root, "sys/firmware/dmi/entries/1-0/raw", oem_strings(&["io.cairn.config=eA=="]));
        assert_eq!(configuration(root.path()).unwrap(), None);
        put(&root, FILE, "a_file");
        let found = || configuration(root.path()).unwrap().unwrap();
        assert_eq!(found(), ("/etc/cairn/node.toml".into(), b"a_file".into()));
        put(&root, SMBIOS, oem_strings(&["io.other=2", "io.cairn.config=c21i\naW9z"]));
        assert_eq!(found(), ("the SMBIOS string io.cairn.config".into(), b"smbios".into()));
        put(&root, FW_CFG, [0xff; NodeConfig::MAX_BYTES]);
        assert_eq!(found(), ("fw_cfg opt/io.cairn/config".into(), vec![0xff; NodeConfig::MAX_BYTES]));
    }

    #[test]
    fn a_faulty_source_never_gives_way_to_the_next() {
        let long = vec![b'#'; NodeConfig::MAX_BYTES + 1];
        for (path, content, cause) in [
            (FW_CFG, long.clone(), "over the limit"),
            (&format!("{FW_CFG}/a-folder"), vec![], "cannot read"),
            (&FW_CFG.replace("raw", "size"), vec![], "cannot read"),
            (SMBIOS, oem_strings(&[&format!("{SMBIOS_PREFIX}{}", STANDARD.encode(&long))]), "over the limit"),
            (SMBIOS, oem_strings(&["io.cairn.config=!"]), "not base64"),
            (SMBIOS, oem_strings(&["io.cairn.config=eA==", "io.cairn.config=eQ=="]), "several that differ"),
            (SMBIOS, vec![11, 200], "cut short"),
            (SMBIOS_ENTRIES, vec![], "cannot list"),
        ] {
            let root = tempdir().unwrap();
            put(&root, FILE, "file");
            put(&root, path, content);
            let error = format!("{:#}", configuration(root.path()).unwrap_err());
            assert!(error.contains(cause), "{path}: {error}");
        }
    }
}
