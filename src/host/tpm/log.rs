//! The agent's log. An event is written down before it is extended, so a crash loses neither.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, bail, ensure};
use tss_esapi::Context;

use super::{lock, pcrs};
use crate::host::files;
use crate::model::AgentEvent;

const FILE_NAME: &str = "agent-events";
/// Above the limit of a valid configuration, since it is measured before it is parsed.
const MAX_EVENT: usize = 64 * 1024;
/// Two events, each a line of hex.
const MAX_FILE: usize = 2 * (2 * MAX_EVENT + 1);

/// The register holds something that the agent's log cannot explain. Only a reboot resets it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("PCR {pcr} does not match the agent's log ({0}); the node must reboot", pcr = AgentEvent::PCR)]
pub struct RegisterMismatch(String);

pub struct AgentLog {
    path: PathBuf,
    events: Mutex<Vec<AgentEvent>>,
}

impl AgentLog {
    pub fn load(run_dir: &Path) -> Result<Self> {
        let path = run_dir.join(FILE_NAME);
        let saved = files::read_optional(&path, MAX_FILE)?.unwrap_or_default();
        let decode = |line| AgentEvent::decode(&hex::decode(line).ok()?).ok();
        let events: Option<Vec<_>> = String::from_utf8_lossy(&saved).lines().map(decode).collect();
        let events = events.ok_or_else(|| RegisterMismatch(format!("{} is damaged", path.display())))?;
        Ok(Self { path, events: Mutex::new(events) })
    }

    pub fn events(&self) -> Vec<AgentEvent> {
        lock(&self.events).clone()
    }

    /// Appends an event that the log does not have yet. [`Self::settle`] then extends it.
    pub fn record(&self, event: AgentEvent) -> Result<()> {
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

    /// Returns only once every bank of the register equals the log's replay.
    pub fn settle(&self, context: &mut Context) -> Result<()> {
        let events = self.events();
        let banks = pcrs::active_banks(context)?;
        let mut difference = first_difference(context, &banks, &events)?;
        if let (Some(_), Some((pending, before))) = (&difference, events.split_last())
            && first_difference(context, &banks, before)?.is_none()
        {
            pcrs::extend(context, &banks, &pending.encode())?;
            difference = first_difference(context, &banks, &events)?;
        }
        difference.map_or(Ok(()), |mismatch| Err(mismatch.into()))
    }
}

fn first_difference(
    context: &mut Context,
    banks: &[pcrs::Bank],
    events: &[AgentEvent],
) -> Result<Option<RegisterMismatch>> {
    for bank in banks {
        let (held, replayed) = (bank.read_register(context)?, bank.replay(events));
        if held != replayed {
            let (held, replayed) = (hex::encode(held), hex::encode(replayed));
            return Ok(Some(RegisterMismatch(format!("it is {held}, and the log gives {replayed}"))));
        }
    }
    Ok(None)
}
