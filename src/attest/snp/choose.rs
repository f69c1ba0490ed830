//! Finds the certificate that signed a report among certificates that anybody may have sent.

use std::fmt;
use std::time::SystemTime;

use ring::signature::ECDSA_P384_SHA384_FIXED;

use super::{Cpuid, Endorsed, Policy, Product, Report, SigningKey, Tcb, report};
use crate::pki::Chain;
use crate::{Bytes, Certificates, Refusal, Roots, Unverified, refusal, refuse};

const FETCH: &str = "run `cairn collateral fetch --node ENDPOINT`, and then `cairn policy apply`";

/// A report that is only parsed.
pub(crate) struct Claimed {
    pub product: Product,
    /// What the product is if it is not the first.
    pub other_product: Option<Product>,
    pub report: Report,
}

/// What a VCEK or VLEK says of itself, unverified.
pub(crate) struct KeyFacts {
    pub product: Product,
    pub tcb: Tcb,
    pub chip: Option<Vec<u8>>,
    pub provider: Option<String>,
    pub public_key: Vec<u8>,
    /// Unix times.
    pub issued: i64,
    pub expires: i64,
}

/// What [`super::verify`] needs. A forged or expired certificate counts as none.
pub(crate) fn choose<'a>(
    report: &[u8],
    keys: impl Iterator<Item = &'a Vec<u8>>,
    lists: &[&Vec<u8>],
    policy: &Policy,
    roots: &Roots,
    now: SystemTime,
) -> Result<Certificates, Unverified> {
    let (signed, signature) = report::split(report)?;
    // Only the TCBs are read differently for another product.
    let claimed = Report::parse(signed, Product::Milan)?;
    let (mut passed_over, mut contradicted) = (String::new(), false);
    for der in keys.filter(|der| is_named_by(signed, der)) {
        let chain = match Chain::verify("the VCEK or VLEK", std::slice::from_ref(der), &roots.amd, None, now) {
            Ok(chain) => chain,
            Err(cause) => {
                passed_over = format!(" ({cause})");
                continue;
            }
        };
        if !chain.signed(&ECDSA_P384_SHA384_FIXED, signed, &signature) {
            // Where the report names no chip, this may be another machine's key.
            contradicted |= claimed.signing_key == SigningKey::Vcek && claimed.chip_id != Bytes::ZERO;
            continue;
        }
        let current = chain.current_lists(lists, now)?;
        if policy.require_revocation_list && !matches!(current.last(), Some(Some(_))) {
            let cause = "snp.require_revocation_list is set, and no current revocation list from AMD's root is at hand";
            return Err(Unverified::Lacking(refusal!(MissingCollateral, "{cause}; {FETCH}")));
        }
        let revocation_lists = current.into_iter().flatten().collect();
        return Ok(Certificates { chain: vec![der.clone()], revocation_lists });
    }
    if contradicted {
        refuse!(BadSignature, "the report's signature is not that of the VCEK for its chip and TCB: it was changed");
    }
    let tcb = Claimed::read(report)?.report.reported_tcb;
    let (key, advice) = match claimed.signing_key {
        SigningKey::Vcek if claimed.chip_id != Bytes::ZERO => (format!("VCEK of chip {:.16}", claimed.chip_id), FETCH),
        SigningKey::Vcek => ("VCEK of this masked chip".into(), FROM_HOST),
        SigningKey::Vlek => ("VLEK".into(), FROM_HOST),
    };
    Err(Unverified::Lacking(refusal!(MissingCollateral, "no valid {key} at {tcb} is at hand{passed_over}; {advice}")))
}

const FROM_HOST: &str = "AMD does not serve it, so the host must put it in its certificate table, \
                         or you add it with `cairn collateral fetch --cert FILE`";

fn is_named_by(signed: &[u8], der: &[u8]) -> bool {
    let Ok((_, certificate)) = x509_parser::parse_x509_certificate(der) else { return false };
    Endorsed::read(&certificate).and_then(|key| key.check(&Report::parse(signed, key.product)?)).is_ok()
}

impl Claimed {
    pub fn read(bytes: &[u8]) -> Result<Self, Refusal> {
        let (signed, _) = report::split(bytes)?;
        let Report { cpuid, chip_id: Bytes(chip), .. } = Report::parse(signed, Product::Milan)?;
        let (start, rest) = chip.split_at(Product::Turin.chip_bytes());
        let is_short = start.iter().any(|byte| *byte != 0) && rest.iter().all(|byte| *byte == 0);
        let (product, other_product) = match cpuid {
            Some(Cpuid { family: 0x19, model: ..0x10, .. }) => (Product::Milan, None),
            Some(Cpuid { family: 0x19, .. }) => (Product::Genoa, None),
            Some(Cpuid { family: 0x1a, model: ..0x20, .. }) => (Product::Turin, None),
            None | Some(Cpuid { family: 0, .. }) if is_short => (Product::Turin, None),
            None | Some(Cpuid { family: 0, .. }) => (Product::Milan, Some(Product::Genoa)),
            Some(Cpuid { family, model, .. }) => {
                refuse!(
                    Unsupported,
                    "this release does not know AMD's processors of family {family:#x} and model {model:#x}"
                )
            }
        };
        Ok(Self { product, other_product, report: Report::parse(signed, product)? })
    }
}

impl KeyFacts {
    pub fn read(der: &[u8]) -> Result<Self, Refusal> {
        let Ok((_, certificate)) = x509_parser::parse_x509_certificate(der) else {
            refuse!(MalformedEvidence, "the VCEK or VLEK is malformed");
        };
        let Endorsed { product, tcb, chip, provider } = Endorsed::read(&certificate)?;
        Ok(Self {
            product,
            tcb,
            chip: chip.map(<[u8]>::to_vec),
            provider,
            public_key: certificate.public_key().raw.to_vec(),
            issued: certificate.validity().not_before.timestamp(),
            expires: certificate.validity().not_after.timestamp(),
        })
    }
}

impl fmt::Display for KeyFacts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { product, tcb, .. } = self;
        match &self.chip {
            Some(chip) => write!(f, "the VCEK of {product:?} chip {:.16} at {tcb}", hex::encode(chip)),
            None => write!(f, "the {product:?} VLEK of {} at {tcb}", self.provider.as_deref().unwrap_or("nobody")),
        }
    }
}
