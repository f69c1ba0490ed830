//! What a node reads from its cloud and tells it. Nothing that it hears there is trusted.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_cloud::Metadata;
use cairn_model::{Endpoint, Identity, Instance, Tag, ports};
use cairn_os::tasks::filled;
use cairn_trust::{Folder, Mark, Note};

use crate::controller::{Next, Reconcile, Runner};
use crate::site::Site;

const READY_RETRY: Duration = Duration::from_secs(5);
/// A new instance's permissions can take minutes to apply. The pauses double.
const TAG_TRIES: u32 = 8;

#[derive(Clone)]
pub struct Cloud {
    pub metadata: Metadata,
    /// What it says of this machine.
    pub instance: Instance,
}

struct RoleTag {
    cloud: Cloud,
    this_boot: Folder,
    tag: Tag,
    tries: u32,
}

impl Cloud {
    /// Read once in a boot, so that a restarted agent needs no metadata service.
    pub async fn read(metadata: Metadata, site: &Site) -> Result<Self> {
        if let Some(instance) = site.this_boot.note(Note::INSTANCE)? {
            return Ok(Self { metadata, instance });
        }
        filled(&site.underlay).await;
        let instance = site.status.step("reading the instance's metadata", || metadata.instance()).await;
        site.this_boot.save_note(Note::INSTANCE, &instance)?;
        Ok(Self { metadata, instance })
    }

    /// The agents of the other instances that have this tag.
    pub async fn tagged(&self, tag: &Tag) -> Result<Vec<Endpoint>> {
        let mut addresses = self.metadata.addresses_tagged(&self.instance, tag).await?;
        addresses.retain(|address| *address != self.instance.address);
        Ok(addresses.into_iter().map(|address| SocketAddr::from((address, ports::AGENT)).into()).collect())
    }

    /// Tags a member's instance with its cluster and role, by which others find the control planes.
    pub fn start_tagging(&self, runner: &Runner, site: &Site, identity: Identity) {
        let timing = site.environment.timing;
        let tag = Tag::of_role(identity.cluster, identity.role);
        let controller = runner.controller("instance-tag").on_console().retry(timing.heartbeat, timing.join);
        controller.start(RoleTag { cloud: self.clone(), this_boot: site.this_boot.clone(), tag, tries: 0 });
    }
}

impl Reconcile for RoleTag {
    async fn reconcile(&mut self) -> Result<Next> {
        self.tries += 1;
        if self.tries <= TAG_TRIES && !self.this_boot.has(Mark::INSTANCE_TAGGED)? {
            self.cloud.metadata.set_tag(&self.cloud.instance, &self.tag).await?;
            self.this_boot.mark(Mark::INSTANCE_TAGGED)?;
        }
        Ok(Next::Never)
    }
}

/// Ready means only that the machine has booted. A reboot would mend no bad configuration, and would hide its error.
pub fn start_ready_report(runner: &Runner, metadata: Metadata, site: Arc<Site>) {
    let controller = runner.controller("ready-report").on_console().retry(READY_RETRY, READY_RETRY);
    controller.start_with((metadata, site), |(metadata, site)| async move {
        if !site.this_boot.has(Mark::CLOUD_TOLD_READY)? {
            filled(&site.underlay).await;
            metadata.report_ready().await.context("cannot report to the cloud that this machine is ready")?;
            site.this_boot.mark(Mark::CLOUD_TOLD_READY)?;
        }
        Ok(Next::Never)
    });
}
