//! The node's TPM: its keys, its quotes, the sealed disk key, and the agent's measurements.
//!
//! Every method blocks. Each command sequence opens the TPM anew and unloads what it loaded,
//! so nothing leaks even without a resource manager.

mod clouds;
mod counter;
mod keys;
mod nv;
mod pcrs;
mod seal;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context as _, Result};
use cairn_model::{AgentEvent, Digest, Identity, Platform};
use cairn_os::files;
use cairn_os::tasks::lock;
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::{Context, TctiNameConf};

use super::agent_log::AgentLog;
pub use super::agent_log::RegisterMismatch;
use keys::Keys;
pub use keys::PublicKeys;

const LOG_FILE: &str = "agent-events";
/// Ten times the largest log seen on a cloud.
const MAX_FIRMWARE_LOG: usize = 512 * 1024;
/// PCRs rarely move after boot, so one that keeps moving is a fault.
const QUOTE_ATTEMPTS: usize = 5;

#[derive(Clone)]
pub struct Tpm(Arc<Shared>);

struct Shared {
    /// Locked for the length of a command sequence.
    device: Mutex<TctiNameConf>,
    tcti: String,
    keys: Keys,
    firmware_log: Vec<u8>,
    /// Changes only while `device` is locked.
    log: AgentLog,
}

/// Proof that the identity is in every register and bank. Only `Hardware::measure_identity` makes one.
#[derive(Clone, Debug)]
pub struct Measured(pub(super) Identity);

/// A signed statement of the PCRs, with the firmware's log.
#[derive(Default)]
pub struct Quoted {
    /// A TPMS_ATTEST.
    pub attest: Vec<u8>,
    /// A TPMT_SIGNATURE.
    pub signature: Vec<u8>,
    pub pcrs: BTreeMap<u8, Digest>,
    pub firmware_log: Vec<u8>,
}

impl Tpm {
    /// Opens the TPM and resumes the agent's log in `run_dir`, finishing an extend that a crash interrupted.
    /// Fails with [`RegisterMismatch`] if the log cannot explain the register.
    /// The attestation key is the one that `platform` vouches for.
    pub(super) fn open(platform: Platform, tcti: &str, firmware_log: &Path, run_dir: &Path) -> Result<Self> {
        let device: TctiNameConf = tcti.parse().with_context(|| format!("{tcti:?} does not name a TPM"))?;
        let mut context = Context::new(device.clone()).with_context(|| format!("cannot open the TPM at {tcti}"))?;
        let log = AgentLog::load(&run_dir.join(LOG_FILE))?;
        log.settle(&mut context)?;
        let keys = Keys::prepare(&mut context, platform)?;
        let firmware_log = files::read(firmware_log, MAX_FIRMWARE_LOG)?;
        Ok(Self(Arc::new(Shared { device: Mutex::new(device), tcti: tcti.into(), keys, firmware_log, log })))
    }

    /// The agent's log. This does not wait for the TPM.
    pub fn events(&self) -> Vec<AgentEvent> {
        self.0.log.events()
    }

    pub fn firmware_log(&self) -> &[u8] {
        &self.0.firmware_log
    }

    pub fn public_keys(&self) -> &PublicKeys {
        &self.0.keys.public
    }

    pub(super) fn measure(&self, event: AgentEvent) -> Result<()> {
        self.sequence(|context| self.0.log.measure(context, event))
    }

    fn sequence<T>(&self, commands: impl FnOnce(&mut Context) -> Result<T>) -> Result<T> {
        let device = lock(&self.0.device);
        let mut context = Context::new(device.clone()).context("cannot open the TPM")?;
        commands(&mut context)
    }
}

impl Measured {
    pub fn identity(&self) -> Identity {
        self.0
    }
}

fn with_password<T>(context: &mut Context, command: impl FnOnce(&mut Context) -> T) -> T {
    context.execute_with_session(Some(AuthSession::Password), command)
}
