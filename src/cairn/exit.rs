//! What an error amounts to for a script.

use cairn_attest::{Refusal, RefusalCode};
use cairn_channel::{Error, Unreachable};
use cairn_image::local::CommandFailed;
use cairn_model::Invalid;

pub enum Exit {
    Failed,
    BadInput,
    Refused(RefusalCode),
    Unreachable,
    /// As another `cairn` ended, which this one ran.
    Child(u8),
}

impl Exit {
    /// This is the one place that looks into a chain of errors.
    pub fn of(error: &anyhow::Error) -> Self {
        match error.downcast_ref() {
            Some(Error::Refused(refusal)) => Self::Refused(refusal.code),
            Some(Error::Unreachable(_)) => Self::Unreachable,
            Some(Error::Local(inner)) => Self::of(inner),
            None if let Some(CommandFailed { status, .. }) = error.downcast_ref() => Self::Child(*status),
            None if error.is::<Invalid>() => Self::BadInput,
            None if let Some(Refusal { code, .. }) = error.downcast_ref() => Self::Refused(*code),
            None if error.is::<Unreachable>() => Self::Unreachable,
            None => Self::Failed,
        }
    }
}
