//! `cairn evidence azure`, `gcp` and `nitro`: what vouches for a cloud's virtual TPM, and a quote from it.

use std::path::PathBuf;

use anyhow::Result;
use cairn_attest::cloud::{azure, gcp, nitro};
use cairn_attest::tpm::Key;
use cairn_attest::{Bank, refuse};
use clap::{ArgGroup, Args};
use serde_json::{Value, json};

use super::input::{self, HexBytes};
use super::quote::Checks;
use super::trust::{self, read_certificates, read_collateral};
use crate::context::Context;

#[derive(Args)]
#[command(group(ArgGroup::new("hardware").required(true).args(["cert", "td_quote"])))]
pub struct Azure {
    /// The paravisor's report, from NV index 0x01400001
    report: PathBuf,
    /// On SEV-SNP: the VCEK, in PEM or DER
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// On SEV-SNP: AMD's revocation list
    #[arg(long, value_name = "FILE", conflicts_with = "td_quote")]
    crl: Vec<PathBuf>,
    /// On TDX: the quote over that report
    #[arg(long, value_name = "FILE", requires = "collateral")]
    td_quote: Option<PathBuf>,
    /// On TDX: a folder as for `cairn evidence tdx`
    #[arg(long, value_name = "DIR", conflicts_with = "cert")]
    collateral: Option<PathBuf>,
    /// Microsoft's certificate for the attestation key, and then its intermediates
    #[arg(long, value_name = "FILE")]
    ak_cert: Vec<PathBuf>,
    /// What the claim user-data must be; zeros fill it to 64 bytes
    #[arg(long, value_name = "HEX")]
    user_data: Option<HexBytes>,
    #[command(flatten)]
    tpm: FreshQuote,
    #[command(flatten)]
    trust: trust::Arguments,
}

#[derive(Args)]
pub struct Gcp {
    /// The attestation key's certificate, in PEM or DER
    cert: PathBuf,
    /// Its intermediates
    #[arg(long, value_name = "FILE")]
    chain: Vec<PathBuf>,
    /// An issuer's revocation list
    #[arg(long, value_name = "FILE")]
    crl: Vec<PathBuf>,
    #[command(flatten)]
    tpm: FreshQuote,
    #[command(flatten)]
    trust: trust::Arguments,
}

#[derive(Args)]
pub struct Nitro {
    /// The attestation document, in CBOR
    document: PathBuf,
    /// The nonce that the document must include, and so must a quote
    #[arg(long, value_name = "HEX")]
    nonce: Option<HexBytes>,
    #[command(flatten)]
    tpm: TpmQuote,
    #[command(flatten)]
    trust: trust::Arguments,
}

/// For evidence that has no nonce of its own.
#[derive(Args)]
struct FreshQuote {
    /// The data that the TPM's quote must include
    #[arg(long, value_name = "HEX", requires = "quote")]
    nonce: Option<HexBytes>,
    #[command(flatten)]
    tpm: TpmQuote,
}

#[derive(Args)]
struct TpmQuote {
    /// A TPMS_ATTEST that the attestation key must have signed
    #[arg(long, value_name = "FILE", requires = "signature")]
    quote: Option<PathBuf>,
    #[command(flatten)]
    checks: Checks,
}

impl Azure {
    pub fn run(&self, context: &Context) -> Result<Value> {
        let (report, trust) = (input::binary(&self.report)?, self.trust.load()?);
        let (vcek, ak_chain) = (read_certificates(&self.cert, &self.crl)?, read_certificates(&self.ak_cert, &[])?);
        let quote = self.td_quote.as_deref().map(input::binary).transpose()?;
        let collateral = self.collateral.as_deref().map(read_collateral).transpose()?;
        let support = match (&quote, &collateral) {
            (Some(quote), Some(collateral)) => azure::Support::Tdx { quote, collateral },
            _ => azure::Support::Snp(&vcek),
        };
        let verified =
            trust.judge(context, |policy| azure::verify(&report, support, policy, &trust.roots, trust.now))?;
        input::check_padded("claim user-data", verified.user_data, self.user_data.as_ref())?;

        let mut value = json!(verified);
        if !self.ak_cert.is_empty() {
            value["ak_certificate"] = verified.check_certificate(&ak_chain, &trust.roots, trust.now)?.into();
        }
        value["quote"] = self.tpm.verify(&verified.claimed_key, context)?;
        if let Err(doubt) = verified.attestation_key() {
            context.output.note(format_args!("warning: {doubt}"));
        }
        Ok(value)
    }
}

impl Gcp {
    pub fn run(&self, context: &Context) -> Result<Value> {
        let certificates = read_certificates([&self.cert].into_iter().chain(&self.chain), &self.crl)?;
        let trust = self.trust.load()?;
        let verified =
            trust.judge(context, |policy| gcp::verify(&certificates, &policy.gcp, &trust.roots, trust.now))?;
        let mut value = json!(verified);
        value["quote"] = self.tpm.verify(&verified.attestation_key, context)?;
        Ok(value)
    }
}

impl Nitro {
    pub fn run(&self, context: &Context) -> Result<Value> {
        let (bytes, trust) = (input::binary(&self.document)?, self.trust.load()?);
        let verified = trust.judge(context, |policy| nitro::verify(&bytes, &policy.nitro, &trust.roots, trust.now))?;
        let document = &verified.document;
        input::check_nonce("the document", document.nonce.as_deref().unwrap_or_default(), self.nonce.as_ref())?;
        let pcrs = json!({ Bank::Sha384.name(): document.pcrs });
        let mut quote = Value::Null;
        if let Some(path) = &self.tpm.quote {
            // Guests other than Cairn's name their keys in other forms.
            let named = match document.public_key.as_deref().unwrap_or_default() {
                point @ [4, ..] if point.len() == 65 => Some(Key::P256 { point: point.to_vec() }),
                other => Key::parse(other).ok(),
            };
            let Some(key) = named else {
                refuse!(MalformedEvidence, "the document names no key that could sign a quote")
            };
            let signed = document.pcrs.iter().map(|(index, value)| (*index, value.0.to_vec())).collect();
            quote = self.tpm.checks.verify(
                path,
                &key,
                self.nonce.as_ref(),
                Some([(Bank::Sha384, signed)].into()),
                context,
            )?;
        }
        Ok(json!({
            "module_id": document.module_id,
            "instance_id": verified.instance_id,
            "machine": verified.machine,
            "ours": verified.ours,
            "timestamp_ms": document.timestamp_ms,
            "pcrs": pcrs,
            "public_key": document.public_key.as_ref().map(hex::encode),
            "user_data": document.user_data.as_ref().map(hex::encode),
            "nonce": document.nonce.as_ref().map(hex::encode),
            "quote": quote,
        }))
    }
}

impl FreshQuote {
    /// Null if no quote was given.
    fn verify(&self, key: &Key, context: &Context) -> Result<Value> {
        let TpmQuote { quote, checks } = &self.tpm;
        quote.as_deref().map_or(Ok(Value::Null), |quote| checks.verify(quote, key, self.nonce.as_ref(), None, context))
    }
}
