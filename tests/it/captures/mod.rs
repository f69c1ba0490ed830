//! The verifiers against evidence from real machines, in the folder that `CAIRN_EVIDENCE` names.

mod case;
mod eventlog;
mod quote;
