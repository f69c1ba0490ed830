//! The workspace's `secrets/`, and the three forms that the owner's secrets take there.
//!
//! What is in the folder says which form holds, so a copy of it is a whole backup. A change writes the new form
//! before it removes the old, and an encrypted file or a command appears in one step and comes before plain files.

mod document;
mod fetch;

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use cairn_model::{ClusterSecrets, Invalid, NodeName, Secret, SigningKey, der, text};
use cairn_os::files;
use zeroize::Zeroizing;

use super::archive::identity;
use super::input::read;
use super::passphrase::Passphrase;
pub use document::Secrets;
pub use fetch::Fetch;

const FOLDER: &str = "secrets";
const ENCRYPTED: &str = "secrets.age";
const COMMAND: &str = "command.toml";
const OWNER_KEY: &str = "owner.key";
const MASTER_SECRET: &str = "master.secret";
const SALT: &str = "measurement.salt";
const PLAIN: [&str; 3] = [OWNER_KEY, MASTER_SECRET, SALT];
/// There while `cairn new` writes the plain files. Without it, one that is missing was lost.
const UNFINISHED: &str = "unfinished";
/// Of a file that was being written during a crash.
const TEMPORARY_PREFIX: &str = ".tmp";
const VPN_PREFIX: &str = "vpn-";
const VPN_PLAIN: &str = ".key";
const VPN_ENCRYPTED: &str = ".key.age";

/// The secrets once they are read. A command asks for a passphrase once, however often it opens its workspace.
pub type Unlocked = Arc<OnceLock<Secrets>>;

pub enum Form {
    Plain,
    Passphrase(Passphrase),
    Command(Fetch),
}

pub struct Folder<'a> {
    pub workspace: &'a Path,
}

impl Folder<'_> {
    pub fn load(&self) -> Result<Secrets> {
        if self.has(ENCRYPTED) {
            let passphrase = Passphrase::ask(&self.workspace.display().to_string())?;
            read(&self.path(ENCRYPTED), |bytes| Secrets::parse(&passphrase.decrypt(bytes)?))
        } else if self.has(COMMAND) {
            read(&self.path(COMMAND), text::parse_toml::<Fetch>)?.run(self.workspace)
        } else {
            let salt = read(&self.path(SALT), |bytes| text::decode(bytes)?.parse());
            Ok(Secrets::new(self.owner_key()?, ClusterSecrets { master: self.secret(MASTER_SECRET)?, salt: salt? }))
        }
    }

    /// Gives a new workspace its secrets. Those that an earlier run left are kept, and never decrypted.
    /// `was_used` says that the workspace has had whole secrets, so none may be made up.
    pub fn establish(&self, form: &Form, was_used: bool) -> Result<Secrets> {
        let missing = PLAIN.into_iter().find(|name| !self.has(name));
        if let Some(missing) = missing.filter(|_| !self.is_encrypted()) {
            let is_empty = !PLAIN.iter().any(|name| self.has(name));
            let is_fetched = is_empty && matches!(form, Form::Command(_));
            if !is_fetched && (was_used || !(is_empty || self.has(UNFINISHED))) {
                bail!(Invalid(format!(
                    "{} is missing, and a new one would not fit the files that are there; restore {FOLDER}/ from \
                     your copy (see docs/recovery.md), or make a new cluster in an empty folder",
                    self.path(missing).display()
                )));
            }
            let folder = self.workspace.join(FOLDER);
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
            made.with_context(|| format!("cannot make {}", folder.display()))?;
            if is_empty && !matches!(form, Form::Plain) {
                let secrets =
                    if let Form::Command(fetch) = form { fetch.run(self.workspace)? } else { Secrets::random() };
                self.write(&secrets, form, false)?;
                return self.mark_finished().map(|()| secrets);
            }
            self.keep(UNFINISHED, "")?;
            self.write_plain(&Secrets::random())?;
        }
        self.mark_finished()?;
        let secrets = self.load()?;
        if !matches!(form, Form::Plain) {
            self.convert(&secrets, form)?;
        }
        Ok(secrets)
    }

    /// Puts `secrets`, which [`Self::load`] gave, in another form. Nothing is removed before that has been read back.
    pub fn convert(&self, secrets: &Secrets, form: &Form) -> Result<()> {
        self.check_plain(secrets)?;
        self.write(secrets, form, true)?;
        let kept: &[&str] = match form {
            Form::Plain => &PLAIN,
            Form::Passphrase(_) => &[ENCRYPTED],
            Form::Command(_) => &[COMMAND],
        };
        for entry in fs::read_dir(self.path(""))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let is_form = PLAIN.contains(&name.as_str()) || name == ENCRYPTED || name == COMMAND;
            if (is_form && !kept.contains(&name.as_str())) || name.starts_with(TEMPORARY_PREFIX) {
                let path = self.path(&name);
                fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        Ok(File::open(self.path(""))?.sync_all()?)
    }

    /// Whether the workspace holds the secrets only under a passphrase, or not at all.
    pub fn is_encrypted(&self) -> bool {
        self.has(ENCRYPTED) || self.has(COMMAND)
    }

    /// The key of `cairn vpn` for this name, which is made if there is none.
    pub fn vpn_key(&self, name: &NodeName, secrets: &ClusterSecrets) -> Result<Secret> {
        let key = self.vpn_keys(secrets)?.into_iter().find(|(held, _)| held == name.as_str());
        let key = key.map_or_else(Secret::random, |(_, key)| key);
        self.keep_vpn_key(name.as_str(), &key, secrets).map(|()| key)
    }

    /// Every such key, with its name. It is plain beside plain secrets, and otherwise encrypted under them.
    /// One that is in the wrong form is put in the right one.
    pub fn vpn_keys(&self, secrets: &ClusterSecrets) -> Result<Vec<(String, Secret)>> {
        let mut keys = Vec::new();
        for entry in fs::read_dir(self.path(""))?.collect::<Result<Vec<_>, _>>()? {
            let file = entry.file_name().to_string_lossy().into_owned();
            let name = file.strip_suffix(VPN_PLAIN).or(file.strip_suffix(VPN_ENCRYPTED));
            let Some(name) = name.and_then(|name| name.strip_prefix(VPN_PREFIX)) else { continue };
            let key = self.read_vpn_key(&file, secrets)?;
            if file != self.vpn_file(name) {
                self.keep_vpn_key(name, &key, secrets)?;
                files::remove(&entry.path())?;
            }
            keys.push((name.to_owned(), key));
        }
        Ok(keys)
    }

    fn write(&self, secrets: &Secrets, form: &Form, verify: bool) -> Result<()> {
        match form {
            Form::Plain => self.write_plain(secrets).and_then(|()| self.check_plain(secrets)),
            Form::Passphrase(passphrase) => {
                let document = secrets.to_json()?;
                let file = passphrase.encrypt(&document)?;
                ensure!(!verify || passphrase.decrypt(&file)? == document, "the encrypted secrets do not read back");
                files::write(&self.path(ENCRYPTED), file, files::SECRET)
            }
            Form::Command(fetch) => {
                if verify && fetch.run(self.workspace)?.facts() != secrets.facts() {
                    let advice = "first store the output of `cairn secrets export` where it reads";
                    bail!(Invalid(format!("the command prints other secrets than this workspace's; {advice}")));
                }
                files::write(&self.path(COMMAND), toml::to_string(fetch)?, files::SECRET)
            }
        }
    }

    /// Writes those of the plain files that are missing.
    fn write_plain(&self, secrets: &Secrets) -> Result<()> {
        let key = pem::Pem::new("PRIVATE KEY", secrets.owner_private_key.to_pkcs8().as_slice());
        let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        self.keep(OWNER_KEY, Zeroizing::new(pem::encode_config(&key, unix)))?;
        self.keep_hex(MASTER_SECRET, secrets.master_secret.expose())?;
        self.keep_hex(SALT, &secrets.measurement_salt.0)
    }

    /// A plain file that holds something else may be the only copy of it.
    fn check_plain(&self, secrets: &Secrets) -> Result<()> {
        for name in PLAIN.into_iter().filter(|name| self.has(name)) {
            let same = match name {
                OWNER_KEY => self.owner_key()?.public() == secrets.owner_private_key.public(),
                MASTER_SECRET => self.secret(name)?.expose() == secrets.master_secret.expose(),
                _ => *self.secret(name)?.expose() == secrets.measurement_salt.0,
            };
            if !same {
                bail!(Invalid(format!("{} holds another secret; move it away first", self.path(name).display())));
            }
        }
        Ok(())
    }

    /// Writes a key, but never over another, and reads it back.
    fn keep_vpn_key(&self, name: &str, key: &Secret, secrets: &ClusterSecrets) -> Result<()> {
        let file = self.vpn_file(name);
        let line = Zeroizing::new([key.expose_hex().as_str(), "\n"].concat());
        if self.is_encrypted() {
            let recipient = identity(secrets)?.to_public();
            self.keep(&file, age::encrypt(&recipient, line.as_bytes()).context("cannot encrypt")?)?;
        } else {
            self.keep(&file, &line)?;
        }
        let other = format!("{} holds another key; move it away first", self.path(&file).display());
        ensure!(self.read_vpn_key(&file, secrets)?.expose() == key.expose(), Invalid(other));
        Ok(())
    }

    fn read_vpn_key(&self, file: &str, secrets: &ClusterSecrets) -> Result<Secret> {
        if file.ends_with(VPN_PLAIN) {
            return self.secret(file);
        }
        let identity = identity(secrets)?;
        read(&self.path(file), |bytes| {
            let damaged = |_| Invalid("this is damaged, or another cluster's; move it away".into());
            let line = Zeroizing::new(age::decrypt(&identity, bytes).map_err(damaged)?);
            Zeroizing::new(text::decode(&line)?).parse()
        })
    }

    fn vpn_file(&self, name: &str) -> String {
        [VPN_PREFIX, name, if self.is_encrypted() { VPN_ENCRYPTED } else { VPN_PLAIN }].concat()
    }

    fn owner_key(&self) -> Result<SigningKey> {
        read(&self.path(OWNER_KEY), |bytes| SigningKey::from_pkcs8(&Zeroizing::new(der::first(bytes))))
    }

    fn secret(&self, name: &str) -> Result<Secret> {
        read(&self.path(name), |bytes| Zeroizing::new(text::decode(bytes)?).parse())
    }

    fn keep_hex(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.keep(name, Zeroizing::new([Zeroizing::new(hex::encode(bytes)).as_str(), "\n"].concat()))
    }

    /// Writes a secret, but never over another.
    fn keep(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        if self.has(name) { Ok(()) } else { files::create(&self.path(name), content, files::SECRET) }
    }

    fn mark_finished(&self) -> Result<()> {
        if self.has(UNFINISHED) {
            files::remove(&self.path(UNFINISHED))?;
            File::open(self.path(""))?.sync_all()?;
        }
        Ok(())
    }

    /// A link to a disk that is not mounted is not an absent secret.
    fn has(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.workspace.join(FOLDER).join(name)
    }
}
