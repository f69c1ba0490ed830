//! The gRPC API of `proto/`, and the checks that turn its messages into the model's types.

mod convert;

use std::error::Error;
use std::fmt::{self, Display};
use std::str::FromStr;

use cairn_model::Invalid;
use futures::stream::BoxStream;
use prost::Message;
use prost::bytes::Bytes;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

#[allow(clippy::large_enum_variant)]
mod generated {
    tonic::include_proto!("cairn.v1");
}
pub use generated::*;

/// The API's file descriptors, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The largest reply that a client takes: the whole registry of a full cluster fits several times.
pub const MAX_REPLY_BYTES: usize = 32 << 20;

/// The header in which a control plane tells the owner its revocation counter.
pub const REVOCATIONS: &str = "cairn-revocations";

/// The trailer with the typed reason that a failed call may carry beside its code.
const REASON: &str = "cairn-reason";

/// What gRPC puts before a message: that it is not compressed, and its length.
pub const FRAME_HEADER: usize = 5;

/// A stream of replies, each made by [`frame`].
pub type Frames = BoxStream<'static, Result<Bytes, Status>>;

/// A message as it goes on the wire.
pub fn frame(message: &impl Message) -> Bytes {
    let message = message.encode_to_vec();
    let length = u32::try_from(message.len()).unwrap_or(u32::MAX).to_be_bytes();
    Bytes::from([[0_u8].as_slice(), length.as_slice(), message.as_slice()].concat())
}

/// Parses a text field, and names it in the error.
pub fn field<T: FromStr<Err: Display>>(name: &str, text: &str) -> Result<T, Invalid> {
    if text.is_empty() {
        return Err(missing(name));
    }
    text.parse().map_err(|error| Invalid(format!("{name}: {error}")))
}

/// Like [`field`], for one that may be empty.
pub fn optional<T: FromStr<Err: Display>>(name: &str, text: &str) -> Result<Option<T>, Invalid> {
    (!text.is_empty()).then(|| field(name, text)).transpose()
}

pub fn fields<T: FromStr<Err: Display>>(name: &str, texts: &[String]) -> Result<Vec<T>, Invalid> {
    texts.iter().map(|text| field(name, text)).collect()
}

/// Checks a message field that must be there.
pub fn required<M, T: TryFrom<M, Error = Invalid>>(name: &str, message: Option<M>) -> Result<T, Invalid> {
    message.ok_or_else(|| missing(name))?.try_into()
}

pub fn missing(name: &str) -> Invalid {
    Invalid(format!("the field {name} is missing"))
}

/// A status in the words of its sender. Its own `Display` is made for programmers.
pub fn explain(status: &Status) -> String {
    match status.message() {
        "" => status.code().description().to_owned(),
        message => message.to_owned(),
    }
}

/// For the node's own trouble, which the caller cannot mend.
pub fn internal(error: impl Display) -> Status {
    Status::internal(format!("{error:#}"))
}

/// Whether the same call may work later or elsewhere. A broken connection shows as one of several codes.
pub fn is_transient(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled) || status.source().is_some()
}

impl Reason {
    pub fn attach(self, mut status: Status) -> Status {
        status.metadata_mut().insert(REASON, MetadataValue::from_static(self.as_str_name()));
        status
    }

    /// [`Self::Unspecified`] where the status has none, or a later release's.
    pub fn of(status: &Status) -> Self {
        let name = status.metadata().get(REASON).and_then(|value| value.to_str().ok());
        name.and_then(Self::from_str_name).unwrap_or_default()
    }
}

/// The console, `--json` and the metrics show these words, so they never change.
const WORDS: [(NodeState, &str); 7] = [
    (NodeState::Starting, "starting"),
    (NodeState::Unprovisioned, "pristine"),
    (NodeState::Locked, "locked"),
    (NodeState::Joining, "joining"),
    (NodeState::Rejoining, "rejoining"),
    (NodeState::Member, "member"),
    (NodeState::Removed, "removed"),
];

impl Display for NodeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(WORDS.iter().find(|(state, _)| state == self).map_or("unknown", |(_, word)| word))
    }
}

impl Description {
    /// A node of release 0.1.0, which `cairn upgrade` must still read, sends the word alone.
    pub fn node_state(&self) -> NodeState {
        match WORDS.iter().find(|(_, word)| *word == self.state) {
            Some((state, _)) if self.lifecycle() == NodeState::Unspecified => *state,
            _ => self.lifecycle(),
        }
    }
}

/// Gives messages that hold secrets a `Debug` that shows only their name.
#[macro_export]
macro_rules! opaque_debug {
    ($($name:ty),*) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(stringify!($name))
            }
        }
    )*};
}

opaque_debug!(ClusterSecrets, KubernetesPki, Authority, InitResult, IssuedKubeconfig, DiskKey, GetDataKeyResponse);
opaque_debug!(SettingsFiles);
