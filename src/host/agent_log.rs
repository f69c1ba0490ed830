//! The agent's log. An event is written down before it is extended, so a crash loses neither.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, bail, ensure};
use cairn_model::AgentEvent;
use cairn_os::files;
use cairn_os::tasks::lock;

/// Above the limit of a valid configuration, since it is measured before it is parsed.
const MAX_EVENT: usize = 64 * 1024;
/// Two events, each a line of hex.
const MAX_FILE: usize = 2 * (2 * MAX_EVENT + 1);

/// The register holds something that the agent's log cannot explain. Only a reboot resets it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the register does not match the agent's log: {0}; the node must reboot")]
pub struct RegisterMismatch(String);

/// Where the events are extended.
pub trait Register {
    /// How it differs from the replay of these events, if it does.
    fn difference(&mut self, events: &[AgentEvent]) -> Result<Option<String>>;
    fn extend(&mut self, event: &AgentEvent) -> Result<()>;
}

pub struct AgentLog {
    path: PathBuf,
    events: Mutex<Vec<AgentEvent>>,
}

impl AgentLog {
    pub fn load(path: &Path) -> Result<Self> {
        let saved = files::read_optional(path, MAX_FILE)?.unwrap_or_default();
        let decode = |line| AgentEvent::decode(&hex::decode(line).ok()?).ok();
        let events: Option<Vec<_>> = String::from_utf8_lossy(&saved).lines().map(decode).collect();
        let events = events.ok_or_else(|| RegisterMismatch(format!("{} is damaged", path.display())))?;
        Ok(Self { path: path.into(), events: Mutex::new(events) })
    }

    pub fn events(&self) -> Vec<AgentEvent> {
        lock(&self.events).clone()
    }

    /// Repeating it with the same event changes nothing.
    pub fn measure(&self, register: &mut impl Register, event: AgentEvent) -> Result<()> {
        // An earlier extend may have failed, and only the last event can be pending.
        self.settle(register)?;
        self.record(event)?;
        self.settle(register)
    }

    fn record(&self, event: AgentEvent) -> Result<()> {
        let mut events = self.events();
        match (&event, events.as_slice()) {
            _ if events.contains(&event) => return Ok(()),
            (AgentEvent::Configuration(_), []) | (AgentEvent::Identity(_), [_]) => {}
            (AgentEvent::Configuration(_), _) => bail!("this boot already measured another configuration"),
            (AgentEvent::Identity(_), []) => bail!("the configuration must be measured first"),
            (AgentEvent::Identity(_), _) => bail!("this boot already measured another identity"),
        }
        ensure!(event.encode().len() <= MAX_EVENT, "it is over the limit of {MAX_EVENT} bytes");
        events.push(event);
        let lines: String = events.iter().map(|event| hex::encode(event.encode()) + "\n").collect();
        files::write(&self.path, lines, files::PUBLIC)?;
        *lock(&self.events) = events;
        Ok(())
    }

    /// Returns only once the register equals the log's replay.
    pub fn settle(&self, register: &mut impl Register) -> Result<()> {
        let events = self.events();
        let mut difference = register.difference(&events)?;
        if let (Some(_), Some((pending, before))) = (&difference, events.split_last())
            && register.difference(before)?.is_none()
        {
            register.extend(pending)?;
            difference = register.difference(&events)?;
        }
        difference.map_or(Ok(()), |difference| Err(RegisterMismatch(difference).into()))
    }
}
