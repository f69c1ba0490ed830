//! Gets the node's configuration and measures it. In a cloud that takes the network, behind the closed firewall.

use std::convert::Infallible;
use std::future::pending;

use anyhow::{Context, Result};
use cairn_cloud::{self as platform, Metadata};
use cairn_host::hardware::Hardware;
use cairn_host::net::observer;
use cairn_host::net::underlay::{self, Underlay};
use cairn_model::{AgentEvent, Instance, NodeConfig, StaticNetwork};
use tokio::sync::watch;

use super::saved::Saved;
use super::status::{self, Status};
use super::{Environment, Network, blocking, cloud, filled};

pub struct Configuring<'a> {
    pub environment: &'a Environment,
    pub metadata: Option<&'a Metadata>,
    pub saved: &'a Saved,
    pub status: &'a Status,
    pub hardware: &'a Hardware,
}

impl Configuring<'_> {
    pub async fn run(&self) -> Result<(NodeConfig, Option<Instance>)> {
        let underlay = watch::Sender::default();
        let Some(metadata) = self.metadata else { return Ok((self.measured(&underlay).await?, None)) };
        let reading = async {
            let config = self.measured(&underlay).await?;
            let instance = cloud::instance(metadata, self.saved, self.status, filled(&underlay)).await?;
            anyhow::Ok((config, instance))
        };
        let (mut config, instance) = tokio::select! {
            biased;
            read = reading => read?,
            Err(error) = keep_underlay(self.environment, self.saved, None, &underlay) => return Err(error),
            Err(error) = cloud::report_ready(metadata, self.saved, filled(&underlay)) => return Err(error),
        };
        if config.network.take().is_some() {
            status::warn("ignoring [network] in the configuration, since a cloud gives the address by DHCP");
        }
        // The name is measured and the metadata is not, so the host must not be able to replace it.
        if instance.fixes_node_name() && config.name.is_some() && config.name != instance.node_name() {
            self.status.fail("this cloud knows a node by its instance's name; take `name` out of the configuration");
            return pending().await;
        }
        Ok((config, Some(instance)))
    }

    async fn measured(&self, underlay: &watch::Sender<Option<Underlay>>) -> Result<NodeConfig> {
        let bytes = match self.hardware.events().into_iter().next() {
            Some(AgentEvent::Configuration(measured)) => measured,
            _ => self.status.step("reading the configuration", || self.read(underlay)).await,
        };
        let (hardware, measured) = (self.hardware.clone(), bytes.clone());
        blocking(move || hardware.measure_configuration(&measured)).await?;
        match NodeConfig::parse(&bytes) {
            Ok(config) => Ok(config),
            Err(cause) => {
                // It is measured, so no other can be used in this boot.
                self.status.fail(&format!("the configuration is not valid: {cause}; correct it and boot again"));
                pending().await
            }
        }
    }

    async fn read(&self, underlay: &watch::Sender<Option<Underlay>>) -> Result<Vec<u8>> {
        if let Some((source, bytes)) = platform::configuration(&self.environment.root)? {
            tracing::info!("the configuration comes from {source}");
            return Ok(bytes);
        }
        let missing = "there is none; write one with `cairn config node`, and pass it";
        let metadata = self.metadata.with_context(|| format!("{missing} by fw_cfg or SMBIOS"))?;
        self.status.set_address(Some(filled(underlay).await.address.addr()));
        let bytes = metadata.configuration().await?.with_context(|| format!("{missing} as user data"))?;
        tracing::info!("the configuration comes from user data");
        Ok(bytes)
    }
}

pub async fn keep_underlay(
    environment: &Environment,
    saved: &Saved,
    fixed: Option<StaticNetwork>,
    state: &watch::Sender<Option<Underlay>>,
) -> Result<Infallible> {
    let resolv_conf = saved.network_resolv_conf();
    if environment.network == Network::Own {
        return underlay::run(fixed, &resolv_conf, state).await;
    }
    if fixed.is_some() {
        status::warn("ignoring [network] in the configuration, since this image sets up its network itself");
    }
    observer::run(&environment.root, &resolv_conf, state).await
}
