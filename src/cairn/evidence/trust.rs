//! The policy, roots and time against which hardware evidence is judged.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use cairn_attest::{Certificates, HardwarePolicy, Refusal, Roots, parse_certificates, parse_revocation_list, tdx};
use cairn_model::text;
use clap::Args;

use super::{encoding, input};
use crate::context::Context;
use crate::times;

#[derive(Args)]
pub struct Arguments {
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

pub struct Trust {
    pub roots: Roots,
    pub now: SystemTime,
    policy: Option<HardwarePolicy>,
}

impl Arguments {
    pub fn load(&self) -> Result<Trust> {
        Ok(Trust {
            roots: if self.root.is_empty() { Roots::built_in() } else { Roots::only(&read_chain(&self.root)?) },
            now: self.at.unwrap_or_else(SystemTime::now),
            policy: self.policy.as_deref().map(|path| input::parsed(path, text::parse_toml)).transpose()?,
        })
    }
}

impl Trust {
    /// With no policy less is refused, and a warning says what a policy's defaults would object to.
    pub fn judge<T>(&self, context: &Context, verify: impl Fn(&HardwarePolicy) -> Result<T, Refusal>) -> Result<T> {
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

pub fn read_certificates<'a>(
    chain: impl IntoIterator<Item = &'a PathBuf>,
    revocation_lists: &[PathBuf],
) -> Result<Certificates> {
    Ok(Certificates { chain: read_chain(chain)?, revocation_lists: read_lists(revocation_lists)? })
}

pub fn read_collateral(folder: &Path) -> Result<tdx::Collateral> {
    let json = |name: &str| input::parsed(&folder.join(name), encoding::json_object).map(String::into_bytes);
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
