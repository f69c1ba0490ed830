//! Authenticates the agent's files under their names.
//!
//! dm-crypt's tag binds a block only to its position. So a host can put back what another file, such as a tenant's,
//! once had there. A file's tag is an extended attribute, which the rename that places the file carries along.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cairn_model::Secret;
use cairn_os::files;
use ring::hmac;
use xattr::FileExt;
use zeroize::Zeroizing;

const ATTRIBUTE: &str = "user.cairn.tag";
/// Begins each batch of a log. No line of a log begins with `#`.
const BATCH: &str = "\n#";
/// Far above every file that has a tag.
pub const MAX_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct Tags(hmac::Key);

impl Tags {
    pub fn new(volume_key: &Secret) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, volume_key.subkey("state tag").expose()))
    }

    /// Replaces a file and its tag together.
    pub fn write(&self, path: &Path, content: &[u8]) -> Result<()> {
        let label = self.label(path, content);
        files::write_with(path, content, files::SECRET, |file| file.set_xattr(ATTRIBUTE, label.as_bytes()))
    }

    /// Vouches for a file as it is. It needs no room on the disk.
    pub fn adopt(&self, path: &Path) -> Result<()> {
        let Some((file, content)) = load(path)? else { return Ok(()) };
        let tagged = file.set_xattr(ATTRIBUTE, self.label(path, &content).as_bytes()).and_then(|()| file.sync_all());
        tagged.with_context(|| format!("cannot tag {}", path.display()))
    }

    /// `None` if there is no such file.
    pub fn read(&self, path: &Path) -> Result<Option<Zeroizing<Vec<u8>>>> {
        let Some((file, content)) = load(path)? else { return Ok(None) };
        let label = file.get_xattr(ATTRIBUTE)?.unwrap_or_default();
        ensure!(
            self.covered(path, &label, &content) == Some(&content[..]),
            "{} is not what this node wrote there; attach a good copy of the disk, or reset the node",
            path.display()
        );
        Ok(Some(content))
    }

    /// What to append to a log, for it to have these whole lines.
    pub fn batch(&self, path: &Path, lines: &str) -> String {
        format!("{BATCH}{}\n{lines}", self.label(path, lines.as_bytes()))
    }

    /// The lines that this node wrote to a log. All else is left out, such as a batch that a power cut tore.
    pub fn read_log(&self, path: &Path) -> Result<String> {
        let Some((file, content)) = load(path)? else { return Ok(String::new()) };
        let label = file.get_xattr(ATTRIBUTE)?.unwrap_or_default();
        let start = self.covered(path, &label, &content).unwrap_or_default();
        let mut lines = String::from_utf8_lossy(start).into_owned();
        // Only an adopted log can end in the middle of a line.
        lines.truncate(lines.rfind('\n').map_or(0, |end| end + 1));
        for batch in String::from_utf8_lossy(&content[start.len()..]).split(BATCH) {
            let (label, rest) = batch.split_once('\n').unwrap_or_default();
            let covered = self.covered(path, label.as_bytes(), rest.as_bytes()).unwrap_or_default();
            lines.push_str(&String::from_utf8_lossy(covered));
        }
        Ok(lines)
    }

    /// `LENGTH TAG`.
    fn label(&self, path: &Path, content: &[u8]) -> String {
        format!("{} {}", content.len(), hex::encode(hmac::sign(&self.0, &message(path, content))))
    }

    /// The start of `bytes` that `label` vouches for.
    fn covered<'a>(&self, path: &Path, label: &[u8], bytes: &'a [u8]) -> Option<&'a [u8]> {
        let (length, tag) = str::from_utf8(label).ok()?.split_once(' ')?;
        let content = bytes.get(..length.parse().ok()?)?;
        hmac::verify(&self.0, &message(path, content), &hex::decode(tag).ok()?).ok()?;
        Some(content)
    }
}

/// A log keeps its name when it moves to another folder, or gets the ending `.1`.
fn message(path: &Path, content: &[u8]) -> Zeroizing<Vec<u8>> {
    let name = path.file_name().unwrap_or_default().as_bytes();
    Zeroizing::new([name.strip_suffix(b".1").unwrap_or(name), b"\0", content].concat())
}

/// The open file too, since another may take its name before its tag is read.
fn load(path: &Path) -> Result<Option<(File, Zeroizing<Vec<u8>>)>> {
    let read = || {
        let (file, mut content) = (File::open(path)?, Zeroizing::new(Vec::new()));
        (&file).take(MAX_BYTES).read_to_end(&mut content)?;
        io::Result::Ok((file, content))
    };
    match read() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn tags() -> Tags {
        Tags::new(&Secret::try_from(&[7; 32][..]).unwrap())
    }

    #[test]
    fn a_file_opens_only_whole_under_its_own_name_and_key() {
        let folder = tempfile::tempdir().unwrap();
        let (policy, other) = (folder.path().join("policy.json"), folder.path().join("spec.pb"));
        assert!(tags().read(&policy).unwrap().is_none());
        tags().write(&policy, b"null").unwrap();
        assert_eq!(**tags().read(&policy).unwrap().unwrap(), *b"null");
        assert!(Tags::new(&Secret::random()).read(&policy).is_err());

        fs::rename(&policy, &other).unwrap();
        assert!(tags().read(&other).is_err());
        fs::write(&policy, "null").unwrap();
        assert!(tags().read(&policy).is_err());
        // In place, as a replayed block would.
        for replayed in ["true", "null and more", "nul"] {
            tags().write(&policy, b"null").unwrap();
            fs::write(&policy, replayed).unwrap();
            assert!(format!("{:#}", tags().read(&policy).unwrap_err()).contains("is not what this node wrote"));
        }
    }

    #[test]
    fn a_log_gives_only_the_lines_that_were_written_to_it() {
        let folder = tempfile::tempdir().unwrap();
        let (log, other) = (folder.path().join("agent.log"), folder.path().join("kubelet.log"));
        let adopted = "1 from before\n2 cut sh";
        fs::write(&log, adopted).unwrap();
        assert_eq!(tags().read_log(&log).unwrap(), "");
        tags().adopt(&log).unwrap();

        let replayed = tags().batch(&log, "4 an ordinary line\n").replace("an ordinary line", "a master secret!");
        let torn = &tags().batch(&log, "6 torn\n")[..40];
        let (foreign, first, last) =
            (tags().batch(&other, "5 another's\n"), tags().batch(&log, "3 kept\n"), tags().batch(&log, "7 last\n"));
        fs::write(&log, [adopted, &first, "a tenant's\n", &replayed, &foreign, torn, &last].concat()).unwrap();
        assert_eq!(tags().read_log(&log).unwrap(), "1 from before\n3 kept\n7 last\n");
    }

    /// Stored files have such tags. This one is from Python's `hmac`.
    #[test]
    fn tags_never_change() {
        assert_eq!(
            tags().label(Path::new("audit/owner.1"), b"null"),
            "4 419b114aa893676d90e0115cee5ff38563691b928df95b24450e73ade0f900e7"
        );
    }
}
