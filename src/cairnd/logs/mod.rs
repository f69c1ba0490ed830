//! The recent output of the agent and its children, each in a bounded buffer in memory.

pub mod kernel;
pub mod pod_logs;
pub mod saved;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use cairn_api::LogLine;
use cairn_model::text::printable;
use cairn_os::tasks::lock;
use nix::time::ClockId;
use saved::History;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::sync::watch;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};

pub const BYTES_PER_SERVICE: usize = 256 << 10;
const MAX_LINE_BYTES: usize = 8 << 10;
/// What a line takes besides its text, in memory or in a file.
const LINE_OVERHEAD: usize = 64;
const AGENT: &str = "agent";
/// Fields for the journal, which spells them `CAIRN_…`. They would only repeat the lines around them.
const JOURNAL_FIELDS: &str = "cairn.";

#[derive(Clone, Default)]
pub struct Logs {
    services: Arc<Mutex<BTreeMap<&'static str, Buffer>>>,
    /// Is marked as changed when the agent logs something.
    pub(crate) agent_spoke: watch::Sender<()>,
    pub(crate) history: Arc<History>,
}

/// A log that the agent does not hold in its own memory.
pub struct LogSource {
    pub name: String,
    /// A pod's log is on the state disk already.
    pub is_pod: bool,
}

/// The last lines of one log.
#[derive(Default)]
pub struct Buffer {
    lines: VecDeque<LogLine>,
    bytes: usize,
}

impl Logs {
    /// Sends this process's own log to the service `agent`, and if asked also to the journal.
    pub fn install(journal: bool) -> Result<Self> {
        let logs = Self::default();
        let journal = journal.then(tracing_journald::layer).transpose().context("cannot reach systemd's journal")?;
        let journal = journal.map(|layer| layer.with_field_prefix(None).with_filter(own_events()));
        // Where the program has a subscriber already, that one stays.
        let _ = tracing_subscriber::registry().with(logs.layer()).with(journal).try_init();
        Ok(logs)
    }

    /// For a program that sets up its own subscriber.
    pub fn layer(&self) -> impl Layer<Registry> + use<> {
        let writer = self.clone();
        let fields = debug_fn(|line, field, value| match field.name() {
            "message" => write!(line, "{}", printable(&format!("{value:?}"))),
            name if name.starts_with(JOURNAL_FIELDS) => Ok(()),
            name => write!(line, " {name}={value:?}"),
        });
        let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(move || writer.clone());
        layer.fmt_fields(fields).with_filter(own_events())
    }

    /// Takes whole lines.
    pub fn append(&self, service: &'static str, bytes: &[u8]) {
        // Counted from the boot, so that an agent that is restarted goes on where the last one ended.
        let (now, time_micros) = (u64::try_from(uptime().as_nanos()).unwrap_or(0), unix_micros(SystemTime::now()));
        let mut services = lock(&self.services);
        let buffer = services.entry(service).or_default();
        for text in String::from_utf8_lossy(bytes).lines() {
            buffer.push(LogLine { position: now.max(buffer.end() + 1), time_micros, text: text.to_owned() });
        }
        if service == AGENT {
            self.agent_spoke.send_replace(());
        }
    }

    /// Copies a child's output until it ends.
    pub async fn collect(&self, service: &'static str, output: impl AsyncRead + Unpin) {
        let (mut output, mut line) = (BufReader::new(output), Vec::new());
        while let Ok(1..) = (&mut output).take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line).await {
            self.append(service, &line);
            line.clear();
        }
    }

    /// The text past a position.
    pub fn read(&self, service: &str, after: u64) -> String {
        self.lines(service, after).iter().flat_map(|line| [line.text.as_str(), "\n"]).collect()
    }

    /// Those past a position.
    pub fn lines(&self, service: &str, after: u64) -> Vec<LogLine> {
        let services = lock(&self.services);
        let lines = services.get(service).into_iter().flat_map(|buffer| &buffer.lines);
        lines.filter(|line| line.position > after).cloned().collect()
    }

    /// The position of the last line.
    pub fn end(&self, service: &str) -> u64 {
        lock(&self.services).get(service).map_or(0, Buffer::end)
    }

    pub fn names(&self) -> Vec<&'static str> {
        lock(&self.services).keys().copied().collect()
    }
}

impl Buffer {
    /// As many of the last lines as a buffer holds.
    pub fn end_of(lines: impl IntoIterator<Item = LogLine>) -> Vec<LogLine> {
        let mut buffer = Self::default();
        lines.into_iter().for_each(|line| buffer.push(line));
        buffer.lines.into()
    }

    fn push(&mut self, mut line: LogLine) {
        line.text.truncate(line.text.floor_char_boundary(MAX_LINE_BYTES));
        line.text.shrink_to_fit();
        self.bytes += line.text.len() + LINE_OVERHEAD;
        while self.bytes > BYTES_PER_SERVICE
            && let Some(oldest) = self.lines.pop_front()
        {
            self.bytes -= oldest.text.len() + LINE_OVERHEAD;
        }
        self.lines.push_back(line);
    }

    fn end(&self) -> u64 {
        self.lines.back().map_or(0, |line| line.position)
    }
}

pub fn unix_micros(time: SystemTime) -> i64 {
    let passed = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    passed.as_micros().try_into().unwrap_or(i64::MAX)
}

pub fn uptime() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default()
}

/// The line in which a program that has ended gave its reason.
pub fn last_words(lines: &[LogLine]) -> &str {
    let mut said = lines.iter().map(|line| line.text.as_str());
    // Go follows its reason with stacks, and kubeadm with advice on how to see them.
    let crash = said.clone().rfind(|line| line.starts_with("panic: ") || line.starts_with("fatal error: "));
    crash
        .or_else(|| said.rfind(|line| !line.trim().is_empty() && !line.contains("--v=5")))
        .unwrap_or("it gave no reason")
}

/// Libraries stay out: at some levels they print requests, and those hold secrets.
fn own_events() -> Targets {
    Targets::new().with_target("cairn", Level::INFO)
}

/// Writes to the agent's own log.
impl Write for Logs {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(AGENT, bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_noisy_service_keeps_its_end_and_pushes_no_other_out() {
        let logs = Logs::default();
        logs.append("quiet", b"hello");
        let noise = "a".repeat(3 * BYTES_PER_SERVICE) + "\nend";
        logs.collect("noisy", noise.as_bytes()).await;
        assert!((BYTES_PER_SERVICE / 2..=BYTES_PER_SERVICE).contains(&logs.read("noisy", 0).len()));
        assert!(logs.read("noisy", 0).ends_with("\nend\n"));
        assert_eq!(logs.read("quiet", 0), "hello\n");
    }

    #[test]
    fn a_crash_is_told_by_its_cause_and_not_its_stack() {
        let logs = Logs::default();
        logs.append("go", b"up\npanic: no map\n\ngoroutine 1:\n\tmain.go:7\n");
        assert_eq!(last_words(&logs.lines("go", 0)), "panic: no map");
        assert_eq!(last_words(&logs.lines("go", logs.end("go"))), "it gave no reason");
    }
}
