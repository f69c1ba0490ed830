//! `cairn evidence snp` and `tdx`: what a processor signed about a guest.

use std::path::PathBuf;

use anyhow::Result;
use cairn_attest::{EventLog, snp, tdx};
use clap::Args;
use serde_json::{Value, json};

use super::input::{self, HexBytes};
use super::trust::{self, read_certificates, read_collateral};
use crate::context::Context;

#[derive(Args)]
pub struct Snp {
    /// The attestation report, of 1184 bytes
    report: PathBuf,
    /// The VCEK or VLEK, in PEM or DER
    #[arg(long, value_name = "FILE")]
    cert: PathBuf,
    /// AMD's revocation list
    #[arg(long, value_name = "FILE")]
    crl: Vec<PathBuf>,
    /// What the report data must be; zeros fill it to 64 bytes
    #[arg(long, value_name = "HEX")]
    report_data: Option<HexBytes>,
    #[command(flatten)]
    trust: trust::Arguments,
}

#[derive(Args)]
pub struct Tdx {
    /// The quote, of version 4 or 5
    quote: PathBuf,
    /// A folder with tcb-info.json, qe-identity.json, tcb-signing-chain.pem, pck-crl.der and root-ca-crl.der
    #[arg(long, value_name = "DIR")]
    collateral: PathBuf,
    /// An event log that must replay to the RTMRs
    #[arg(long, value_name = "FILE", alias = "eventlog")]
    ccel: Option<PathBuf>,
    /// What the report data must be; zeros fill it to 64 bytes
    #[arg(long, value_name = "HEX")]
    report_data: Option<HexBytes>,
    #[command(flatten)]
    trust: trust::Arguments,
}

impl Snp {
    pub fn run(&self, context: &Context) -> Result<Value> {
        let (report, trust) = (input::binary(&self.report)?, self.trust.load()?);
        let certificates = read_certificates([&self.cert], &self.crl)?;
        let verified =
            trust.judge(context, |policy| snp::verify(&report, &certificates, &policy.snp, &trust.roots, trust.now))?;
        input::check_padded("report data", Some(verified.report.report_data), self.report_data.as_ref())?;
        Ok(json!(verified))
    }
}

impl Tdx {
    pub fn run(&self, context: &Context) -> Result<Value> {
        let (quote, trust) = (input::binary(&self.quote)?, self.trust.load()?);
        let collateral = read_collateral(&self.collateral)?;
        let ccel = self.ccel.as_deref().map(input::binary).transpose()?;
        let verified =
            trust.judge(context, |policy| tdx::verify(&quote, &collateral, &policy.tdx, &trust.roots, trust.now))?;
        input::check_padded("report data", Some(verified.report.report_data), self.report_data.as_ref())?;
        if let Some(ccel) = &ccel {
            verified.check_log(&EventLog::parse(ccel)?)?;
        }
        let mut value = json!(verified);
        value["ccel_checked"] = ccel.is_some().into();
        Ok(value)
    }
}
