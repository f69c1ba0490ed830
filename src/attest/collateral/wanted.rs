//! What to ask a vendor for.

use std::fmt;

use super::Collateral;
use crate::cloud::azure;
use crate::pki::ListFacts;
use crate::snp::{KeyFacts, Product, Report, SigningKey, Tcb};
use crate::{Bytes, Evidence, Refusal, refuse, tdx};

/// An item to fetch, so that a machine's evidence can be judged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// A chip's certificate. A report of version 2 does not say whether its product is Milan or Genoa.
    Vcek {
        /// The products that the chip may be.
        products: Vec<Product>,
        /// As AMD's service takes it.
        chip: Vec<u8>,
        /// The report's reported TCB.
        tcb: Tcb,
    },
    /// The revocation list of a product's root.
    AmdList {
        /// Whose root signs it.
        product: Product,
    },
    /// The TCB info, QE identity and revocation lists for a kind of platform.
    Intel {
        /// The kind of platform.
        fmspc: Bytes<6>,
        /// Whose revocation list is needed.
        ca: PckCa,
    },
}

/// Which of Intel's CAs issued a platform's certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PckCa {
    /// For platforms that may have several processors.
    Platform,
    /// For single processors.
    Processor,
}

impl Wanted {
    /// The report is not verified. For a VLEK, which AMD gives only to its cloud provider, this is the list alone.
    pub fn of_snp(report: &[u8]) -> Result<Self, Refusal> {
        let (report, products) = Report::claimed(report)?;
        if report.signing_key == SigningKey::Vlek {
            return Ok(Self::AmdList { product: products[0] });
        }
        if report.chip_id == Bytes::ZERO {
            refuse!(MissingCollateral, "the host masks the chip's ID, so only its certificate table can give the VCEK");
        }
        let chip = report.chip_id.0[..products[0].chip_bytes()].to_vec();
        Ok(Self::Vcek { products: products.to_vec(), chip, tcb: report.reported_tcb })
    }

    /// `None` for evidence with no report of a processor's.
    pub fn of_evidence(evidence: &Evidence) -> Result<Option<Self>, Refusal> {
        match azure::snp_report(&evidence.paravisor_report).unwrap_or(&evidence.snp_report) {
            [] if evidence.tdx_quote.is_empty() => Ok(None),
            [] => Self::of_tdx(&evidence.tdx_quote).map(Some),
            report => Self::of_snp(report).map(Some),
        }
    }

    /// The quote is not verified.
    pub fn of_tdx(quote: &[u8]) -> Result<Self, Refusal> {
        let (platform, issuer) = tdx::Quote::parse(quote)?.claimed_platform()?;
        Ok(Self::Intel { fmspc: platform.fmspc, ca: PckCa::named(&issuer).unwrap_or(PckCa::Platform) })
    }

    /// Whether these items say that they are the wanted ones.
    pub fn is_in(&self, collateral: &Collateral) -> bool {
        match self {
            Self::Vcek { chip, tcb, .. } => {
                collateral.keys().any(|key| key.chip.as_ref() == Some(chip) && key.tcb == *tcb)
            }
            // A list under a root of another name stands for the products of the keys beside it.
            Self::AmdList { product } => {
                collateral.amd_lists().any(|list| product_of(&list).is_none_or(|of| of == *product))
            }
            Self::Intel { .. } => collateral.wanted().contains(self),
        }
    }
}

impl Collateral {
    /// What keeps these items current. A VCEK lasts seven years, and is not among it.
    pub fn wanted(&self) -> Vec<Wanted> {
        let products = self.keys().map(|key| key.product).chain(self.amd_lists().filter_map(|list| product_of(&list)));
        let mut wanted = Vec::new();
        for one in products.map(|product| Wanted::AmdList { product }).chain(self.intel.iter().flat_map(of_set)) {
            if !wanted.contains(&one) {
                wanted.push(one);
            }
        }
        wanted
    }

    fn keys(&self) -> impl Iterator<Item = KeyFacts> {
        self.amd_certificates.iter().filter_map(|der| KeyFacts::read(der).ok())
    }

    fn amd_lists(&self) -> impl Iterator<Item = ListFacts> {
        self.amd_revocation_lists.iter().filter_map(|der| ListFacts::read(der))
    }
}

fn product_of(list: &ListFacts) -> Option<Product> {
    Product::from_name(list.issuer.strip_prefix("ARK-")?)
}

fn of_set(set: &tdx::Collateral) -> Vec<Wanted> {
    let Some(fmspc) = set.fmspc() else { return Vec::new() };
    let mut cas: Vec<_> =
        set.revocation_lists.iter().filter_map(|der| PckCa::named(&ListFacts::read(der)?.issuer)).collect();
    if cas.is_empty() {
        cas.push(PckCa::Platform);
    }
    cas.into_iter().map(|ca| Wanted::Intel { fmspc, ca }).collect()
}

impl PckCa {
    /// As Intel's service takes it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Platform => "platform",
            Self::Processor => "processor",
        }
    }

    fn named(common_name: &str) -> Option<Self> {
        match common_name {
            "Intel SGX PCK Platform CA" => Some(Self::Platform),
            "Intel SGX PCK Processor CA" => Some(Self::Processor),
            _ => None,
        }
    }
}

impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vcek { chip, tcb, .. } => write!(f, "the VCEK of chip {:.16} at {tcb}", hex::encode(chip)),
            Self::AmdList { product } => write!(f, "AMD's revocation list for {product:?}"),
            Self::Intel { fmspc, .. } => write!(f, "Intel's collateral for FMSPC {fmspc}"),
        }
    }
}
