//! `image.lock`, and the scripts that fetch what it pins. They are scripts because `make` needs them before any
//! program is compiled, and built in so that `cairn` needs no checkout.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::cache;
use super::recipe::{self, SCRIPTS};

const LOCK: &str = include_str!("../../image.lock");
/// How the scripts begin a line that announces a step.
const STEPS: [&str; 5] = ["Building ", "Compiling ", "Fetching ", "Taking ", "Unpacking "];
/// Enough of a failed script's output to hold its cause.
const LINES_SHOWN: usize = 40;

/// A line of the lock, or of a record of what a build really used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pin {
    pub set: String,
    pub name: String,
    pub version: String,
    pub sha256: String,
    /// On a Debian mirror. Empty for the rest.
    pub path: String,
}

impl Pin {
    pub fn parse_all(text: &str) -> Vec<Self> {
        let parse = |line: &str| {
            let mut words = line.split(' ').map(String::from);
            let (set, name, version, sha256) = (words.next()?, words.next()?, words.next()?, words.next()?);
            Some(Self { set, name, version, sha256, path: words.next().unwrap_or_default() })
        };
        text.lines().filter(|line| !line.starts_with('#')).filter_map(parse).collect()
    }

    /// What a fetched folder holds.
    pub(super) fn of_folder(folder: &Path) -> Result<Vec<Self>> {
        let path = folder.join("pins");
        Ok(Self::parse_all(&fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?))
    }

    pub fn locked() -> Vec<Self> {
        Self::parse_all(LOCK)
    }
}

/// Names each of `used` that is not as the lock has it.
pub(super) fn departures<'a>(used: impl IntoIterator<Item = &'a Pin>) -> Vec<String> {
    let lock = Pin::locked();
    let describe = |pin: &Pin| {
        let Pin { set, name, version, .. } = pin;
        match lock.iter().find(|locked| (&locked.set, &locked.name) == (set, name)) {
            None => format!("{set}: {name} {version} is not pinned"),
            Some(locked) if locked.version == *version => format!("{set}: {name} {version} is another build"),
            Some(locked) => format!("{set}: {name} is {version}, not {}", locked.version),
        }
    };
    used.into_iter().filter(|pin| !lock.contains(pin)).map(describe).collect()
}

#[derive(Clone, Copy)]
pub struct Fetcher<'a> {
    /// Fail on a pin that is not served, and do not take today's version.
    pub locked: bool,
    pub progress: &'a dyn Fn(&str),
}

impl Fetcher<'_> {
    /// Runs one of `scripts/` and returns its standard output.
    pub fn run(&self, script: &str, arguments: &[&OsStr]) -> Result<String> {
        let checkout = cache::folder("scripts", format!("{SCRIPTS:?}"), |folder| recipe::write(SCRIPTS, folder))?;
        let mut command = self.command(&checkout, script);
        command.args(arguments);
        self.finish(command)
    }

    pub(super) fn command(&self, checkout: &Path, script: &str) -> Command {
        let mut command = Command::new("bash");
        command.arg(checkout.join("scripts").join(script));
        command.env("CAIRN_CACHE", cache::dir()).env("CAIRN_LOCKED", if self.locked { "1" } else { "" });
        command
    }

    /// Runs a script to its end, and reports its steps.
    pub(super) fn finish(&self, mut command: Command) -> Result<String> {
        let mut result =
            tempfile::tempfile().context("cannot make a temporary file; set TMPDIR to a folder of yours")?;
        command.stdin(Stdio::null()).stdout(result.try_clone()?).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot run bash; `cairn doctor` says what this host lacks")?;

        let mut said = Vec::new();
        for line in child.stderr.take().into_iter().flat_map(|stream| BufReader::new(stream).split(b'\n')) {
            match String::from_utf8_lossy(&line?).into_owned() {
                line if STEPS.iter().any(|step| line.starts_with(step)) => (self.progress)(&line),
                line => said.push(line),
            }
        }
        ensure!(child.wait()?.success(), "{}", said[said.len().saturating_sub(LINES_SHOWN)..].join("\n"));
        let mut output = String::new();
        result.rewind()?;
        result.read_to_string(&mut output)?;
        Ok(output)
    }
}

#[cfg(test)]
mod tests {
    use cairn_model::Digest;

    use super::*;

    #[test]
    fn the_lock_has_a_hash_for_every_wanted_package_and_no_host() {
        let lock = Pin::locked();
        assert_eq!(lock.len(), LOCK.lines().count() - 1);
        for pin in &lock {
            pin.sha256.parse::<Digest>().unwrap();
            assert_eq!(pin.path.starts_with("pool/"), !["rust", "conda"].contains(&pin.set.as_str()), "{pin:?}");
        }
        assert!(!LOCK.contains("://"));
        for list in fs::read_dir("../../mkosi/packages").unwrap().flatten() {
            let text = fs::read_to_string(list.path()).unwrap();
            for wanted in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
                let is_it = |pin: &Pin| pin.name == wanted || format!("{}=={}", pin.name, pin.version) == wanted;
                let pinned = lock.iter().any(|pin| list.file_name() == *pin.set && is_it(pin));
                assert!(pinned, "{wanted} has no pin; run `make lock`");
            }
        }
    }

    #[test]
    fn another_version_hash_or_package_is_a_departure() {
        let lock = Pin::locked();
        assert_eq!(departures(&lock), [""; 0]);
        let crun = lock.iter().find(|pin| pin.name == "crun").unwrap();
        let used = [
            Pin { version: "99".into(), ..crun.clone() },
            Pin { sha256: Digest::ZERO.to_string(), ..crun.clone() },
            Pin { name: "sshd".into(), ..crun.clone() },
        ];
        let expected = ["crun is 99, not V", "crun V is another build", "sshd V is not pinned"];
        assert_eq!(departures(&used), expected.map(|text| format!("image: {}", text.replace('V', &crun.version))));
    }
}
