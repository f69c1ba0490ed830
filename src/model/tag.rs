//! A mark on a cloud's instance: a tag on AWS and Azure, a label on GCP.

use std::fmt;
use std::str::FromStr;

use super::{ClusterId, Invalid, Role, serde_as_text};
use crate::text::quoted;

/// GCP's rules are the strictest, and hold for all.
const MAX_PART: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tag {
    key: String,
    value: String,
}

impl Tag {
    /// What a member gives its own instance.
    pub fn of_role(cluster: ClusterId, role: Role) -> Self {
        Self { key: format!("cairn-{:.16}", cluster.to_string()), value: role.to_string() }
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn value(&self) -> &str {
        &self.value
    }
}

impl FromStr for Tag {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_plain = |part: &str| {
            (1..=MAX_PART).contains(&part.len())
                && part.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
        };
        match text.trim().split_once('=') {
            Some((key, value)) if is_plain(key) && is_plain(value) && key.starts_with(char::is_lowercase) => {
                Ok(Self { key: key.into(), value: value.into() })
            }
            _ => Err(Invalid(format!(
                "{} is not a tag: write KEY=VALUE, each of 1 to {MAX_PART} lower-case letters, digits, \
                 hyphens and underscores, with a letter first in the key",
                quoted(text)
            ))),
        }
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.value)
    }
}

serde_as_text!(Tag);
