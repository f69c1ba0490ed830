//! Evidence, the TPM and the channel, against real software TPMs.

mod channel;
mod fixture;
