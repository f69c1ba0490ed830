//! Fields of a fixed length in hardware evidence, written as lower-case hex.

use std::fmt;
use std::str::FromStr;

use cairn_model::{Invalid, text};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// `N` bytes, which are shown, parsed and serialised as hex.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Bytes<const N: usize>(pub [u8; N]);

/// A SHA-384 value: a launch measurement, an MRTD or an RTMR.
pub type Measurement = Bytes<48>;

impl<const N: usize> Bytes<N> {
    /// What hardware puts in a field that is not in use.
    pub const ZERO: Self = Self([0; N]);

    /// For an attester's text. [`FromStr`] is for what people write, and forgives more.
    pub(crate) fn from_plain_hex(text: &str) -> Result<Self, hex::FromHexError> {
        let mut bytes = [0; N];
        hex::decode_to_slice(text, &mut bytes).map(|()| Self(bytes))
    }
}

impl<const N: usize> FromStr for Bytes<N> {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text::parse_hex(text, "the value").map(Self)
    }
}

impl<const N: usize> fmt::Display for Bytes<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl<const N: usize> fmt::Debug for Bytes<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<const N: usize> Serialize for Bytes<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, const N: usize> Deserialize<'de> for Bytes<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
