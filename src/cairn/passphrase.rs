//! Passphrases, and files under one that the `age` program can open.

use std::env;
use std::io::{self, IsTerminal};
use std::path::Path;

use age::secrecy::{ExposeSecret, SecretString};
use age::{DecryptError, scrypt};
use anyhow::{Context, Result, bail};
use cairn_model::{Invalid, text};
use zeroize::Zeroizing;

use super::input::read;

/// Each is also read with `_FILE`, which comes first.
const CURRENT: &str = "CAIRN_PASSPHRASE";
const NEW: &str = "CAIRN_NEW_PASSPHRASE";
/// The `age` program's own, at 256 MiB. Fixed, so that a busy machine writes no weaker file.
const WORK_FACTOR: u8 = 18;
/// Also the `age` program's own, at 4 GiB.
const MAX_WORK_FACTOR: u8 = 22;

pub struct Passphrase(SecretString);

impl Passphrase {
    /// The one that opens `what`.
    pub fn ask(what: &str) -> Result<Self> {
        Self::from_environment(CURRENT)?.map_or_else(|| Self::prompt(&format!("Passphrase for {what}: ")), Ok)
    }

    /// One to encrypt `what` with.
    pub fn choose(what: &str) -> Result<Self> {
        for variable in [NEW, CURRENT] {
            if let Some(passphrase) = Self::from_environment(variable)? {
                return Ok(passphrase);
            }
        }
        let first = Self::prompt(&format!("New passphrase for {what}: "))?;
        if Self::prompt("Once more: ")?.0.expose_secret() != first.0.expose_secret() {
            bail!(Invalid("the two passphrases differ; nothing was changed".into()));
        }
        Ok(first)
    }

    pub fn encrypt(&self, plaintext: &[u8]) -> Result<Vec<u8>> {
        let mut recipient = scrypt::Recipient::new(self.0.clone());
        recipient.set_work_factor(WORK_FACTOR);
        age::encrypt(&recipient, plaintext).context("cannot encrypt")
    }

    pub fn decrypt(&self, file: &[u8]) -> Result<Zeroizing<Vec<u8>>, Invalid> {
        let mut identity = scrypt::Identity::new(self.0.clone());
        identity.set_max_work_factor(MAX_WORK_FACTOR);
        age::decrypt(&identity, file).map(Zeroizing::new).map_err(|error| explain(&error))
    }

    fn from_environment(variable: &str) -> Result<Option<Self>> {
        let file_variable = format!("{variable}_FILE");
        let set = |name: &str| env::var_os(name).filter(|value| !value.is_empty());
        if let Some(path) = set(&file_variable) {
            let line = |bytes: &[u8]| Self::check(Zeroizing::new(text::decode(bytes)?).trim_end_matches('\n'));
            return read(Path::new(&path), line).map(Some).context(file_variable);
        }
        let Some(value) = set(variable) else { return Ok(None) };
        let value = value.into_string().map_err(|_| Invalid(format!("{variable} is not UTF-8")))?;
        Self::check(&Zeroizing::new(value)).map(Some).context(variable.to_owned())
    }

    fn prompt(question: &str) -> Result<Self> {
        // kubectl keeps its input from a plug-in if it reads a manifest there. The prompt needs only /dev/tty.
        let is_plugin = env::var_os("KUBERNETES_EXEC_INFO").is_some();
        if !(io::stdin().is_terminal() || (is_plugin && io::stderr().is_terminal())) {
            bail!(Invalid(format!(
                "this needs a passphrase; run it on a terminal, or set {CURRENT}_FILE or {CURRENT}"
            )));
        }
        let typed = rpassword::prompt_password(text::printable(question)).context("cannot read the passphrase")?;
        Ok(Self::check(&Zeroizing::new(typed))?)
    }

    fn check(text: &str) -> Result<Self, Invalid> {
        // Nobody could type a second line at a prompt.
        if text.is_empty() || text.contains(['\n', '\r']) {
            return Err(Invalid("a passphrase is one line, and not empty".into()));
        }
        Ok(Self(text.into()))
    }
}

fn explain(error: &DecryptError) -> Invalid {
    Invalid(match error {
        DecryptError::DecryptionFailed => "the passphrase is wrong".into(),
        DecryptError::ExcessiveWork { required, .. } => {
            format!("it has the scrypt work factor {required}, and the limit is {MAX_WORK_FACTOR}")
        }
        _ => "this is damaged, or is not what `age --passphrase` writes; restore it from your backup".into(),
    })
}
