//! A backup's file: an age file that holds a version and then parts, each with a tag over all before it.
//!
//! age hides the content. The tags show who made it, since encrypting to a key takes only its public half.

use std::io::{self, BufRead, BufReader, Read, Write};

use age::stream::{StreamReader, StreamWriter};
use age::x25519::Identity;
use age::{DecryptError, Decryptor, Encryptor};
use anyhow::{Result, anyhow, bail, ensure};
use bech32::{ToBase32, Variant};
use cairn_api as api;
use cairn_model::{ClusterSecrets, Digest, Invalid, Secret};
use hmac::{Hmac, Mac};
use prost::Message;
use sha2::Sha256;
use zeroize::Zeroizing;

const INTRO: &str = "cairn backup ";
const VERSION: u32 = 1;
const MAX_INTRO_BYTES: u64 = 32;
/// Above etcd's largest value.
const MAX_PART_BYTES: usize = 4 << 20;
/// age would take a header of any length, and ours has some 200 bytes.
const MAX_AGE_HEADER_BYTES: u64 = 4096;

pub struct Writer<W: Write> {
    output: StreamWriter<W>,
    tags: Tags,
}

pub struct Reader<R: Read> {
    input: BufReader<StreamReader<io::Chain<io::Cursor<Vec<u8>>, R>>>,
    tags: Tags,
}

impl<W: Write> Writer<W> {
    pub fn new(output: W, secrets: &ClusterSecrets) -> Result<Self> {
        let recipient = identity(secrets)?.to_public();
        let mut output = Encryptor::with_recipients(std::iter::once(&recipient as _))?.wrap_output(output)?;
        writeln!(output, "{INTRO}{VERSION}")?;
        Ok(Self { output, tags: Tags::new(secrets) })
    }

    pub fn write(&mut self, part: &api::BackupPart) -> Result<()> {
        let bytes = Zeroizing::new(part.encode_to_vec());
        self.tags.last = self.tags.next(&bytes)?.finalize().into_bytes().into();
        for piece in [&u32::try_from(bytes.len())?.to_be_bytes(), bytes.as_slice(), &self.tags.last] {
            self.output.write_all(piece)?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<W> {
        Ok(self.output.finish()?)
    }
}

impl<R: Read> Reader<R> {
    pub fn new(mut input: R, secrets: &ClusterSecrets) -> Result<Self> {
        let mut start = Vec::new();
        input.by_ref().take(MAX_AGE_HEADER_BYTES).read_to_end(&mut start).map_err(damaged)?;
        let unopened = |error| {
            Invalid(match error {
                DecryptError::NoMatchingKeys => "it is damaged, or a backup of another workspace's cluster".into(),
                _ => "it is damaged, or not a backup".into(),
            })
        };
        Decryptor::new(start.as_slice()).map_err(unopened)?;
        let (decryptor, identity) = (Decryptor::new(io::Cursor::new(start).chain(input)), identity(secrets)?);
        let plain = decryptor.and_then(|decryptor| decryptor.decrypt(std::iter::once(&identity as _)));
        let (mut input, mut intro) = (BufReader::new(plain.map_err(unopened)?), String::new());
        input.by_ref().take(MAX_INTRO_BYTES).read_line(&mut intro).map_err(damaged)?;
        match intro.strip_prefix(INTRO).and_then(|version| version.trim_end().parse::<u32>().ok()) {
            Some(VERSION) => Ok(Self { input, tags: Tags::new(secrets) }),
            Some(other) => bail!(Invalid(format!(
                "it has format version {other}, and this release reads only version {VERSION}; use a newer `cairn`"
            ))),
            None => bail!(Invalid("it is not a backup; give a file that `cairn backup` wrote".into())),
        }
    }

    /// Call it until a part is the last.
    pub fn read(&mut self) -> Result<api::BackupPart> {
        let (mut length, mut tag) = ([0; 4], [0; 32]);
        self.input.read_exact(&mut length).map_err(damaged)?;
        let length = usize::try_from(u32::from_be_bytes(length))?;
        ensure!(length <= MAX_PART_BYTES, damaged("a part is too long"));
        let mut bytes = Zeroizing::new(vec![0; length]);
        self.input.read_exact(&mut bytes).and_then(|()| self.input.read_exact(&mut tag)).map_err(damaged)?;
        let forged = |_| Invalid("it was not made with this workspace's secrets; check --workspace".into());
        self.tags.next(&bytes)?.verify_slice(&tag).map_err(forged)?;
        self.tags.last = tag;
        let part = api::BackupPart::decode(bytes.as_slice()).map_err(damaged)?;
        ensure!(!part.last || self.input.fill_buf().map_err(damaged)?.is_empty(), damaged("more follows its end"));
        Ok(part)
    }

    /// Stands for all that was read. After the last part it is the backup's ID.
    pub fn id(&self) -> Digest {
        Digest::of_parts("cairn backup", &[&self.tags.last])
    }
}

struct Tags {
    key: Secret,
    last: [u8; 32],
}

impl Tags {
    fn new(secrets: &ClusterSecrets) -> Self {
        Self { key: secrets.backup_tag_key(), last: [0; 32] }
    }

    fn next(&self, part: &[u8]) -> Result<Hmac<Sha256>> {
        let mac = Hmac::<Sha256>::new_from_slice(self.key.expose()).map_err(|_| anyhow!("not a key for HMAC"))?;
        Ok(mac.chain_update(self.last).chain_update(part))
    }
}

/// age takes a key only as text.
pub(super) fn identity(secrets: &ClusterSecrets) -> Result<Identity> {
    let text = bech32::encode("age-secret-key-", secrets.backup_key().expose().to_base32(), Variant::Bech32)?;
    Zeroizing::new(text).parse().map_err(|cause: &str| anyhow!("cannot make the backup's key: {cause}"))
}

fn damaged(cause: impl std::fmt::Display) -> Invalid {
    Invalid(format!("it is damaged or cut short ({cause}); use another copy"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts() -> [api::BackupPart; 2] {
        let entry = api::StoredEntry { key: b"key".into(), value: b"a plain value".into() };
        [false, true].map(|last| api::BackupPart { entries: vec![entry.clone()], last, ..Default::default() })
    }

    fn written(mut writer: Writer<Vec<u8>>, parts: &[api::BackupPart]) -> Vec<u8> {
        parts.iter().for_each(|part| writer.write(part).unwrap());
        writer.finish().unwrap()
    }

    fn read(bytes: &[u8], secrets: &ClusterSecrets) -> Result<[api::BackupPart; 2]> {
        let mut reader = Reader::new(bytes, secrets)?;
        Ok([reader.read()?, reader.read()?])
    }

    #[track_caller]
    fn assert_refused(bytes: &[u8], secrets: &ClusterSecrets, cause: &str) {
        let error = read(bytes, secrets).unwrap_err();
        assert!(error.is::<Invalid>() && error.to_string().contains(cause), "{error:#}");
    }

    #[test]
    fn only_a_whole_file_of_our_own_opens() {
        let secrets = ClusterSecrets::random();
        let writer = || Writer::new(Vec::new(), &secrets).unwrap();
        let bytes = written(writer(), &parts());
        assert_eq!(read(&bytes, &secrets).unwrap(), parts());
        assert!(!String::from_utf8_lossy(&bytes).contains("a plain value"));

        assert_refused(&bytes, &ClusterSecrets::random(), "another workspace");
        assert_refused(&written(writer(), &parts()[..1]), &secrets, "cut short");
        assert_refused(&written(writer(), &[parts(), parts()].concat()), &secrets, "more follows");
        for place in (0..bytes.len()).step_by(7) {
            let mut changed = bytes.clone();
            changed[place] ^= 1;
            assert_refused(&changed, &secrets, "damaged");
            assert_refused(&bytes[..place], &secrets, "damaged");
        }
    }

    #[test]
    fn knowing_the_public_key_does_not_make_a_backup() {
        let secrets = ClusterSecrets::random();
        let stranger = Writer { tags: Tags::new(&ClusterSecrets::random()), ..Writer::new(vec![], &secrets).unwrap() };
        assert_refused(&written(stranger, &parts()), &secrets, "not made with this workspace's secrets");
    }

    #[test]
    fn a_newer_version_is_refused() {
        let secrets = ClusterSecrets::random();
        let bytes = age::encrypt(&identity(&secrets).unwrap().to_public(), b"cairn backup 2\n").unwrap();
        assert_refused(&bytes, &secrets, "format version 2, and this release reads only version 1");
    }
}
