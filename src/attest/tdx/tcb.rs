//! Finds the status that Intel gives to a platform, its TDX module and its quoting enclave.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Platform, Quote, Report};
use crate::reader::Reader;
use crate::{Bytes, Measurement, Refusal, refusal, refuse};

/// Under Intel's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TcbStatus {
    /// No advisory applies.
    UpToDate,
    /// Software must mitigate an advisory.
    #[serde(rename = "SWHardeningNeeded")]
    SwHardeningNeeded,
    /// The platform's settings must change.
    ConfigurationNeeded,
    /// Both of those.
    #[serde(rename = "ConfigurationAndSWHardeningNeeded")]
    ConfigurationAndSwHardeningNeeded,
    /// The firmware or microcode has an update that closes a hole.
    OutOfDate,
    /// It is out of date, and its settings must change too.
    OutOfDateConfigurationNeeded,
    /// Intel no longer vouches for it.
    Revoked,
}

/// The statuses that Intel's collateral gives to a quote's parts.
#[derive(Clone, Debug, Serialize)]
pub struct Assessment {
    /// The three below, taken together.
    pub tcb_status: TcbStatus,
    pub(crate) platform_status: TcbStatus,
    /// The first modules have no status of their own.
    pub(crate) tdx_module_status: Option<TcbStatus>,
    pub(crate) qe_status: TcbStatus,
    /// Intel's advisories that apply to any part.
    pub advisory_ids: BTreeSet<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TcbInfo {
    fmspc: Bytes<6>,
    pce_id: Bytes<2>,
    tdx_module: Module,
    #[serde(default)]
    tdx_module_identities: Vec<Module>,
    tcb_levels: Vec<Level<PlatformTcb>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct EnclaveIdentity {
    miscselect: Bytes<4>,
    miscselect_mask: Bytes<4>,
    attributes: Bytes<16>,
    attributes_mask: Bytes<16>,
    mrsigner: Bytes<32>,
    isvprodid: u16,
    tcb_levels: Vec<Level<SoftwareTcb>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Module {
    id: Option<String>,
    mrsigner: Measurement,
    attributes: Bytes<8>,
    attributes_mask: Bytes<8>,
    #[serde(default)]
    tcb_levels: Vec<Level<SoftwareTcb>>,
}

/// Intel lists the newest first, and the first that is reached counts.
#[derive(Deserialize)]
struct Level<T> {
    tcb: T,
    #[serde(rename = "tcbStatus")]
    status: TcbStatus,
    #[serde(default, rename = "advisoryIDs")]
    advisories: Vec<String>,
}

#[derive(Deserialize)]
struct PlatformTcb {
    sgxtcbcomponents: [Component; 16],
    pcesvn: u16,
    tdxtcbcomponents: [Component; 16],
}

#[derive(Deserialize)]
struct Component {
    svn: u8,
}

#[derive(Deserialize)]
struct SoftwareTcb {
    isvsvn: u16,
}

impl Assessment {
    pub(super) fn new(
        info: &TcbInfo,
        qe: &EnclaveIdentity,
        platform: &Platform,
        quote: &Quote,
    ) -> Result<Self, Refusal> {
        let platform = info.platform_level(platform, &quote.report)?;
        let (module, enclave) = (info.module_level(&quote.report)?, qe.level(quote.enclave_report)?);
        let software = || module.into_iter().chain([enclave]);
        let advisories = software().flat_map(|level| &level.advisories).chain(&platform.advisories);
        Ok(Self {
            tcb_status: software().fold(platform.status, |status, level| status.with(level.status)),
            platform_status: platform.status,
            tdx_module_status: module.map(|level| level.status),
            qe_status: enclave.status,
            advisory_ids: advisories.cloned().collect(),
        })
    }
}

impl TcbInfo {
    fn platform_level(&self, platform: &Platform, report: &Report) -> Result<&Level<PlatformTcb>, Refusal> {
        if (self.fmspc, self.pce_id) != (platform.fmspc, platform.pce_id) {
            refuse!(
                MissingCollateral,
                "the collateral is for FMSPC {} and PCE {}; get that for the quote's FMSPC {} and PCE {}",
                self.fmspc,
                self.pce_id,
                platform.fmspc,
                platform.pce_id
            );
        }
        // The first two bytes are the module's level and version. A module with a version is judged apart.
        let svns = report.tee_tcb_svn.0;
        let skipped = if svns[1] == 0 { 0 } else { 2 };
        let reaches = |svns: &[u8], least: &[Component]| svns.iter().zip(least).all(|(svn, least)| *svn >= least.svn);
        let level = self.tcb_levels.iter().find(|Level { tcb, .. }| {
            reaches(&platform.components, &tcb.sgxtcbcomponents)
                && platform.pce_svn >= tcb.pcesvn
                && reaches(&svns[skipped..], &tcb.tdxtcbcomponents[skipped..])
        });
        level.ok_or_else(|| below_every_level("platform"))
    }

    fn module_level(&self, report: &Report) -> Result<Option<&Level<SoftwareTcb>>, Refusal> {
        let [svn, version, ..] = report.tee_tcb_svn.0;
        let id = format!("TDX_{version:02X}");
        let mut named = self.tdx_module_identities.iter().filter(|module| module.id.as_ref() == Some(&id));
        let Some(module) = (if version == 0 { Some(&self.tdx_module) } else { named.next() }) else {
            refuse!(MissingCollateral, "the collateral does not know the TDX module {id}");
        };
        if module.mrsigner != report.mr_signer_seam
            || masked(report.seam_attributes, module.attributes_mask) != module.attributes
        {
            refuse!(UnknownFirmware, "the TDX module's signer or attributes are not the ones that Intel lists");
        }
        (version != 0).then(|| software_level(&module.tcb_levels, svn.into(), "TDX module")).transpose()
    }
}

impl EnclaveIdentity {
    fn level(&self, enclave_report: &[u8]) -> Result<&Level<SoftwareTcb>, Refusal> {
        let report = Reader::new(enclave_report, "the quoting enclave's report");
        let miscselect = masked(report.at(16).bytes()?, self.miscselect_mask);
        let attributes = masked(report.at(48).bytes()?, self.attributes_mask);
        let mrsigner = report.at(128).bytes()?;
        let isvprodid = report.at(256).le16()?;
        let isvsvn = report.at(258).le16()?;
        if (miscselect, attributes, mrsigner, isvprodid)
            != (self.miscselect, self.attributes, self.mrsigner, self.isvprodid)
        {
            refuse!(
                UnknownFirmware,
                "the quote was not made by Intel's quoting enclave: its signer, product or attributes differ"
            );
        }
        software_level(&self.tcb_levels, isvsvn, "quoting enclave")
    }
}

fn software_level<'a>(levels: &'a [Level<SoftwareTcb>], svn: u16, of: &str) -> Result<&'a Level<SoftwareTcb>, Refusal> {
    levels.iter().find(|level| svn >= level.tcb.isvsvn).ok_or_else(|| below_every_level(of))
}

fn below_every_level(what: &str) -> Refusal {
    refusal!(OldTcb, "the {what}'s TCB is out of date: it is below every level that Intel lists (NoMatchingTcbLevel)")
}

fn masked<const N: usize>(value: Bytes<N>, mask: Bytes<N>) -> Bytes<N> {
    Bytes(std::array::from_fn(|i| value.0[i] & mask.0[i]))
}

impl TcbStatus {
    /// A status that needs all that either needs.
    fn with(self, other: Self) -> Self {
        let either = |statuses: &[Self]| statuses.contains(&self) || statuses.contains(&other);
        let both_kinds = Self::ConfigurationAndSwHardeningNeeded;
        let outdated = either(&[Self::OutOfDate, Self::OutOfDateConfigurationNeeded]);
        let configure = either(&[Self::ConfigurationNeeded, both_kinds, Self::OutOfDateConfigurationNeeded]);
        let harden = either(&[Self::SwHardeningNeeded, both_kinds]);
        match (outdated, configure, harden) {
            _ if either(&[Self::Revoked]) => Self::Revoked,
            (true, true, _) => Self::OutOfDateConfigurationNeeded,
            (true, false, _) => Self::OutOfDate,
            (false, true, true) => both_kinds,
            (false, true, false) => Self::ConfigurationNeeded,
            (false, false, true) => Self::SwHardeningNeeded,
            (false, false, false) => Self::UpToDate,
        }
    }
}

impl fmt::Display for TcbStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
