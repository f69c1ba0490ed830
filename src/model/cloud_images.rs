//! The programs that a `[cloud]` table installs, and their images.

use super::{Cloud, CloudImages, CloudSpec, Components, ImageName, Invalid};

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
