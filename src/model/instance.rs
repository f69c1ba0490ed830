//! What a cloud's metadata says of a machine. The host writes it, so it proves nothing.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::names::is_label;
use super::{Invalid, NodeName, serde_as_text};
use crate::text::quoted;

const MAX_NAME: usize = 80;
const MAX_PROVIDER_ID: usize = 512;
/// Azure's, with every name at its longest, has under 350.
const MAX_PARSED_ID: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cloud {
    Aws,
    Gcp,
    Azure,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instance {
    pub cloud: Cloud,
    /// EC2's instance ID, Compute Engine's numeric ID, or Azure's `vmId`.
    pub id: String,
    /// EC2's instance ID, Compute Engine's instance name, or Azure's VM name: in a scale set, its computer name.
    pub name: String,
    pub region: String,
    /// As Kubernetes writes it. Empty where an Azure VM is in none.
    pub zone: String,
    pub provider_id: String,
    /// The primary private address.
    pub address: Ipv4Addr,
}

impl Instance {
    /// Once this holds, each field is safe in a URL, an argument and a terminal.
    pub fn check(&self) -> Result<(), Invalid> {
        let is_name = |text: &str| text.len() <= MAX_NAME && !text.starts_with('-') && is_word(text, "-_.");
        let (scheme, lengths): (_, &[usize]) = match self.cloud {
            Cloud::Aws => ("aws:///", &[2]),
            Cloud::Gcp => ("gce://", &[3]),
            Cloud::Azure => ("azure:///", &[8, 10]),
        };
        let is_provider_id = self.provider_id.strip_prefix(scheme).is_some_and(|path| {
            lengths.contains(&path.split('/').count()) && path.split('/').all(|part| is_word(part, "-_.:()"))
        });
        let address = self.address.to_string();
        let fields = [
            ("ID", &self.id, is_name(&self.id)),
            ("name", &self.name, is_name(&self.name)),
            ("region", &self.region, is_label(&self.region)),
            ("zone", &self.zone, is_label(&self.zone) || (self.zone.is_empty() && self.cloud == Cloud::Azure)),
            ("provider ID", &self.provider_id, is_provider_id && self.provider_id.len() <= MAX_PROVIDER_ID),
            ("address", &address, Self::could_have(self.address)),
        ];
        match fields.into_iter().find(|(_, _, is_valid)| !is_valid) {
            Some((field, text, _)) => {
                let shown: String = text.chars().take(MAX_NAME).collect();
                Err(Invalid(format!("{shown:?} cannot be an instance's {field}")))
            }
            None => Ok(()),
        }
    }

    /// Whether an instance could have this address.
    pub fn could_have(address: Ipv4Addr) -> bool {
        matches!(address.octets()[0], 1..=223 | 240..=254) && !address.is_loopback() && !address.is_link_local()
    }

    pub fn node_name(&self) -> Option<NodeName> {
        NodeName::from_hostname(&self.name)
    }

    /// Whether the cloud's controller manager looks instances up by their nodes' names. AWS's uses the provider ID.
    pub fn fixes_node_name(&self) -> bool {
        self.cloud != Cloud::Aws
    }
}

/// The name by which a cloud's controllers know an instance: a Node's `spec.providerID`, as its cloud writes it.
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
        let bad = || Invalid(format!("{} is not a provider ID of AWS, GCP or Azure", quoted(text)));
        if text.len() > MAX_PARSED_ID {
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
