//! The keys of `cairn vpn`: plain beside plain secrets, and otherwise encrypted under them.

use std::fs;

use anyhow::{Context, Result, ensure};
use cairn_model::{ClusterSecrets, Invalid, NodeName, Secret, text};
use cairn_os::files;
use zeroize::Zeroizing;

use super::Folder;
use crate::archive::identity;
use crate::input::read;

const PREFIX: &str = "vpn-";
const PLAIN: &str = ".key";
const ENCRYPTED: &str = ".key.age";

impl Folder<'_> {
    /// The key for this name, which is made if there is none.
    pub fn vpn_key(&self, name: &NodeName, secrets: &ClusterSecrets) -> Result<Secret> {
        let key = self.vpn_keys(secrets)?.into_iter().find(|(held, _)| held == name.as_str());
        let key = key.map_or_else(Secret::random, |(_, key)| key);
        self.keep_vpn_key(name.as_str(), &key, secrets).map(|()| key)
    }

    /// Every key, with its name. One that is not in the secrets' form is put in it.
    pub fn vpn_keys(&self, secrets: &ClusterSecrets) -> Result<Vec<(String, Secret)>> {
        let mut keys = Vec::new();
        for entry in fs::read_dir(self.path(""))?.collect::<Result<Vec<_>, _>>()? {
            let file = entry.file_name().to_string_lossy().into_owned();
            let name = file.strip_suffix(PLAIN).or(file.strip_suffix(ENCRYPTED));
            let Some(name) = name.and_then(|name| name.strip_prefix(PREFIX)) else { continue };
            let key = self.read_vpn_key(&file, secrets)?;
            if file != self.vpn_file(name) {
                self.keep_vpn_key(name, &key, secrets)?;
                files::remove(&entry.path())?;
            }
            keys.push((name.to_owned(), key));
        }
        Ok(keys)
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
        if file.ends_with(PLAIN) {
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
        [PREFIX, name, if self.is_encrypted() { ENCRYPTED } else { PLAIN }].concat()
    }
}
