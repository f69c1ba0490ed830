//! Evidence that a vendor's roots vouch for: what a processor signed about a guest (`cairn evidence snp` and `tdx`),
//! and what vouches for a cloud's virtual TPM, with a quote from it (`azure`, `gcp` and `nitro`).

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use cairn_attest::cloud::{azure, gcp, nitro};
use cairn_attest::tpm::Key;
use cairn_attest::{
    Bank, Certificates, EventLog, HardwarePolicy, Refusal, Roots, parse_certificates, parse_revocation_list, refuse,
    snp, tdx,
};
use cairn_model::text;
use clap::{ArgGroup, Args};
use serde_json::{Value, json};

use super::input::{self, HexBytes};
use super::quote::Checks;
use crate::context::Context;
use crate::times;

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
    trust: TrustArguments,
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
    trust: TrustArguments,
}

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
    trust: TrustArguments,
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
    trust: TrustArguments,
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
    trust: TrustArguments,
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

#[derive(Args)]
struct TrustArguments {
    /// Judge dates as of this time: 2026-03-17T22:34:05Z, 2026-03-17 or Unix seconds [default: now]
    #[arg(long, value_name = "TIME", value_parser = times::at)]
    at: Option<SystemTime>,
    /// A TOML file with the sections snp, tdx, azure, gcp and nitro
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Trust the roots in this file instead of the vendors'
    #[arg(long, value_name = "FILE")]
    root: Vec<PathBuf>,
}

/// What the evidence is judged against.
struct Trust {
    roots: Roots,
    now: SystemTime,
    policy: Option<HardwarePolicy>,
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
        value["quote"] = self.tpm.verify(verified.claimed_key(), context)?;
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
            let known = Some([(Bank::Sha384, signed)].into());
            quote = self.tpm.checks.verify(path, &key, self.nonce.as_ref(), known, context)?;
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

impl TrustArguments {
    fn load(&self) -> Result<Trust> {
        Ok(Trust {
            roots: if self.root.is_empty() { Roots::built_in() } else { Roots::only(&read_chain(&self.root)?) },
            now: self.at.unwrap_or_else(SystemTime::now),
            policy: self.policy.as_deref().map(|path| input::parsed(path, text::parse_toml)).transpose()?,
        })
    }
}

impl Trust {
    /// With no policy less is refused, and a warning says what a policy's defaults would object to.
    fn judge<T>(&self, context: &Context, verify: impl Fn(&HardwarePolicy) -> Result<T, Refusal>) -> Result<T> {
        if let Some(policy) = &self.policy {
            return Ok(verify(policy)?);
        }
        verify(&HardwarePolicy::default()).or_else(|objection| {
            let verified = verify(&HardwarePolicy::for_inspection())?;
            context.output.note(format_args!("warning: a policy would refuse this by default: {objection}"));
            Ok(verified)
        })
    }
}

fn read_certificates<'a>(chain: impl IntoIterator<Item = &'a PathBuf>, lists: &[PathBuf]) -> Result<Certificates> {
    Ok(Certificates { chain: read_chain(chain)?, revocation_lists: read_lists(lists)? })
}

fn read_collateral(folder: &Path) -> Result<tdx::Collateral> {
    let json = |name: &str| input::parsed(&folder.join(name), input::json_object).map(String::into_bytes);
    let either = |name: &str| {
        let usual = folder.join(name);
        let others = ["pem", "der"].map(|extension| usual.with_extension(extension));
        others.into_iter().find(|other| !usual.exists() && other.exists()).unwrap_or(usual)
    };
    Ok(tdx::Collateral {
        tcb_info: json("tcb-info.json")?,
        qe_identity: json("qe-identity.json")?,
        tcb_signing_chain: read_chain([&either("tcb-signing-chain.pem")])?,
        revocation_lists: read_lists(&["root-ca-crl.der", "pck-crl.der"].map(either))?,
    })
}

fn read_chain<'a>(files: impl IntoIterator<Item = &'a PathBuf>) -> Result<Vec<Vec<u8>>> {
    let each = files.into_iter().map(|path| input::pem_or_der(path, parse_certificates));
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

fn read_lists(files: &[PathBuf]) -> Result<Vec<Vec<u8>>> {
    files.iter().map(|path| input::pem_or_der(path, parse_revocation_list)).collect()
}
