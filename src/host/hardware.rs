//! All that measures and attests on this machine: a TPM, the registers of TDX, and the processor's reports.
//!
//! Every method but the accessors blocks.

use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use cairn_model::{AgentEvent, Assurance, Cloud, Digest, Identity, Platform, Processor};
use cairn_os::tasks::lock;

use super::guest::{self, KernelFiles, Report, Rtmr, Tsm};
use super::tpm::{Measured, Quoted, Tpm};

#[derive(Clone)]
pub struct Hardware {
    platform: Platform,
    processor: Option<Processor>,
    tpm: Option<Tpm>,
    rtmr: Option<Arc<Rtmr>>,
    /// Held to measure and to prove, so that all parts of one proof show the same events.
    turn: Arc<Mutex<Option<Tsm>>>,
}

pub struct Devices<'a> {
    pub tcti: &'a str,
    /// A machine without this file has no TPM that measured its boot.
    pub firmware_log: &'a Path,
    pub kernel: Arc<dyn KernelFiles>,
}

/// What the hardware signs about one value. Each platform fills its own parts.
#[derive(Default)]
pub struct Proof {
    pub events: Vec<AgentEvent>,
    pub quoted: Option<Quoted>,
    pub snp: Report,
    pub tdx_quote: Vec<u8>,
    pub ccel: Vec<u8>,
    pub paravisor_report: Vec<u8>,
    pub nitro_document: Vec<u8>,
}

impl Hardware {
    /// Resumes the agent's log in `run_dir`. A device that the platform must have, and that is missing, is an error.
    pub fn open(devices: Devices, cloud: Option<Cloud>, run_dir: &Path) -> Result<Self> {
        let Devices { tcti, firmware_log, kernel } = devices;
        // Not by the cloud's name, which the host chooses. Azure's paravisor hides both technologies from its guest.
        let processor = guest::processor(&*kernel)?;
        let mut tsm = processor.map(|processor| Tsm::open(kernel.clone(), processor)).transpose()?;
        let is_tdx = processor == Some(Processor::Tdx);
        let rtmr = is_tdx.then(|| Rtmr::open(kernel, run_dir).map(Arc::new)).transpose()?;
        let platform = match cloud {
            _ if tsm.as_ref().is_some_and(|tsm| tsm.has_svsm) => Platform::Svsm,
            Some(Cloud::Aws) => Platform::Aws,
            Some(Cloud::Gcp) => Platform::Gcp,
            _ if is_tdx => Platform::Tdx,
            Some(Cloud::Azure) => Platform::Azure,
            None => Platform::Tpm,
        };
        // A TPM beside the registers of TDX is extended too, or it would go on showing an unprovisioned node.
        let has_tpm = platform != Platform::Tdx || firmware_log.try_exists()?;
        let tpm = has_tpm.then(|| Tpm::open(platform, tcti, firmware_log, run_dir)).transpose()?;
        if let Some((tpm, rtmr)) = tpm.as_ref().zip(rtmr.as_ref()) {
            tpm.events().into_iter().try_for_each(|event| rtmr.measure(event))?;
        }
        if let Some((tpm, tsm)) = tpm.as_ref().zip(tsm.as_mut()).filter(|_| platform == Platform::Svsm) {
            ensure!(
                tsm.report(&[0; 64])?.manifest == tpm.public_keys().endorsement_key,
                "the machine's TPM is not the one in its SVSM; give the VM no other, and a kernel with tpm_svsm"
            );
        }
        Ok(Self { platform, processor, tpm, rtmr, turn: Arc::new(Mutex::new(tsm)) })
    }

    pub fn platform(&self) -> Platform {
        self.platform
    }

    /// Whether a quote is all of its evidence.
    pub fn is_tpm_alone(&self) -> bool {
        self.platform == Platform::Tpm && self.processor.is_none()
    }

    pub fn tpm(&self) -> Option<&Tpm> {
        self.tpm.as_ref()
    }

    /// The TPM, if a node's assurance rests on it. The host of a TDX guest could read what is sealed to any other.
    pub fn tpm_for_seal(&self, assurance: Assurance) -> Option<&Tpm> {
        self.tpm().filter(|_| assurance == Assurance::Tpm || self.rtmr.is_none())
    }

    /// The agent's log.
    pub fn events(&self) -> Vec<AgentEvent> {
        self.tpm().map(Tpm::events).or_else(|| self.rtmr.as_deref().map(Rtmr::events)).unwrap_or_default()
    }

    /// Repeating it with the same bytes changes nothing.
    pub fn measure_configuration(&self, configuration: &[u8]) -> Result<()> {
        self.measure(AgentEvent::Configuration(configuration.to_vec())).context("cannot measure the configuration")
    }

    /// Ends the node's unprovisioned state until the next boot. Repeating it with the same identity changes nothing.
    pub fn measure_identity(&self, identity: Identity) -> Result<Measured> {
        self.measure(AgentEvent::Identity(identity)).context("cannot measure the identity")?;
        Ok(Measured(identity))
    }

    /// TPMs sign `value`, and processors `report_data`. Neither must ever be a peer's choice.
    pub fn prove(&self, value: Digest, report_data: &[u8; 64]) -> Result<Proof> {
        let mut tsm = lock(&self.turn);
        let mut proof = Proof { events: self.events(), ..Proof::default() };
        if let Some(report) = tsm.as_mut().map(|tsm| tsm.report(report_data)).transpose()? {
            match &self.rtmr {
                Some(rtmr) => (proof.tdx_quote, proof.ccel) = (report.bytes, rtmr.ccel.clone()),
                None => proof.snp = report,
            }
        }
        let Some(tpm) = self.tpm().filter(|_| self.platform != Platform::Tdx) else { return Ok(proof) };
        match self.platform {
            Platform::Aws => proof.nitro_document = tpm.nitro_document(value)?,
            Platform::Azure => proof.paravisor_report = tpm.paravisor_report(report_data)?,
            Platform::Tpm | Platform::Gcp | Platform::Svsm | Platform::Tdx => {}
        }
        Ok(Proof { quoted: Some(tpm.quote(value)?), ..proof })
    }

    fn measure(&self, event: AgentEvent) -> Result<()> {
        let _held = lock(&self.turn);
        self.tpm().map_or(Ok(()), |tpm| tpm.measure(event.clone()))?;
        self.rtmr.as_ref().map_or(Ok(()), |rtmr| rtmr.measure(event))
    }
}
