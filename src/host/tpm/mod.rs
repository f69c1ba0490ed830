//! The node's TPM: its keys, its quotes, the sealed disk key, and the agent's measurements.
//!
//! Every method blocks. Each command sequence opens the TPM anew and unloads what it loaded,
//! so nothing leaks even without a resource manager.

mod azure;
mod counter;
mod keys;
mod nitro;
mod nv;
mod pcrs;
mod seal;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context as _, Result, bail};
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::{Context, TctiNameConf};
use zeroize::Zeroizing;

use super::agent_log::AgentLog;
pub use super::agent_log::RegisterMismatch;
use cairn_model::{AgentEvent, Digest, Identity, Platform};
use cairn_os::files;
use keys::Keys;

use super::lock;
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

/// Proof that the identity is in every register and bank. Only measuring it makes one.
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
    pub fn open(tcti: &str, firmware_log: &Path, run_dir: &Path) -> Result<Self> {
        Self::open_on(Platform::Tpm, tcti, firmware_log, run_dir)
    }

    /// Like [`Self::open`], with the attestation key that `platform` vouches for.
    pub(super) fn open_on(platform: Platform, tcti: &str, firmware_log: &Path, run_dir: &Path) -> Result<Self> {
        let device: TctiNameConf = tcti.parse().with_context(|| format!("{tcti:?} does not name a TPM"))?;
        let mut context = Context::new(device.clone()).with_context(|| format!("cannot open the TPM at {tcti}"))?;
        let log = AgentLog::load(&run_dir.join(LOG_FILE))?;
        log.settle(&mut context)?;
        let keys = Keys::prepare(&mut context, platform)?;
        let firmware_log = files::read(firmware_log, MAX_FIRMWARE_LOG)?;
        Ok(Self(Arc::new(Shared { device: Mutex::new(device), tcti: tcti.into(), keys, firmware_log, log })))
    }

    /// Measures the configuration. Repeating it with the same bytes changes nothing.
    pub fn measure_configuration(&self, configuration: &[u8]) -> Result<()> {
        self.measure(AgentEvent::Configuration(configuration.to_vec())).context("cannot measure the configuration")
    }

    /// Ends the node's unprovisioned state until the next boot. Repeating it with the same identity changes nothing.
    pub fn measure_identity(&self, identity: Identity) -> Result<Measured> {
        self.measure(AgentEvent::Identity(identity)).context("cannot measure the identity")?;
        Ok(Measured(identity))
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

    /// Opens a credential that was made for this TPM's endorsement key and attestation key.
    pub fn activate(&self, credential: &[u8], seed: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        self.sequence(|context| self.0.keys.activate(context, credential, seed))
            .context("cannot activate the verifier's credential")
    }

    /// Quotes PCRs 0 to 15. `value` must never be a peer's choice.
    pub fn quote(&self, value: Digest) -> Result<Quoted> {
        self.sequence(|context| {
            let key = self.0.keys.attestation_key.load(context)?;
            for _ in 0..QUOTE_ATTEMPTS {
                let pcrs = pcrs::read_quoted(context)?;
                if let Some((attest, signature)) = pcrs::quote(context, key, value, &pcrs)? {
                    let firmware_log = self.0.firmware_log.clone();
                    return Ok(Quoted { attest, signature, pcrs, firmware_log });
                }
            }
            bail!("the PCRs changed during each of {QUOTE_ATTEMPTS} attempts")
        })
        .context("cannot quote the PCRs")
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
