//! Evidence, the TPM and the channel, against real software TPMs.

mod certificates;
mod channel;
mod fixture;
mod parsers;
mod peers;
mod policy;
mod tpm;
mod verifier;
