//! The recent output of the agent and its children, each in a bounded buffer in memory.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use tokio::io::{AsyncRead, AsyncReadExt};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};

use crate::model::text::printable;

const BYTES_PER_SERVICE: usize = 256 << 10;
/// Fields for the journal, which spells them `CAIRN_…`. They would only repeat the lines around them.
const JOURNAL_FIELDS: &str = "cairn.";

#[derive(Clone, Default)]
pub struct Logs(Arc<Mutex<BTreeMap<&'static str, VecDeque<u8>>>>);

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
        let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(move || AgentLog(writer.clone()));
        layer.fmt_fields(fields).with_filter(own_events())
    }

    pub fn append(&self, service: &'static str, bytes: &[u8]) {
        let mut services = self.services();
        let buffer = services.entry(service).or_default();
        let bytes = &bytes[bytes.len().saturating_sub(BYTES_PER_SERVICE)..];
        buffer.drain(..(buffer.len() + bytes.len()).saturating_sub(BYTES_PER_SERVICE));
        buffer.extend(bytes);
    }

    /// Copies a child's output until it ends.
    pub async fn collect(&self, service: &'static str, mut output: impl AsyncRead + Unpin) {
        let mut chunk = vec![0; 8192];
        while let Ok(length @ 1..) = output.read(&mut chunk).await {
            self.append(service, &chunk[..length]);
        }
    }

    pub fn read(&self, service: &str) -> String {
        self.services().get_mut(service).map(text).unwrap_or_default()
    }

    pub fn read_all(&self) -> BTreeMap<String, String> {
        self.services().iter_mut().map(|(service, buffer)| (service.to_string(), text(buffer))).collect()
    }

    fn services(&self) -> MutexGuard<'_, BTreeMap<&'static str, VecDeque<u8>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Libraries stay out: at some levels they print requests, and those hold secrets.
fn own_events() -> Targets {
    Targets::new().with_target("cairn", Level::INFO)
}

fn text(buffer: &mut VecDeque<u8>) -> String {
    String::from_utf8_lossy(buffer.make_contiguous()).into_owned()
}

struct AgentLog(Logs);

impl Write for AgentLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.append("agent", bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_noisy_service_keeps_its_end_and_pushes_no_other_out() {
        let logs = Logs::default();
        logs.append("quiet", b"hello");
        logs.append("noisy", &vec![b'a'; 3 * BYTES_PER_SERVICE]);
        logs.append("noisy", b"end");
        assert_eq!(logs.read("noisy").len(), BYTES_PER_SERVICE);
        assert!(logs.read("noisy").ends_with("aend"));
        assert_eq!(logs.read("quiet"), "hello");
    }
}
