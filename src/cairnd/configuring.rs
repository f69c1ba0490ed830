//! Gets the node's configuration and measures it. In a cloud that takes the network, behind the closed firewall.

use std::future::pending;
use std::sync::Arc;

use anyhow::{Context, Result};
use cairn_cloud::Metadata;
use cairn_host::hardware::Hardware;
use cairn_host::net::{observer, underlay};
use cairn_model::{AgentEvent, NodeConfig, StaticNetwork};
use cairn_os::tasks::{blocking, filled};
use cairn_trust::{Folder, Status};

use crate::cloud::{self, Cloud};
use crate::controller::{self, Next, Runner};
use crate::environment::{Environment, Network, UnderlayState};
use crate::{console, name_servers};

pub struct Configuring<'a> {
    pub environment: &'a Environment,
    pub metadata: Option<&'a Metadata>,
    pub this_boot: &'a Folder,
    pub status: &'a Arc<Status>,
    pub hardware: &'a Hardware,
    pub underlay: &'a UnderlayState,
}

impl Configuring<'_> {
    /// It leaves the underlay's controllers running.
    pub async fn run(&self, runner: &Runner) -> Result<(NodeConfig, Option<Cloud>)> {
        let Some(metadata) = self.metadata else {
            let config = self.measured().await?;
            self.start_underlay(runner, config.network.clone());
            return Ok((config, None));
        };
        self.start_underlay(runner, None);
        cloud::start_ready_report(runner, metadata.clone(), self.this_boot.clone(), self.underlay.clone());
        let config = self.measured().await?;
        let cloud = Cloud::read(metadata.clone(), self.this_boot, self.status, self.underlay).await?;
        if config.network.is_some() {
            console::warn("ignoring [network] in the configuration, since a cloud gives the address by DHCP");
        }
        // The name is measured and the metadata is not, so the host must not be able to replace it.
        if cloud.instance.fixes_node_name() && config.name.is_some() && config.name != cloud.instance.node_name() {
            self.status.fail("this cloud knows a node by its instance's name; take `name` out of the configuration");
            return pending().await;
        }
        Ok((config, Some(cloud)))
    }

    async fn measured(&self) -> Result<NodeConfig> {
        let bytes = match self.hardware.events().into_iter().next() {
            Some(AgentEvent::Configuration(measured)) => measured,
            _ => self.status.step("reading the configuration", || self.read()).await,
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

    async fn read(&self) -> Result<Vec<u8>> {
        if let Some((source, bytes)) = cairn_cloud::configuration(&self.environment.root)? {
            tracing::info!("the configuration comes from {source}");
            return Ok(bytes);
        }
        let missing = "there is none; write one with `cairn config node`, and pass it";
        let metadata = self.metadata.with_context(|| format!("{missing} by fw_cfg or SMBIOS"))?;
        self.status.set_address(Some(filled(self.underlay).await.address.addr()));
        let bytes = metadata.configuration().await?.with_context(|| format!("{missing} as user data"))?;
        tracing::info!("the configuration comes from user data");
        Ok(bytes)
    }

    fn start_underlay(&self, runner: &Runner, fixed: Option<StaticNetwork>) {
        let Environment { root, network, .. } = self.environment.clone();
        if network == Network::System && fixed.is_some() {
            console::warn("ignoring [network] in the configuration, since this image sets up its network itself");
        }
        let inputs = (root, fixed, self.underlay.clone());
        runner.controller("underlay").on_console().start_with(inputs, move |(root, fixed, state)| async move {
            let resolv_conf = name_servers::of_network(&root);
            let mut published = state.subscribe();
            let working = async {
                while published.changed().await.is_ok() {
                    controller::working();
                }
            };
            let Err(error) = tokio::select! {
                ended = underlay::run(fixed, &resolv_conf, &state), if network == Network::Own => ended,
                ended = observer::run(&root, &resolv_conf, &state), if network == Network::System => ended,
                () = working => return Ok(Next::Never),
            };
            Err(error)
        });
        let inputs = (self.status.clone(), self.underlay.clone());
        runner.controller("address").input(self.underlay.subscribe()).start_with(
            inputs,
            |(status, state)| async move {
                status.set_address(state.borrow().as_ref().map(|underlay| underlay.address.addr()));
                Ok(Next::OnChange)
            },
        );
    }
}
