//! The kernel's log, read from its own ring when it is asked for.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::time::SystemTime;

use anyhow::{Context, Result};
use cairn_api::LogLine;
use nix::fcntl::OFlag;

use super::{Buffer, unix_micros, uptime};

pub const NAME: &str = "kernel";
const DEVICE: &str = "/dev/kmsg";
/// The kernel refuses a read that a record does not fit.
const RECORD_BYTES: usize = 8192;
/// More than the ring holds, so it ends only a read that the kernel keeps ahead of.
const MAX_RECORDS: usize = 100_000;

/// It blocks.
pub fn read() -> Result<Vec<LogLine>> {
    let opened = OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(DEVICE);
    let mut device = opened.with_context(|| format!("cannot open {DEVICE}"))?;
    let booted = unix_micros(SystemTime::now().checked_sub(uptime()).unwrap_or(SystemTime::UNIX_EPOCH));
    let (mut buffer, mut record) = (Buffer::default(), vec![0; RECORD_BYTES]);
    for _ in 0..MAX_RECORDS {
        match device.read(&mut record) {
            Ok(0) => break,
            Ok(length) => {
                if let Some(line) = parse(&String::from_utf8_lossy(&record[..length]), booted) {
                    buffer.push(line);
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            // A broken pipe says that records were overwritten meanwhile.
            Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error).with_context(|| format!("cannot read {DEVICE}")),
        }
    }
    Ok(buffer.lines.into())
}

/// A record is `PRIORITY,NUMBER,MICROSECONDS,...;TEXT`, and then lines of properties.
fn parse(record: &str, booted: i64) -> Option<LogLine> {
    let (head, text) = record.lines().next()?.split_once(';')?;
    let mut fields = head.split(',').skip(1);
    let (number, micros): (u64, i64) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
    let text = format!("[{:5}.{:06}] {text}", micros / 1_000_000, micros % 1_000_000);
    Some(LogLine { position: number.saturating_add(1), time_micros: booted.saturating_add(micros), text })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_gives_its_first_line_and_its_time() {
        let line = parse("6,0,5140900,-;eth0: up; at last\n SUBSYSTEM=net\n", 100).unwrap();
        assert_eq!(
            line,
            LogLine { position: 1, time_micros: 5_141_000, text: "[    5.140900] eth0: up; at last".into() }
        );
        assert_eq!(parse("6,x;text\n", 0), None);
    }
}
