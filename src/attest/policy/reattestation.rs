//! How members go on attesting after they have joined.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The table `[reattestation]` of a policy. By default members attest each hour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reattestation {
    /// Whole seconds in the file, and at least one.
    #[serde(serialize_with = "write_seconds", deserialize_with = "read_seconds")]
    pub interval: Duration,
    /// By default the member is only tainted.
    pub on_failure: OnFailure,
}

/// What happens to a member whose evidence is refused, mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnFailure {
    /// Its Kubernetes node is tainted.
    Taint,
    /// It is also cut from the mesh.
    Isolate,
}

impl Default for Reattestation {
    fn default() -> Self {
        Self { interval: Duration::from_secs(60 * 60), on_failure: OnFailure::Taint }
    }
}

impl OnFailure {
    /// As a policy spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Taint => "taint",
            Self::Isolate => "isolate",
        }
    }
}

fn write_seconds<S: Serializer>(interval: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(interval.as_secs())
}

/// 32 bits, so that adding it to a time cannot overflow.
fn read_seconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    match u32::deserialize(deserializer) {
        Ok(seconds @ 1..) => Ok(Duration::from_secs(seconds.into())),
        _ => Err(serde::de::Error::custom(format!("interval is a number of seconds, from 1 to {}", u32::MAX))),
    }
}
