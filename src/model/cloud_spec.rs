//! The `[cloud]` table of `cluster.toml`. Workers get it too, so it holds no secret.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::instance::is_word;
use super::{Cloud, Components, ImageName, Invalid, ProviderId};

const MAX_NODE_GROUPS: usize = 100;
const MAX_VALUE_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CloudSpec {
    pub provider: Cloud,
    /// The name of a file in the workspace's `secrets/`. Without it, the control planes' own role serves.
    pub credential: Option<String>,
    pub region: Option<String>,
    pub project: Option<String>,
    pub subscription: Option<String>,
    pub resource_group: Option<String>,
    /// The client ID of an Azure identity that the owner assigned to the control planes.
    pub identity: Option<String>,
    /// With the next two, where load balancers go.
    pub network: Option<String>,
    pub subnet: Option<String>,
    /// Azure's network security group, or the nodes' network tag on GCP.
    pub firewall: Option<String>,
    #[serde(default)]
    pub images: CloudImages,
    #[serde(default)]
    pub node_groups: Vec<NodeGroup>,
}

/// In place of the releases for the cluster's minor version. A new cluster's specification has each by digest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CloudImages {
    pub controller_manager: Option<String>,
    pub node_manager: Option<String>,
    pub autoscaler: Option<String>,
}

/// An Auto Scaling group, a managed instance group or a scale set that the autoscaler may resize.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeGroup {
    pub name: String,
    /// Only on GCP.
    pub zone: Option<String>,
    pub min: u16,
    pub max: u16,
}

/// A program that the table installs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Manager,
    NodeManager,
    Autoscaler,
}

impl Controller {
    /// In `cluster.toml`.
    pub fn key(self) -> &'static str {
        match self {
            Self::Manager => "cloud.images.controller_manager",
            Self::NodeManager => "cloud.images.node_manager",
            Self::Autoscaler => "cloud.images.autoscaler",
        }
    }
}

impl CloudImages {
    pub fn get(&self, controller: Controller) -> Option<&str> {
        match controller {
            Controller::Manager => self.controller_manager.as_deref(),
            Controller::NodeManager => self.node_manager.as_deref(),
            Controller::Autoscaler => self.autoscaler.as_deref(),
        }
    }

    pub fn set(&mut self, controller: Controller, image: &ImageName) {
        let place = match controller {
            Controller::Manager => &mut self.controller_manager,
            Controller::NodeManager => &mut self.node_manager,
            Controller::Autoscaler => &mut self.autoscaler,
        };
        *place = Some(image.to_string());
    }
}

impl CloudSpec {
    /// Values end up in arguments and INI files, so each is held to characters that mean nothing there.
    pub fn check(&self) -> Result<(), Invalid> {
        use Cloud::{Aws, Azure, Gcp};
        const ALL: &[Cloud] = &[Aws, Gcp, Azure];
        const IMAGE: &str = "-._/:@";
        let optional = |key: &str, value: &Option<String>, marks: &str, clouds: &[Cloud]| match value {
            Some(value) if clouds.contains(&self.provider) => check_value(key, value, marks),
            Some(_) => Err(Invalid(format!("cloud.{key} has no meaning for this provider; remove it"))),
            None => Ok(()),
        };
        let required = |key: &str, value: &Option<String>, marks: &str, clouds: &[Cloud]| {
            if value.is_none() && clouds.contains(&self.provider) {
                return Err(Invalid(format!("cloud.{key} is missing, and this provider needs it")));
            }
            optional(key, value, marks, clouds)
        };
        optional("credential", &self.credential, "-._", ALL)?;
        required("region", &self.region, "-", &[Aws, Azure])?;
        required("project", &self.project, "-.:", &[Gcp])?;
        required("subscription", &self.subscription, "-", &[Azure])?;
        required("resource_group", &self.resource_group, "-._()", &[Azure])?;
        optional("identity", &self.identity, "-", &[Azure])?;
        optional("network", &self.network, "-._", &[Gcp, Azure])?;
        optional("subnet", &self.subnet, "-._", &[Gcp, Azure])?;
        optional("firewall", &self.firewall, "-._", &[Gcp, Azure])?;
        optional("images.controller_manager", &self.images.controller_manager, IMAGE, ALL)?;
        optional("images.node_manager", &self.images.node_manager, IMAGE, &[Azure])?;
        optional("images.autoscaler", &self.images.autoscaler, IMAGE, ALL)?;
        if self.credential.is_some() && self.identity.is_some() {
            return Err(Invalid("cloud.credential and cloud.identity exclude each other; remove one".into()));
        }
        if self.node_groups.len() > MAX_NODE_GROUPS {
            return Err(Invalid(format!("cloud.node_groups takes at most {MAX_NODE_GROUPS} entries")));
        }
        let mut seen = BTreeSet::new();
        for NodeGroup { name, zone, min, max } in &self.node_groups {
            check_value("node_groups.name", name, "-._")?;
            required("node_groups.zone", zone, "-", &[Gcp])?;
            if *max == 0 || min > max {
                return Err(Invalid(format!(
                    "the node group {name} needs a max of at least 1, and of at least its min"
                )));
            }
            if !seen.insert((name, zone)) {
                return Err(Invalid(format!("the node group {name} is listed twice")));
            }
        }
        Ok(())
    }

    /// Takes a node's word for its instance. The controller would delete the Node of one that it cannot find.
    pub fn admit(&self, claimed: &str) -> Result<ProviderId, Invalid> {
        let outside =
            |node: &str| Invalid(format!("the cluster is in {}, and this node is {node}; boot it there", self.place()));
        if claimed.is_empty() {
            return Err(outside("on no cloud"));
        }
        let id: ProviderId = claimed.parse()?;
        let inside = match id.scope.strip_prefix(&self.scope().1) {
            // A zone's name is its region's, and then more than digits.
            Some(rest) if self.provider == Cloud::Aws => rest.starts_with(|c: char| !c.is_ascii_digit()),
            rest => rest == Some(""),
        };
        if id.cloud != self.provider || !inside {
            return Err(outside(claimed));
        }
        Ok(id)
    }

    /// Where the controllers look for instances, in words.
    pub fn place(&self) -> String {
        let (kind, scope) = self.scope();
        format!("the {kind} {scope}")
    }

    fn scope(&self) -> (&'static str, String) {
        let get = |value: &Option<String>| value.as_deref().unwrap_or_default().to_ascii_lowercase();
        match self.provider {
            Cloud::Aws => ("AWS region", get(&self.region)),
            Cloud::Gcp => ("GCP project", get(&self.project)),
            Cloud::Azure => {
                ("Azure resource group", format!("{}/{}", get(&self.subscription), get(&self.resource_group)))
            }
        }
    }

    /// Those that this table installs.
    pub fn controllers(&self) -> Vec<Controller> {
        let mut all = vec![Controller::Manager];
        all.extend((self.provider == Cloud::Azure).then_some(Controller::NodeManager));
        all.extend((!self.node_groups.is_empty()).then_some(Controller::Autoscaler));
        all
    }

    /// The one that the table names, or else the release for this version of Kubernetes.
    pub fn image(&self, controller: Controller, kubernetes: &Components) -> Result<ImageName, Invalid> {
        let image = match self.images.get(controller) {
            Some(written) => written.parse(),
            None => self.release(controller, kubernetes)?.parse(),
        };
        image.map_err(|cause| Invalid(format!("{}: {cause}", controller.key())))
    }

    /// The image to install. Whoever can move a tag would run code on the control planes, so it has a digest.
    pub fn pinned_image(&self, controller: Controller) -> Result<&str, Invalid> {
        let has_digest = |image: &&str| image.parse::<ImageName>().is_ok_and(|name| name.digest.is_some());
        self.images.get(controller).filter(has_digest).ok_or_else(|| {
            let advice = "write it as NAME@sha256:DIGEST, or use a newer `cairn`, which looks the digest up";
            Invalid(format!("{} has no digest, and is installed only by one; {advice}", controller.key()))
        })
    }

    pub fn check_images(&self, kubernetes: &Components) -> Result<(), Invalid> {
        self.controllers().into_iter().try_for_each(|controller| self.image(controller, kubernetes).map(drop))
    }

    pub fn check_pinned(&self) -> Result<(), Invalid> {
        self.controllers().into_iter().try_for_each(|controller| self.pinned_image(controller).map(drop))
    }

    fn release(&self, controller: Controller, kubernetes: &Components) -> Result<String, Invalid> {
        let minor = kubernetes.version.split('.').nth(1).and_then(|minor| minor.parse::<u32>().ok());
        let minor = minor.ok_or_else(|| Invalid("write kubernetes.version as v1.MINOR.PATCH".into()))?;
        // The release that its makers name for this repository.
        let patch = if minor == 34 { 3 } else { 0 };
        let azure = |program| format!("mcr.microsoft.com/oss/v2/kubernetes/azure-{program}:v1.{minor}.{patch}");
        Ok(match (controller, self.provider) {
            (Controller::Manager, Cloud::Aws) => {
                format!("registry.k8s.io/provider-aws/cloud-controller-manager:v1.{minor}.0")
            }
            (Controller::Manager, Cloud::Gcp) => {
                format!("registry.k8s.io/cloud-provider-gcp/cloud-controller-manager:v{minor}.0.0")
            }
            (Controller::Manager, Cloud::Azure) => azure("cloud-controller-manager"),
            (Controller::NodeManager, _) => azure("cloud-node-manager"),
            (Controller::Autoscaler, _) => format!("registry.k8s.io/autoscaling/cluster-autoscaler:v1.{minor}.0"),
        })
    }
}

/// The value is not shown: a secret may have been pasted in the place of its file's name.
fn check_value(key: &str, value: &str, marks: &str) -> Result<(), Invalid> {
    if value.len() > MAX_VALUE_BYTES || !is_word(value, marks) {
        return Err(Invalid(format!("cloud.{key} takes 1 to {MAX_VALUE_BYTES} letters, digits and any of `{marks}`")));
    }
    Ok(())
}
