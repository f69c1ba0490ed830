//! RTMR 3, which takes the agent's events in a TDX guest.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cairn_model::AgentEvent;
use ring::digest::{SHA384, digest};

use super::KernelFiles;
use crate::agent_log::{AgentLog, Register};

const REGISTER: &str = "/sys/devices/virtual/misc/tdx_guest/measurements/rtmr3:sha384";
const CCEL: &str = "/sys/firmware/acpi/tables/data/CCEL";
const LOG_FILE: &str = "agent-events-rtmr";
/// The last event may end in bytes that look like the padding.
const KEPT_PADDING: usize = 4096;
const MAX_CCEL_BYTES: usize = 256 * 1024;

pub struct Rtmr {
    files: Arc<dyn KernelFiles>,
    log: AgentLog,
    pub ccel: Vec<u8>,
}

impl Rtmr {
    /// Resumes the log in `run_dir`, finishing an extend that a crash interrupted.
    pub fn open(files: Arc<dyn KernelFiles>, run_dir: &Path) -> Result<Self> {
        // Otherwise whoever took the node over could later extend it, and pass for unprovisioned.
        ensure!(
            files.exists(REGISTER.as_ref())?,
            "this is a TDX guest, and its kernel cannot extend RTMR 3; boot an image with the kernel for TDX"
        );
        let mut ccel = files.read(CCEL.as_ref()).context("cannot read the firmware's log, the CCEL")?;
        let padding = ccel.iter().rev().take_while(|byte| Some(*byte) == ccel.last()).count();
        ccel.truncate(ccel.len() - padding.saturating_sub(KEPT_PADDING));
        ensure!(ccel.len() <= MAX_CCEL_BYTES, "the CCEL is over the limit of {MAX_CCEL_BYTES} bytes");
        let rtmr = Self { files, log: AgentLog::load(&run_dir.join(LOG_FILE))?, ccel };
        rtmr.log.settle(&mut &*rtmr.files)?;
        Ok(rtmr)
    }

    pub fn measure(&self, event: AgentEvent) -> Result<()> {
        self.log.measure(&mut &*self.files, event)
    }

    pub fn events(&self) -> Vec<AgentEvent> {
        self.log.events()
    }
}

impl Register for &dyn KernelFiles {
    fn difference(&mut self, events: &[AgentEvent]) -> Result<Option<String>> {
        let held = hex::encode(self.read(REGISTER.as_ref()).context("cannot read RTMR 3")?);
        let replayed = hex::encode(AgentEvent::replay_with(&SHA384, events));
        Ok((held != replayed).then(|| format!("RTMR 3 is {held}, and the log gives {replayed}")))
    }

    fn extend(&mut self, event: &AgentEvent) -> Result<()> {
        self.write(REGISTER.as_ref(), digest(&SHA384, &event.encode()).as_ref()).context("cannot extend RTMR 3")
    }
}
