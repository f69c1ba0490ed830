//! The typed reason that a failed call may carry beside its code.

use tonic::Status;
use tonic::metadata::MetadataValue;

use super::Reason;

const TRAILER: &str = "cairn-reason";

impl Reason {
    pub fn attach(self, mut status: Status) -> Status {
        status.metadata_mut().insert(TRAILER, MetadataValue::from_static(self.as_str_name()));
        status
    }

    /// [`Self::Unspecified`] where the status has none, or a later release's.
    pub fn of(status: &Status) -> Self {
        let name = status.metadata().get(TRAILER).and_then(|value| value.to_str().ok());
        name.and_then(Self::from_str_name).unwrap_or_default()
    }
}
