//! The patch levels of a processor's firmware.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Processors that share a root and the layout of a TCB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Product {
    /// The third generation of EPYC.
    Milan,
    /// The fourth, with Bergamo and Siena.
    Genoa,
    /// The fifth.
    Turin,
}

/// The patch level of each part of a processor's firmware.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tcb {
    /// Zero before Turin.
    pub fmc: u8,
    /// Of the secure processor's boot loader.
    pub bootloader: u8,
    /// Of the secure processor's operating system.
    pub tee: u8,
    /// Of the SNP firmware.
    pub snp: u8,
    /// The lowest of all cores.
    pub microcode: u8,
}

/// The oldest accepted TCB of each product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MinimumTcb {
    /// By default, SNP firmware 24.
    pub milan: Tcb,
    /// By default, SNP firmware 23.
    pub genoa: Tcb,
    /// By default, any.
    pub turin: Tcb,
}

impl Product {
    /// Takes the name in a certificate, such as `Milan-B0`.
    pub(crate) fn from_name(name: &str) -> Option<Self> {
        match name.split('-').next()? {
            "Milan" => Some(Self::Milan),
            "Genoa" | "Bergamo" | "Siena" => Some(Self::Genoa),
            "Turin" => Some(Self::Turin),
            _ => None,
        }
    }

    /// How much of a report's chip ID names the chip.
    pub(crate) fn chip_bytes(self) -> usize {
        if self == Self::Turin { 8 } else { 64 }
    }

    pub(super) fn tcb(self, raw: [u8; 8]) -> Tcb {
        match (self, raw) {
            (Self::Turin, [fmc, bootloader, tee, snp, .., microcode]) => Tcb { fmc, bootloader, tee, snp, microcode },
            (_, [bootloader, tee, .., snp, microcode]) => Tcb { fmc: 0, bootloader, tee, snp, microcode },
        }
    }
}

impl Tcb {
    const ZERO: Self = Self { fmc: 0, bootloader: 0, tee: 0, snp: 0, microcode: 0 };

    /// Each part counts by itself: a newer one does not make up for an older one.
    pub(crate) fn is_at_least(self, minimum: Self) -> bool {
        let parts = |Self { fmc, bootloader, tee, snp, microcode }| [fmc, bootloader, tee, snp, microcode];
        parts(self).into_iter().zip(parts(minimum)).all(|(level, least)| level >= least)
    }
}

impl fmt::Display for Tcb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fmc, bootloader, tee, snp, microcode } = self;
        write!(f, "{{fmc = {fmc}, bootloader = {bootloader}, tee = {tee}, snp = {snp}, microcode = {microcode}}}")
    }
}

impl MinimumTcb {
    /// Accepts any TCB.
    pub const NONE: Self = Self { milan: Tcb::ZERO, genoa: Tcb::ZERO, turin: Tcb::ZERO };

    pub(crate) fn of(&self, product: Product) -> Tcb {
        match product {
            Product::Milan => self.milan,
            Product::Genoa => self.genoa,
            Product::Turin => self.turin,
        }
    }
}

/// The SNP firmware that stops a host from loading its own microcode (AMD-SB-3019). Microcode levels differ between
/// the models of one product, so they have no default.
impl Default for MinimumTcb {
    fn default() -> Self {
        Self { milan: Tcb { snp: 24, ..Tcb::ZERO }, genoa: Tcb { snp: 23, ..Tcb::ZERO }, turin: Tcb::ZERO }
    }
}
