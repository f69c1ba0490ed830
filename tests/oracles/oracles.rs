//! Cairn's SEV-SNP and TDX verifiers beside the crates `sev` and `dcap-qvl`, on real captures and on seeded changes
//! to them. Fields and verdicts agree, but for the differences that a test names.

mod captures;
mod snp;
mod tdx;
