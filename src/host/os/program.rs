//! Runs a build tool to its end.

use std::io::ErrorKind;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

/// Goes in an error before what another program wrote. The console, which the host reads, leaves that out.
pub const IT_SAID: &str = "; it said:";
/// Enough of a failed tool's output to hold its cause.
const LINES_SHOWN: usize = 25;

/// Returns the standard output. A failure carries the end of what the program said.
pub fn output(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = match command.stdin(Stdio::null()).output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("{name} is not installed; `cairn doctor` says how to get what this host lacks")
        }
        other => other.with_context(|| format!("cannot run {name}"))?,
    };
    if !output.status.success() {
        let said = String::from_utf8_lossy(if output.stderr.is_empty() { &output.stdout } else { &output.stderr });
        let skipped = said.lines().count().saturating_sub(LINES_SHOWN);
        let end = said.lines().skip(skipped).collect::<Vec<_>>().join("\n");
        bail!("{name} failed ({}){IT_SAID}\n{end}", output.status);
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
