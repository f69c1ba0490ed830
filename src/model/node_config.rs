//! A node's configuration. It is public: it has no place for a secret, command, flag or manifest.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::{ClusterId, Endpoint, Host, Invalid, NodeName, PublicKey, Ranges, Tag, text};
use crate::text::quoted;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeConfig {
    /// Only the holder of this key can make the node part of a cluster.
    pub owner_key: PublicKey,
    /// Without it, the node takes its instance's name or DHCP's host name, or makes a name from its ID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<NodeName>,
    /// Without any, the node takes its time from DHCP's servers, or else from the hypervisor.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ntp: Vec<Endpoint>,
    /// With it, the node asks to join as a worker by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub join: Option<JoinConfig>,
    /// Without it, the node uses DHCP.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<StaticNetwork>,
    #[serde(default, skip_serializing_if = "VendorUrls::is_empty")]
    pub collateral: VendorUrls,
}

/// Where a node may fetch what vendors sign about its hardware. Without a URL it asks nobody.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VendorUrls {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub amd: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub intel: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JoinConfig {
    pub cluster_id: ClusterId,
    /// The agents of control planes. A name stands for all its addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<Endpoint>,
    /// In a cloud, the instances with this tag are asked too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tag: Option<Tag>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StaticNetwork {
    /// The address with its prefix length, such as `192.0.2.10/24`.
    pub address: Ipv4Net,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<Ipv4Addr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dns: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u16>,
}

impl NodeConfig {
    /// The smallest limit that a cloud puts on user data.
    pub const MAX_BYTES: usize = 16 * 1024;
    pub const MAX_NTP_SERVERS: usize = 4;

    pub fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        if bytes.len() > Self::MAX_BYTES {
            return Err(Invalid(format!("a node configuration has at most {} bytes", Self::MAX_BYTES)));
        }
        // The file is measured, so a running node cannot be given one with its spaces corrected.
        let config: Self = text::parse_pasted_toml(bytes)?;
        if let Some(join) = &config.join {
            join.check()?;
        }
        if config.network.as_ref().and_then(|network| network.mtu).is_some_and(|mtu| mtu < StaticNetwork::MIN_MTU) {
            return Err(Invalid(format!("network.mtu must be at least {}", StaticNetwork::MIN_MTU)));
        }
        if config.ntp.len() > Self::MAX_NTP_SERVERS {
            return Err(Invalid(format!("ntp: list at most {} servers", Self::MAX_NTP_SERVERS)));
        }
        if let Some(server) = config.ntp.iter().find(|server| matches!(server.host, Host::Ip(IpAddr::V6(_)))) {
            return Err(Invalid(format!("ntp: a node has no IPv6 to reach {server}; give a name or an IPv4 address")));
        }
        config.collateral.check()?;
        Ok(config)
    }

    /// Refuses an address that the node could no longer reach as a member of a cluster with these ranges.
    pub fn check_against(&self, ranges: &Ranges) -> Result<(), Invalid> {
        if let Some(StaticNetwork { address, gateway, dns, .. }) = &self.network {
            ranges.check_underlay(*address)?;
            gateway.iter().try_for_each(|gateway| ranges.check_outside("the gateway", &Host::Ip((*gateway).into())))?;
            dns.iter().try_for_each(|server| ranges.check_outside("the name server", &Host::Ip(*server)))?;
        }
        self.ntp.iter().try_for_each(|server| ranges.check_outside("the NTP server", &server.host))?;
        for mirror in self.collateral.endpoints() {
            ranges.check_outside("the collateral mirror", &mirror.host)?;
        }
        let mut endpoints = self.join.iter().flat_map(|join| &join.endpoints);
        endpoints.try_for_each(|endpoint| ranges.check_outside("the control plane", &endpoint.host))
    }
}

impl VendorUrls {
    pub fn endpoints(&self) -> Vec<Endpoint> {
        let urls = [&self.amd, &self.intel].into_iter().flatten();
        urls.filter_map(|url| url.parse::<http::Uri>().ok()?.authority()?.as_str().parse().ok()).collect()
    }

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    fn check(&self) -> Result<(), Invalid> {
        let is_url = |text: &str| {
            let url = text.parse::<http::Uri>();
            url.is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some())
        };
        match [&self.amd, &self.intel].into_iter().flatten().find(|text| !is_url(text)) {
            Some(text) => Err(Invalid(format!("collateral: {} is not a URL; write https://HOST", quoted(text)))),
            None => Ok(()),
        }
    }
}

impl JoinConfig {
    pub const MAX_ENDPOINTS: usize = 32;

    pub fn check(&self) -> Result<(), Invalid> {
        if !(usize::from(self.tag.is_none())..=Self::MAX_ENDPOINTS).contains(&self.endpoints.len()) {
            return Err(Invalid(format!("list 1 to {} endpoints of control planes", Self::MAX_ENDPOINTS)));
        }
        Ok(())
    }
}

impl StaticNetwork {
    /// Leaves the mesh the 576 bytes that IPv4 expects.
    pub const MIN_MTU: u16 = 656;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_is_no_place_for_anything_but_data() {
        let minimal = format!("owner_key = '{}'\n", PublicKey([7; 32]));
        assert_eq!(NodeConfig::parse(minimal.as_bytes()).unwrap().owner_key, PublicKey([7; 32]));
        for extra in ["command = 'sh'", "role = 'control-plane'", "[network]\naddress = '192.0.2.1/24'\nup = 'x'"] {
            let error = NodeConfig::parse(format!("{minimal}{extra}").as_bytes()).unwrap_err();
            assert!(error.0.contains("unknown field"), "{error}");
        }
    }
}
