//! Secrets that a command prints, such as the client of a KMS.

use std::io::Read;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use cairn_model::Invalid;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::Secrets;

/// Time to touch a security key, or to log in.
const LIMIT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);

/// The content of `command.toml`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fetch {
    /// A program and its arguments. No shell reads them.
    pub command: Vec<String>,
}

impl Fetch {
    /// Whatever the command says may be secret, and so may its arguments. An error shows neither.
    pub fn run(&self, workspace: &Path) -> Result<Secrets> {
        self.run_within(workspace, LIMIT)
    }

    fn run_within(&self, workspace: &Path, limit: Duration) -> Result<Secrets> {
        let (name, arguments) = self.command.split_first().ok_or(Invalid("the secrets command is empty".into()))?;
        let mut child = Command::new(if name.contains('/') { workspace.join(name) } else { name.into() })
            .args(arguments)
            .current_dir(workspace)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .map_err(|error| Invalid(format!("cannot run the secrets command {name}: {error}")))?;
        let output = collect(&mut child, limit).inspect_err(|_| {
            // These fail only if it has ended.
            let _ = (child.kill(), child.wait());
        });
        output.and_then(|output| Ok(Secrets::parse(&output)?)).with_context(|| format!("the secrets command {name}"))
    }
}

fn collect(child: &mut Child, limit: Duration) -> Result<Zeroizing<Vec<u8>>> {
    let (deadline, late) = (Instant::now() + limit, || anyhow!("it did not end in {} seconds", limit.as_secs()));
    let (stdout, (sender, receiver)) = (child.stdout.take().context("it has no output")?, mpsc::channel());
    thread::spawn(move || {
        let mut output = Zeroizing::new(Vec::with_capacity(2 * Secrets::MAX_BYTES));
        let read = stdout.take(Secrets::MAX_BYTES as u64 + 1).read_to_end(&mut output);
        sender.send(read.map(|_| output)).is_ok()
    });
    let output = receiver.recv_timeout(limit).map_err(|_| late())??;
    let max = Secrets::MAX_BYTES;
    ensure!(output.len() <= max, Invalid(format!("it printed more than {max} bytes")));
    loop {
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "it failed ({status}); run it by hand to see why");
            return Ok(output);
        }
        ensure!(Instant::now() < deadline, late());
        thread::sleep(POLL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_hangs_is_given_up() {
        for script in ["exec sleep 20", "exec sleep 20 >&-"] {
            let fetch = Fetch { command: ["sh", "-c", script].map(Into::into).into() };
            let error = fetch.run_within(Path::new("/"), Duration::from_millis(100)).err().unwrap();
            assert!(format!("{error:#}").contains("did not end"), "{error:#}");
        }
    }
}
