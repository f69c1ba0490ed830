//! The name by which a cloud's controllers know an instance.

use std::fmt;
use std::str::FromStr;

use super::{Cloud, Invalid, serde_as_text};

/// Azure's, with every name at its longest, has under 350.
const MAX_BYTES: usize = 400;

/// A Node's `spec.providerID`, in the one shape that its cloud writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderId {
    text: String,
    pub(super) cloud: Cloud,
    /// EC2's zone, Compute Engine's project, or Azure's `SUBSCRIPTION/GROUP`, in lower case.
    pub(super) scope: String,
    /// The part that the controllers look up, in lower case.
    key: String,
}

impl ProviderId {
    /// The controllers ignore EC2's zone, Compute Engine's project and Azure's capitals.
    pub fn is_same_instance(&self, other: &Self) -> bool {
        (self.cloud, &self.key) == (other.cloud, &other.key)
    }
}

impl FromStr for ProviderId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let bad = || Invalid(format!("{text:.80?} is not a provider ID of AWS, GCP or Azure"));
        if text.len() > MAX_BYTES {
            return Err(bad());
        }
        let lower = text.to_ascii_lowercase();
        let (cloud, scope, key) = match lower.split('/').collect::<Vec<_>>()[..] {
            ["aws:", "", "", zone, id]
                if text == lower && is_word(zone, "-") && id.strip_prefix("i-").is_some_and(|id| is_word(id, "")) =>
            {
                (Cloud::Aws, zone.to_owned(), id.to_owned())
            }
            // The controller cuts a name at its first dot, so none may have one.
            ["gce:", "", project, zone, name]
                if text == lower && is_word(project, "-.:") && is_word(zone, "-") && is_word(name, "-") =>
            {
                (Cloud::Gcp, project.to_owned(), format!("{zone}/{name}"))
            }
            ["azure:", "", "", "subscriptions", subscription, "resourcegroups", group, "providers", ref path @ ..]
                if text.starts_with("azure:")
                    && is_word(subscription, "-")
                    && is_word(group, "-._()")
                    && is_azure_machine(path) =>
            {
                (Cloud::Azure, format!("{subscription}/{group}"), lower.clone())
            }
            _ => return Err(bad()),
        };
        Ok(Self { text: text.to_owned(), cloud, scope, key })
    }
}

fn is_azure_machine(path: &[&str]) -> bool {
    match path {
        ["microsoft.compute", "virtualmachines", name] => is_word(name, "-._"),
        ["microsoft.compute", "virtualmachinescalesets", set, "virtualmachines", index] => {
            is_word(set, "-._") && is_word(index, "-._")
        }
        _ => false,
    }
}

/// Whether `text` has letters, digits and `marks`, and nothing else.
pub(super) fn is_word(text: &str, marks: &str) -> bool {
    text.chars().any(|c| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

impl fmt::Display for ProviderId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

serde_as_text!(ProviderId);
