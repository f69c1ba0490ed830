//! The agent as a unit of systemd, in someone else's image. The units are in `mkosi/include`.
//!
//! containerd and the kubelet are units too, which cannot start until the agent has written their arguments.

use std::convert::Infallible;
use std::ffi::OsString;
use std::future::pending;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cairn_api::{LogLine, ServiceReport};
use cairn_kube::launch::Launch;
use cairn_model::text::quoted;
use cairn_os::files;
use cairn_os::program::IT_SAID;
use cairn_trust::Exit;
use sd_notify::NotifyState;
use serde_json::Value;
use tokio::process::Command;
use tokio::time::timeout;

use crate::logs::{Buffer, last_words};

pub const PROGRAMS: [&str; 2] = ["containerd", "kubelet"];

/// Above a unit's own limits for stopping and starting.
const TIME_LIMIT: Duration = Duration::from_secs(6 * 60);
const LOG_LINES: usize = 1000;
/// How systemd says that a service has ended.
const EXITED: &str = ": Main process exited, ";
const RESOLVED_DROP_IN: &str = "/run/systemd/resolved.conf.d/50-cairn.conf";
/// So that a few late rounds are not taken for a hang.
const ROUNDS_PER_WATCHDOG: u32 = 4;

/// Tells the service manager. Without one, nothing is sent.
pub fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// It stops when the task that polls it is stuck, and when all of the runtime's workers are.
pub async fn feed_watchdog() -> Infallible {
    let Some(limit) = sd_notify::watchdog_enabled() else { return pending().await };
    loop {
        let _ = tokio::spawn(tokio::time::sleep(limit / ROUNDS_PER_WATCHDOG)).await;
        notify(NotifyState::Watchdog);
    }
}

/// Starts a program's unit, unless it runs, and waits until it is ready. systemd starts it again whenever it ends.
pub async fn start(program: &str, arguments: &[OsString], environment: &[(&str, &str)]) -> Result<()> {
    let file = format!("/run/cairn/{program}.env");
    files::write(Path::new(&file), environment_file("ARGUMENTS", arguments, environment)?, files::PUBLIC)?;
    let Err(error) = run("systemctl", &["start", &unit(program)]).await else { return Ok(()) };
    let own = format!("_SYSTEMD_UNIT={}", unit(program));
    let said = run("journalctl", &["--boot", "--quiet", "--output=cat", "--lines=1", &own]).await.unwrap_or_default();
    Err(error.context(format!("{program} did not start{IT_SAID} {:?}", said.trim())))
}

/// For a unit's next start. Only root can read the file, and `systemctl show` does not print it.
pub fn configure(launch: &Launch) -> Result<()> {
    let arguments: Vec<OsString> = launch.arguments.iter().map(OsString::from).collect();
    let environment: Vec<_> = launch.environment.iter().map(|(name, value)| (*name, value.as_str())).collect();
    let file = format!("/run/cairn/{}-settings.env", launch.program);
    files::write(Path::new(&file), environment_file("SETTINGS", &arguments, &environment)?, files::SECRET)
}

/// Does nothing unless it runs.
pub async fn restart(program: &str) -> Result<()> {
    run("systemctl", &["try-restart", "--no-block", &unit(program)]).await.map(drop)
}

/// Returns once it has ended.
pub async fn stop(program: &str) -> Result<()> {
    run("systemctl", &["stop", &unit(program)]).await.map(drop)
}

/// The end of what a program, and systemd about it, have said in this boot.
pub async fn log(program: &str) -> Result<Vec<LogLine>> {
    let (unit, lines) = (unit(program), format!("--lines={LOG_LINES}"));
    let arguments = ["--boot", "--quiet", "--all", "--output=json", "--output-fields=MESSAGE", &lines, "--unit", &unit];
    let entries = run("journalctl", &arguments).await?;
    Ok(Buffer::end_of(entries.lines().filter_map(parse_entry)))
}

pub async fn report(program: &str) -> Result<ServiceReport> {
    let shown = run("systemctl", &["show", "--property=MainPID,NRestarts", &unit(program)]).await?;
    let lines = log(program).await?;
    let number = |name: &str| shown.lines().find_map(|line| line.strip_prefix(name)?.parse::<u32>().ok()).unwrap_or(0);
    let (exit, words) = last_end(&lines).unwrap_or_default();
    Ok(ServiceReport {
        name: program.into(),
        running: number("MainPID=") != 0,
        restarts: number("NRestarts="),
        last_exit: exit.into(),
        last_words: words.into(),
    })
}

/// How a unit last ended, and its last words. systemd's properties forget this at the next start.
fn last_end(lines: &[LogLine]) -> Option<(&str, &str)> {
    let end = |lines: &[LogLine]| lines.iter().rposition(|line| line.text.contains(EXITED));
    let (before, rest) = lines.split_at(end(lines)?);
    Some((rest.first()?.text.split_once(EXITED)?.1, last_words(&before[end(before).unwrap_or(0)..])))
}

fn parse_entry(entry: &str) -> Option<LogLine> {
    let entry: Value = serde_json::from_str(entry).ok()?;
    let text = match &entry["MESSAGE"] {
        Value::String(text) => text.clone(),
        // One with control characters comes as bytes.
        bytes => String::from_utf8_lossy(&serde_json::from_value::<Vec<u8>>(bytes.clone()).ok()?).into_owned(),
    };
    Some(LogLine {
        position: entry["__MONOTONIC_TIMESTAMP"].as_str()?.parse().ok()?,
        time_micros: entry["__REALTIME_TIMESTAMP"].as_str()?.parse().ok()?,
        text: text.replace('\n', " "),
    })
}

/// For the system's own programs, containerd among them. With none, the network's are used again.
pub async fn use_name_servers(servers: &[Ipv4Addr]) -> Result<()> {
    let lines: String = servers.iter().map(|server| format!("DNS={server}\n")).collect();
    // `~.` sends every name to these, and none to a link's own servers.
    let wanted = if servers.is_empty() { lines } else { format!("[Resolve]\n{lines}Domains=~.\n") };
    if std::fs::read_to_string(RESOLVED_DROP_IN).unwrap_or_default() != wanted {
        files::write(Path::new(RESOLVED_DROP_IN), wanted, files::PUBLIC)?;
        run("systemctl", &["try-restart", "systemd-resolved.service"]).await?;
    }
    Ok(())
}

/// Has systemd stop every unit and then the machine.
pub async fn stop_machine(exit: Exit) -> Result<()> {
    // `systemctl reboot` may choose a soft reboot or kexec, which would leave the PCRs as they are.
    let target = match exit {
        Exit::PowerOff => "poweroff.target",
        Exit::Reboot => "reboot.target",
    };
    run("systemctl", &["start", "--no-block", "--job-mode=replace-irreversibly", target]).await.map(drop)
}

fn unit(program: &str) -> String {
    format!("cairn-{program}.service")
}

fn environment_file(variable: &str, arguments: &[OsString], environment: &[(&str, &str)]) -> Result<String> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
    for word in &words {
        // systemd splits the line at spaces, and reads quotes and escapes in it.
        let plain = word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_=./:,<%*+@".contains(&byte));
        ensure!(plain && !word.is_empty(), "{} cannot be an argument of a unit", quoted(word));
    }
    let variables: String = environment.iter().map(|(name, value)| format!("{name}={value}\n")).collect();
    Ok(format!("{variables}{variable}={}\n", words.join(" ")))
}

async fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).env_remove("NOTIFY_SOCKET").stdin(Stdio::null()).kill_on_drop(true);
    let output = timeout(TIME_LIMIT, command.output()).await.with_context(|| format!("{program} did not finish"))?;
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let reason = complaint.lines().next().unwrap_or("it gave no reason");
    ensure!(output.status.success(), "{program} failed{IT_SAID} {reason}");
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_journal_tells_why_a_unit_last_ended() {
        let entry = |time: u32, message: Value| {
            let time = time.to_string();
            serde_json::json!({ "__MONOTONIC_TIMESTAMP": time, "__REALTIME_TIMESTAMP": time, "MESSAGE": message })
        };
        let exited = "cairn-kubelet.service: Main process exited, code=exited, status=1/FAILURE";
        let entries = [entry(1, b"bad\x1b gate".to_vec().into()), entry(2, exited.into()), entry(3, "again".into())];
        let lines: Vec<_> = entries.iter().filter_map(|entry| parse_entry(&entry.to_string())).collect();
        assert_eq!(last_end(&lines), Some(("code=exited, status=1/FAILURE", "bad\x1b gate")));
        assert_eq!(last_end(&lines[2..]), None);
    }

    #[test]
    fn an_argument_cannot_become_two_or_set_a_variable() {
        let file = environment_file("ARGUMENTS", &["--config".into(), "/a/b.json".into()], &[("GOGC", "300")]);
        assert_eq!(file.unwrap(), "GOGC=300\nARGUMENTS=--config /a/b.json\n");
        for word in ["a --b", "a\nLD_PRELOAD=b", "'a", "a\\", ""] {
            assert!(environment_file("ARGUMENTS", &[word.into()], &[]).is_err(), "{word}");
        }
    }
}
