//! `cairn evidence quote`: a TPM quote against a key, PCR values and a log.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cairn_attest::tpm::{AnyQuote, Key};
use cairn_attest::{Bank, Banks, EventLog, Refusal, refusal, refuse};
use cairn_model::Invalid;
use clap::Args;
use serde_json::{Value, json};

use super::hex_banks;
use super::input::{self, HexBytes};
use crate::context::Context;

#[derive(Args)]
pub struct Arguments {
    /// The TPMS_ATTEST, as `tpm2_quote --message` writes it
    #[arg(requires = "signature")]
    quote: PathBuf,
    /// The attestation key: a public key or certificate in PEM or DER, or the TPM's public area
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The data that the quote must include
    #[arg(long, value_name = "HEX")]
    nonce: Option<HexBytes>,
    #[command(flatten)]
    checks: Checks,
}

/// What goes with an argument named `quote`.
#[derive(Args)]
pub struct Checks {
    /// The quote's TPMT_SIGNATURE
    #[arg(long, value_name = "FILE", requires = "quote")]
    signature: Option<PathBuf>,
    /// The quoted values, as JSON: {"sha256": {"0": "HEX"}}
    #[arg(long, value_name = "FILE", requires = "quote")]
    pcrs: Option<PathBuf>,
    /// A firmware log that must replay to the quoted values
    #[arg(long, value_name = "FILE", requires = "quote")]
    eventlog: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, context: &Context) -> Result<Value> {
    let key = input::pem_or_der(&arguments.key, Key::parse)?;
    arguments.checks.verify(&arguments.quote, &key, arguments.nonce.as_ref(), None, context)
}

impl Checks {
    /// `known` has PCR values from other evidence, which the quote must show too.
    pub fn verify(
        &self,
        quote: &Path,
        key: &Key,
        nonce: Option<&HexBytes>,
        known: Option<Banks>,
        context: &Context,
    ) -> Result<Value> {
        let attest = input::binary(quote)?;
        let signature = self.signature.as_deref().map(input::binary).transpose()?.unwrap_or_default();
        let claimed = self.pcrs.as_deref().map(|path| input::parsed(path, parse_pcrs)).transpose()?;
        let log = self.eventlog.as_deref().map(input::binary).transpose()?;

        let quote = AnyQuote::verify(key, &attest, &signature)?;
        input::check_nonce("the quote", quote.value, nonce)?;
        let known = known.map(|known| quote.pcrs(&known)).transpose()?;
        let log = log.as_deref().map(EventLog::parse_any_format).transpose()?;
        let pcrs = match (claimed.or(known), &log) {
            (Some(claimed), _) => Some(quote.pcrs(&claimed)?),
            (None, Some(log)) => Some(quote.pcrs(&log.predict()).map_err(|cause| {
                refusal!(LogMismatch, "the log alone does not explain the quote: {cause}; give the values with --pcrs")
            })?),
            (None, None) => None,
        };
        let unlogged = log.as_ref().zip(pcrs.as_ref()).map(|(log, pcrs)| check_log(log, pcrs)).transpose()?;

        if quote.hash == Bank::Sha1 || quote.selections.iter().any(|(bank, _)| *bank == Bank::Sha1) {
            context.output.note("warning: this quote rests on SHA-1, which is broken; it could not admit a node");
        }
        Ok(json!({
            "nonce": hex::encode(quote.value),
            "signature_hash": quote.hash,
            "pcr_selection": quote.selections.iter().cloned().collect::<BTreeMap<_, _>>(),
            "pcr_digest": hex::encode(quote.pcr_digest),
            "pcrs": pcrs.as_ref().map(hex_banks),
            "extended_but_not_in_log": unlogged,
        }))
    }
}

/// Returns the PCRs that were extended with no record in the log.
fn check_log(log: &EventLog, quoted: &Banks) -> Result<Vec<String>, Refusal> {
    if !quoted.keys().any(|bank| log.banks().contains(bank)) {
        refuse!(LogMismatch, "the log has no digests for the banks that the quote covers");
    }
    let names = |pcrs: Vec<(Bank, u32)>| pcrs.iter().map(|(bank, pcr)| format!("{}:{pcr}", bank.name())).collect();
    let comparison = log.compare(quoted);
    let differing: Vec<String> = names(comparison.differing);
    if !differing.is_empty() {
        refuse!(LogMismatch, "the log does not replay to the quoted value of PCR {}", differing.join(", "));
    }
    Ok(names(comparison.unlogged))
}

fn parse_pcrs(bytes: &[u8]) -> Result<Banks, Invalid> {
    let written: BTreeMap<Bank, BTreeMap<u32, String>> = serde_json::from_str(&input::json_object(bytes)?)
        .map_err(|cause| Invalid(format!(r#"{cause}; write PCR values as {{"sha256": {{"0": "HEX"}}}}"#)))?;
    let mut banks = Banks::new();
    for (bank, pcrs) in written {
        for (pcr, value) in pcrs {
            let Some(HexBytes(value)) = value.parse().ok().filter(|value: &HexBytes| value.0.len() == bank.size())
            else {
                return Err(Invalid(format!("{}.{pcr} must be {} hexadecimal digits", bank.name(), 2 * bank.size())));
            };
            banks.entry(bank).or_default().insert(pcr, value);
        }
    }
    Ok(banks)
}
