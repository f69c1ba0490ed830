//! What a cloud's metadata says of a machine. The host writes it, so it proves nothing.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use super::names::is_label;
use super::provider_id::is_word;
use super::{Invalid, NodeName};

const MAX_NAME: usize = 80;
const MAX_PROVIDER_ID: usize = 512;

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
